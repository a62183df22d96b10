"""Two products in a row on the pipeline of specialized warps.

After the steps of the first, the ring brings one load for each tile of the second's columns.
"""

from collections.abc import Callable, Sequence
from functools import partial

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.wgmma_epilogue import GroupEpilogue, Staging
from autotune.codegen.kernels.gemm.wgmma_operands import Fetcher, Step, Streamed
from autotune.codegen.kernels.gemm.wgmma_shape import WgmmaShape
from autotune.codegen.tiles import tma, wgmma
from autotune.codegen.tiles.held import HeldOperand
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.specialized import Ring, Slot, Warps
from autotune.codegen.tiles.swizzled import Lines, SwizzledTile, box_bytes
from autotune.spec.index import Index, as_index, below
from autotune.spec.integers import ceil_div

_ZERO = as_index(0)


class _KeptInRegisters(GroupEpilogue):
    def _store(self, row: Index, column: Index, value: ir.Value) -> None:
        """The results have taken the accumulators' place."""


class _SecondWeights:
    """A stage of the first product's b holds all of k for some columns, box after box."""

    def __init__(self, b: Builder, first: WgmmaShape, second: WgmmaShape) -> None:
        view = tma.operand_view(second.problem.b)
        assert view is not None
        self._b, self._s, self._view = b, second, view
        self.maps = [view.parameter(b, second.box_k, second.tile_n, is_operand=True)]
        shape = (first.stages, first.boxes * box_bytes(first.tile_n, first.swizzle) // second.swizzle, second.box_k)
        self._tile = SwizzledTile(b, "second_tiles", second.problem.b.dtype, shape, first.layout.b_tiles)

    def fetch(self, ring: Ring, slot: Slot, column_tile: Index) -> None:
        s = self._s
        full = ring.expect(slot, s.total_boxes * s.tile_n * s.swizzle)
        for box in self._b.unrolled("box", s.total_boxes):
            at, target = [box * s.box_k, column_tile * s.tile_n, _ZERO, _ZERO], self.lines(slot, box).first
            self._b.emit(self._view.copy("load", self.maps[0], at, target, full))

    def lines(self, slot: Slot, box: Index) -> Lines:
        return Lines(self._tile.line(slot.stage, box * self._s.tile_n))


class ChainedKernel:
    def __init__(
        self, b: Builder, first: WgmmaShape, seconds: Sequence[WgmmaShape], left: Callable[[Builder, Index], Streamed]
    ) -> None:
        """`seconds` differ only in where their epilogues have their shared memory."""
        self._b, self._first, self._seconds = b, first, seconds
        self._column_tiles = ceil_div(seconds[0].problem.n, seconds[0].tile_n)
        self._tile = first.order.tile(b, b.block)
        self._operands = left(b, _ZERO), Streamed(b, first, "b", _ZERO)
        self._weights = _SecondWeights(b, first, seconds[0])
        loads = as_index(first.steps + self._column_tiles)
        self._ring = Ring(b, first.stages, first.layout.barriers, first.groups, loads=loads)
        self._warps = Warps(b, first.groups)
        self._hidden, *self._stagings = (Staging(b, each, self._warps) for each in (first, *seconds))

    def emit(self) -> None:
        warps = self._warps
        maps = [each for owner in (*self._operands, self._weights) for each in owner.maps]
        with warps.setting_up(maps, multicasts=False):
            self._ring.set_up()
            for staging in self._stagings:
                staging.set_up()
        with warps.consumers() as group:
            self._consume(group)
        with warps.producer():
            self._produce()

    def _produce(self) -> None:
        b, s, ring = self._b, self._first, self._ring
        fetcher = Fetcher(b, s, self._operands, ring, as_index(s.steps))
        fetcher.begin(self._tile)
        b.await_inputs()
        with ring.loop(_ZERO, as_index(s.steps)) as (number, slot):
            ring.await_empty(slot)
            fetcher.load(self._tile, Step(number, slot))
        with ring.loop(as_index(s.steps), as_index(self._column_tiles)) as (number, slot):
            ring.await_empty(slot)
            self._weights.fetch(ring, slot, number)

    def _consume(self, group: Index) -> None:
        b, ring, second, buffers = self._b, self._ring, self._seconds[0], len(self._seconds)

        def begin_epilogue(number: int) -> GroupEpilogue:
            own, tile = number % buffers, self._tile._replace(column=as_index(number))
            return GroupEpilogue(b, self._seconds[own], self._stagings[own], group, tile)

        b.await_inputs()
        epilogues = [begin_epilogue(number) for number in range(buffers)]
        hidden, dtype = self._first_product(group), second.problem.a.dtype
        left = HeldOperand(b, hidden.atom.n // hidden.atom.k, second.swizzle, partial(hidden.as_operand, dtype=dtype))
        for number in range(self._column_tiles):
            accumulators = wgmma.accumulators(b, "acc", dtype, second.group_rows, second.tile_n)
            ring.await_full(slot := ring.slot(as_index(self._first.steps + number)))
            left.start(accumulators, partial(self._weights.lines, slot))
            wgmma.await_all(accumulators)
            ring.release(slot.load)
            if number and len(epilogues) < self._column_tiles:  # by now the last store has probably left its buffer
                epilogues.append(begin_epilogue(len(epilogues)))
            if number == self._column_tiles - 1:
                b.release_next_kernel("end")
            epilogues[number].finish_tile(accumulators, as_index(number // buffers))
        self._stagings[0].drain()

    def _first_product(self, group: Index) -> RegisterTile:
        b, s, ring, (left, right) = self._b, self._first, self._ring, self._operands
        epilogue = _KeptInRegisters(b, s, self._hidden, group, self._tile)
        hidden = wgmma.accumulators(b, "hidden", s.problem.a.dtype, s.group_rows, s.tile_n)
        with ring.loop(_ZERO, as_index(s.steps)) as (number, slot):
            ring.await_full(slot)
            left.multiply(hidden, Step(number, slot), s.first_row(group), right)
            wgmma.await_previous(b)
            with b.when(below(0, number)):
                ring.release(number - 1)
        wgmma.await_all(hidden)
        ring.release(as_index(s.steps - 1))
        epilogue.finish_tile(hidden, _ZERO)
        if s.problem.n < s.tile_n:  # they meet weights of zero, but need not be finite
            hidden.map(lambda each: ir.guarded(below(each.column, s.problem.n), each.value))
        return hidden
