"""A left operand that never reaches memory: it is computed on its way into a shared tile, or a CPU's own rows."""

from collections.abc import Iterable
from dataclasses import dataclass

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.lowering import Lowering, Point, lane_index, lower_index, spread
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.padded import Origin, PaddedLayout, PaddedTile
from autotune.language.expr import Tensor
from autotune.spec.index import Index, below, minimum, unflatten
from autotune.spec.integers import ceil_div


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(Operand):
    """Its access is of a tensor with a body, and is indexed by plain axes. A thread computes a piece at a time."""

    is_stored = False

    source: Tensor  # what the body mostly reads
    lanes: int  # of a piece, along k
    lines: int = 1  # of a piece, which share their loads. They divide the last axis that counts lines
    rolled_axes: int = 0  # of the body's sum
    lines_first: bool = False  # whether neighbouring threads take neighbouring lines, and not neighbours along k
    cycles: float  # for an element, of a whole compute unit
    loaded_bytes: float  # likewise, from the last-level cache
    registers: int

    @property
    def tensor(self) -> Tensor:
        return self.source

    @property
    def bytes_per_element(self) -> float:
        return self.loaded_bytes

    def first_point(self, b: Builder, batch: Index, line: Index) -> Point:
        """Of the piece at `line`. One past the end repeats the last: its results are never stored."""
        *outer, last = (axis.extent for axis in self.axes)
        number = b.index("piece", minimum(line // self.lines, self.extent // self.lines - 1))
        *digits, across = (b.index("pixel", each) for each in unflatten(number, (*outer, last // self.lines)))
        return spread(batch, self.batch_axes) | dict(zip(self.axes, (*digits, across * self.lines), strict=True))

    def points(self, first: Point, k: Index, lines: Iterable[Index | int]) -> list[Point]:
        """In the tensor's own axes, for those lines after the `first`."""
        first, last = first | spread(k, self.k_axes), self.axes[-1]
        places = list(zip(self.access.tensor.axes, self.access.indices, strict=True))
        return [{axis: lower_index(at, first | {last: first[last] + i}) for axis, at in places} for i in lines]

    def piece(self, b: Builder, first: Point, k: Index, dtype: str) -> list[ir.Value]:
        """A vector for each of its lines."""
        body, points = self.access.tensor.body, self.points(first, k + lane_index(self.lanes), range(self.lines))
        assert body is not None
        values = Lowering(b, self.lanes, rolled_axes=self.rolled_axes).values(body, points, dtype)
        return [ir.splat(value, self.lanes) for value in values]


class ComputedTile(PaddedTile):
    """`start` writes the stage itself, as `cp.async` would, so a pipeline needs two stages or more."""

    def __init__(self, b: Builder, name: str, layout: PaddedLayout, stages: int, origin: Origin) -> None:
        self._b, self.layout, self._origin, self._held = b, layout, origin, None
        self.memory = b.shared(f"{name}_tiles", layout.dtype, stages * layout.size)

    def start(self, step: Index, stage: Index) -> None:
        b, layout, (batch, first_line, first_k) = self._b, self.layout, self._origin(step)
        a, threads = layout.operand, b.function.threads
        assert isinstance(a, Computed)
        down, across = layout.lines // a.lines, layout.k // a.lanes
        turns = ceil_div(down * across, threads)
        with b.loop("turn", turns, unroll=turns if a.lines_first else 1) as turn:
            number = turn * threads + b.thread
            with b.when(below(number, down * across)):
                row, column = (number % down, number // down) if a.lines_first else (number // across, number % across)
                line, k = b.index("line", row, down) * a.lines, b.index("k", column, across) * a.lanes
                # With no branch around a piece past the end, the loads of several turns can be under way at once.
                at = b.index("inside", minimum((first_k + k) // a.lanes, a.k // a.lanes - 1)) * a.lanes
                for i, value in enumerate(a.piece(b, a.first_point(b, batch, first_line + line), at, layout.dtype)):
                    self._put(stage, line + i, k, ir.guarded(below(first_k + k, a.k), value))
