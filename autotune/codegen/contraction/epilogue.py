"""The epilogue: applies the tail to finished sums and stores them, whichever core made them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.contraction.order import Tile
from autotune.codegen.contraction.problem import Contraction
from autotune.codegen.index import Index
from autotune.codegen.lowering import Lowering, Point, lane_index, spread
from autotune.language.expr import Axis, Expr


class Fragment(NamedTuple):
    """Sums for neighbouring columns of one row, which may lie outside the output."""

    row: Index
    column: Index
    sums: ir.Load


class Epilogue:
    def __init__(
        self, b: Builder, problem: Contraction, tile: Tile, row_point: Callable[[Index, Sequence[Axis]], Point] = spread
    ) -> None:
        self._b, self._problem, self._row_point = b, problem, row_point
        self._site = spread(tile.batch, problem.batch_axes)
        known = problem.batch_axes + problem.a.axes + problem.b.axes
        self._site |= {axis: tile.split for axis in problem.output.axes if axis not in known}

    def point(self, row: Index, column: Index, lanes: int = 1) -> Point:
        a, b = self._problem.a, self._problem.b
        return self._site | self._row_point(row, a.axes) | spread(column + lane_index(lanes), b.axes)

    def tail(
        self, row: Index, column: Index, sums: ir.Value, staged: Mapping[Expr, ir.Value] | None = None
    ) -> ir.Value:
        """`staged` has the values of those reads of the tail that the core has fetched itself."""
        problem, lanes = self._problem, sums.type.lanes
        assert problem.output.body is not None
        lowering = Lowering(self._b, lanes, given={problem.sum: ir.cast(sums, "float32"), **(staged or {})})
        return lowering.values(problem.output.body, [self.point(row, column, lanes)])[0]

    def store(self, row: Index, column: Index, value: ir.Value) -> None:
        output, lanes = self._problem.output, value.type.lanes
        Lowering(self._b, lanes).write(output[output.axes], self.point(row, column, lanes), value)

    def finish_one(self, row: Index, column: Index, sums: ir.Value) -> None:
        self.store(row, column, self.tail(row, column, sums))

    def finish(self, fragments: Callable[[], Iterator[Fragment]], in_place: bool = True) -> None:
        """Where the sums' registers can hold the results `in_place`, all loads of the tail come before any store.

        The compiler would not order them so itself, since the output may be the residual.
        """
        if not self._problem.tail_reads or not in_place:
            for fragment in fragments():
                self.finish_one(*fragment)
            return
        for row, column, sums in fragments():
            self._b.assign(sums, self.tail(row, column, sums))
        for fragment in fragments():
            self.store(*fragment)
