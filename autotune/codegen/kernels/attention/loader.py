"""q, k and v as the threads of a block bring them into shared memory."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.kernels.attention.work import Work
from autotune.codegen.lowering import Lowering, Point, lane_index, locate
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.padded import PaddedLayout, PaddedTile
from autotune.language.expr import Axis
from autotune.spec.index import ALWAYS, Guard, Index, as_index, below, variable
from autotune.spec.integers import ceil_div, power_of_two_in
from autotune.spec.sizes import highest

ZERO = as_index(0)


class Side(Operand):
    """Its other indices need not be linear, since heads share their keys. That of v counts as one panel."""

    @property
    def along(self) -> Axis:
        return (self.axes if self.panel else self.k_axes)[0]

    @cached_property
    def run(self) -> int:
        if self.access.data_indices:
            return 1
        lanes, axes = power_of_two_in(self.along.extent, 16), self.access.free_axes
        point = {axis: variable(f"axis{at}", 0, highest(axis.extent) - 1, axis.extent) for at, axis in enumerate(axes)}
        (offset, guard), lane = locate(self.access, point), point.get(self.along, ZERO).sole_atom
        if lane is None or offset.step(lane) != 1 or guard.uses(lane):
            return 1
        return power_of_two_in(offset.at(lane, 0).divisor, lanes)


@lru_cache(maxsize=256)  # all configs share them, and so what they have found out
def sides_of(problem: Attention, columns: int = 1) -> tuple[Side, Side, Side]:
    """Of q, k and v, whose panel has that many `columns`."""
    queries, keys = (
        Side(read, (), (axis,), (problem.depth,))
        for read, axis in ((problem.q, problem.query), (problem.k, problem.key))
    )
    return queries, keys, Side(problem.v, (), (problem.column,), (problem.key,), columns)


class SideLayout(PaddedLayout):
    """A thread keeps its place in a line from turn to turn, or each turn's address would take registers."""

    @property
    def shape(self) -> tuple[int, int]:
        """The queries or keys, and the vectors of each."""
        count, width = (self.k, self.lines) if self.operand.panel else (self.lines, self.k)
        return count, width // self.lanes

    def across(self, threads: int) -> int:
        return min(threads, 1 << (self.shape[1] - 1).bit_length())

    def turns(self, threads: int) -> int:
        across = self.across(threads)
        return ceil_div(self.shape[0], threads // across) * ceil_div(self.shape[1], across)


class SideTile(PaddedTile):
    """Zeros stand beyond a line's end, and for the lines that do not count."""

    layout: SideLayout

    def __init__(
        self,
        b: Builder,
        name: str,
        layout: SideLayout,
        stages: int,
        line: Callable[[Index, Index], tuple[Point, Guard]],
    ) -> None:
        """`line` takes a step and a line's number in its tile."""
        super().__init__(b, name, layout, stages, lambda _: (ZERO, ZERO, ZERO))
        self._line = line

    def _vectors(self, unroll: int = 0) -> Iterator[tuple[Index, Index, Index]]:
        b, layout, threads = self._b, self.layout, self._b.function.threads
        (count, vectors), across = layout.shape, layout.across(threads)
        passes = ceil_div(vectors, across)
        with b.loop("turn", self._turns, unroll or self._turns) as turn:
            number = turn // passes * (threads // across) + b.thread // across
            vector = turn % passes * across + b.thread % across
            with b.when(below(number, count) & below(vector, vectors)):
                number, at = b.index("number", number, count), b.index("vector", vector, vectors) * layout.lanes
                yield (turn, at, number) if layout.operand.panel else (turn, number, at)

    def _source(self, step: Index, line: Index, k: Index, lane: Index) -> tuple[Point, Guard]:
        side = self.layout.operand
        assert isinstance(side, Side)
        number, at = (k, line) if side.panel else (line, k)
        point, counts = self._line(step, number)
        return point | {side.along: at + lane}, counts & below(at + lane, side.along.extent)

    def load_once(self) -> None:
        """With no registers to hold all of it. A wait for copies and a barrier must follow."""
        b, layout = self._b, self.layout
        if layout.is_async:
            return self.start(ZERO, ZERO)
        for _, line, k in self._vectors(unroll=8):
            point, valid = self._source(ZERO, line, k, lane_index(layout.lanes))
            value = Lowering(b, layout.lanes).read(layout.operand.access, point, layout.dtype, valid)
            b.store(self.memory, layout.offset(ZERO, line, k), ir.splat(value, layout.lanes))


def load_tiles(b: Builder, work: Work, layouts: tuple[SideLayout, ...], stages: int) -> list[SideTile]:
    def keys(step: Index, line: Index) -> tuple[Point, Guard]:
        key = work.key(step) + line
        return work.site | {work.tiling.problem.key: key}, below(key, work.length)

    queries = SideTile(b, "query", layouts[0], 1, lambda _, row: (work.point(row), ALWAYS))
    return [queries, SideTile(b, "key", layouts[1], stages, keys), SideTile(b, "value", layouts[2], stages, keys)]
