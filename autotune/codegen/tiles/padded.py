"""Shared tiles that a block's threads fill together, through registers or with `cp.async`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.lowering import Lowering, Point, lane_index, locate
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles.codes import Coded
from autotune.codegen.tiles.operand import Operand
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Guard, Index, below, minimum
from autotune.spec.integers import ceil_div

Origin = Callable[[Index], tuple[Index, Index, Index]]  # a step -> the batch, first line and first k of its tile


class PaddedLayout(NamedTuple):
    """A padded pitch spreads the tile over the banks."""

    operand: Operand
    lines: int
    k: int
    dtype: str
    k_major: bool  # whether neighbours along k are adjacent
    vector: int  # the widest global load wanted
    prefer_async: bool

    @property
    def pitch(self) -> int:
        return (self.k if self.k_major else self.lines) + 16 // SIZES[self.dtype]

    @property
    def size(self) -> int:
        return self.pitch * (self.lines if self.k_major else self.k)

    @property
    def is_transposed(self) -> bool:
        return self.k_major == bool(self.operand.panel)

    @property
    def _widest(self) -> int:
        run = self.lines if self.operand.panel else self.k
        return min(self.vector, self.operand.run, 16 // self.operand.size, run & -run)

    @property
    def is_async(self) -> bool:
        """`cp.async` cannot convert, and moves at least four bytes."""
        lanes = 1 if self.is_transposed else self._widest
        is_copy = self.operand.is_stored and self.dtype == self.operand.tensor.dtype
        return self.prefer_async and is_copy and lanes * self.operand.size >= 4

    @property
    def lanes(self) -> int:
        return 1 if self.is_async and self.is_transposed else self._widest

    def turns(self, threads: int) -> int:
        return ceil_div(self.lines * self.k // self.lanes, threads)

    def registers(self, threads: int) -> int:
        held = 0 if self.is_async else ceil_div(self.lanes * self.operand.size, 4)
        return self.turns(threads) * (1 + self.operand.is_padded + held)

    def offset(self, stage: Index, line: Index, k: Index) -> Index:
        return stage * self.size + (line * self.pitch + k if self.k_major else k * self.pitch + line)


class PaddedTile:
    """`start` begins the loads for a step. After `finish`, a wait for copies and a barrier, they can be read."""

    def __init__(self, b: Builder, name: str, layout: PaddedLayout, stages: int, origin: Origin) -> None:
        self._b, self.layout, self._origin = b, layout, origin
        self.memory = b.shared(f"{name}_tiles", layout.dtype, stages * layout.size)
        self._turns = layout.turns(b.function.threads)
        element = ir.Type(layout.dtype if isinstance(layout.operand, Coded) else layout.operand.dtype, layout.lanes)
        self._held = None if layout.is_async else b.registers(f"{name}_held", element, self._turns, zeroed=True)

    def _vectors(self) -> Iterator[tuple[Index, Index, Index]]:
        """This thread's (turn, line, k) in the tile. Neighbouring threads read neighbouring memory."""
        b, layout = self._b, self.layout
        per_run = (layout.lines if layout.operand.panel else layout.k) // layout.lanes
        count = layout.lines * layout.k // layout.lanes
        for turn in b.unrolled("turn", self._turns):
            number = turn * b.function.threads + b.thread
            with b.when(below(number, count)):
                number = number if number.high < count else b.index("number", number, count)
                run, within = number // per_run, number % per_run * layout.lanes
                yield (turn, within, run) if layout.operand.panel else (turn, run, within)

    def _source(self, step: Index, line: Index, k: Index, lane: Index) -> tuple[Point, Guard]:
        operand, (batch, first_line, first_k) = self.layout.operand, self._origin(step)
        if operand.panel:
            line, k = first_line + line + lane, first_k + k
        else:  # lines past the end repeat the last one: their results are never stored
            line, k = self._b.index("line", minimum(first_line + line, operand.extent - 1)), first_k + k + lane
        return operand.point(batch, line, k), below(k, operand.k)

    def start(self, step: Index, stage: Index) -> None:
        b, layout, access = self._b, self.layout, self.layout.operand.access
        for turn, line, k in self._vectors():
            point, valid = self._source(step, line, k, lane_index(layout.lanes if self._held else 1))
            if self._held:
                value = layout.operand.read(Lowering(b, layout.lanes), point, self._held.element.dtype, valid)
                b.assign(self._held[turn], value)
            else:
                offset, exists = locate(access, point)
                copy = ptx_ampere.copy_async(layout.lanes * layout.operand.size)
                target = self.memory.pointer(layout.offset(stage, line, k))
                b.emit(copy(target, b.memory(access.tensor).pointer(offset), valid & exists))

    def finish(self, stage: Index) -> None:
        if self._held:
            for turn, line, k in self._vectors():
                self._put(stage, line, k, self._held[turn])

    def _put(self, stage: Index, line: Index, k: Index, value: ir.Value) -> None:
        b, layout = self._b, self.layout
        value, offset = b.let("fetched", ir.cast(value, layout.dtype)), layout.offset(stage, line, k)
        if layout.is_transposed:
            for i in range(value.type.lanes):
                b.assign(self.memory[offset + i * layout.pitch], ir.lane(value, i))
        else:
            b.store(self.memory, offset, value)
