"""The epilogue: computes a contraction's outputs from finished accumulators, whichever core made them."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.lowering import Lowering, Point, lane_index, lower_index, spread
from autotune.codegen.tiles.registers import Fragment, RegisterTile
from autotune.codegen.tiles.scheduler import Tile
from autotune.language.expr import Axis, Expr, Tensor
from autotune.spec.dtypes import FLOATS
from autotune.spec.index import ALWAYS, Guard, Index, as_index, below

Known = Mapping[Expr, ir.Value]  # nodes of the outputs' bodies that a core has values for


def uniform_values(b: Builder, problem: Contraction) -> Known:
    """The compiler would repeat them after every store."""
    once = Lowering(b)
    return {term: once.values(term, [{}])[0] for term in problem.uniform_terms}


class Epilogue:
    """Rows and columns are the outputs', and may lie outside them."""

    def __init__(
        self,
        b: Builder,
        problem: Contraction,
        tile: Tile,
        row_point: Callable[[Index, Sequence[Axis]], Point] = spread,
        uniform: Known | None = None,
    ) -> None:
        """A core may have found the `uniform` values earlier, and others that serve all of a thread's elements."""
        self._b, self._problem, self._row_point = b, problem, row_point
        # An axis that the product lacks counts the splits, or has one element.
        self._site = {a: tile.split if a.extent > 1 else as_index(0) for each in problem.outputs for a in each.axes}
        self._site |= spread(tile.batch, problem.a.batch_axes)
        self.uniform = uniform or uniform_values(b, problem)

    def point(self, row: Index, column: Index, lanes: int = 1) -> Point:
        rows, columns = self._problem.a.axes, self._problem.column_axes
        point = self._site | self._row_point(row, rows) | spread(column + lane_index(lanes), columns)
        return point | {axis: lower_index(place, point) for axis, place in self._problem.places}

    def finish_one(self, row: Index, column: Index, accumulators: ir.Value, known: Known | None = None) -> None:
        """`column` is the product's."""
        fold = self._problem.fold
        value = self._compute(row, column // fold, accumulators, known or {})
        self._store(row, column // fold, ir.splat(value, accumulators.type.lanes // fold))

    def finish(
        self,
        result: RegisterTile,
        order: Callable[[RegisterTile], Iterator[Fragment]],
        loads_first: bool,
        known: Callable[[Fragment], Known] = lambda _: {},
    ) -> None:
        """With `loads_first`, the first output waits in registers until all of it is computed.

        Otherwise each load waits for the store before it, since for all the compiler knows the two may overlap.
        """
        b, problem, fold = self._b, self._problem, self._problem.fold
        if not loads_first:
            for each in order(result):
                self.finish_one(each.row, each.column, each.value, known(each))
        elif problem.output.dtype in FLOATS and problem.accumulator == "float32" and not problem.pair:
            for each in order(result):
                each.assign(b, ir.cast(self._compute(each.row, each.column, each.value, known(each)), "float32"))
            for each in order(result):
                self._store(each.row, each.column, each.value)
        else:  # it does not fit the accumulators' place
            element = ir.Type(problem.output.dtype, result.values[-1].extent // fold)
            held = b.registers("finished", element, result.count(0) * result.count(1))
            for each in order(result):
                value = self._compute(each.row, each.column // fold, each.value, known(each))
                b.assign(held[each.number], ir.cast(value, element.dtype))
            for each in order(result):
                self._store(each.row, each.column // fold, held[each.number])

    def finish_rows(self, result: RegisterTile, known: Callable[[Fragment], Known]) -> None:
        for i in self._b.unrolled("i", result.count(0)) if self._problem.row_outputs else ():
            first = result.fragment(i, as_index(0))
            self.finish_row(first.row, first.column, known(first))

    def finish_row(self, row: Index, column: Index, known: Known) -> None:
        """Whoever has the product's first column writes the row's own outputs."""
        for output in self._problem.row_outputs:
            assert output.body is not None
            with self._b.when(below(column, 1) & self._owns(row)):
                lanes = output.shape[-1]
                lowering, point = Lowering(self._b, lanes, given=known), spread(row, self._problem.a.axes)
                point[output.axes[-1]] = lane_index(lanes)
                lowering.write(output[output.axes], point, lowering.values(output.body, [point])[0])

    def _compute(self, row: Index, column: Index, accumulators: ir.Value, known: Known) -> ir.Value:
        """Returns the first output, and writes the others."""
        problem, lanes = self._problem, accumulators.type.lanes // self._problem.fold
        sums = ir.cast(accumulators, problem.accumulator)
        given = {problem.sum: sums, **self.uniform, **self._fetched(row, column), **known}
        for half, node in enumerate(problem.pair):
            given[node] = ir.join([ir.lane(sums, 2 * i + half) for i in range(lanes)])
        is_coarse = all(each.dtype in ("float16", "bfloat16") for each in problem.outputs)
        lowering, point = Lowering(self._b, lanes, given=given, is_coarse=is_coarse), self.point(row, column, lanes)
        first, *others = [lowering.values(each.body, [point])[0] for each in problem.outputs if each.body]
        for output, value in zip(problem.outputs[1:], others, strict=True):
            self._write(output, row, column, ir.splat(value, lanes))
        return first

    def _write(self, output: Tensor, row: Index, column: Index, value: ir.Value) -> None:
        lanes, problem = value.type.lanes, self._problem
        with self._b.when(self._owns(row)):
            lowering = Lowering(self._b, lanes, given=self.uniform)
            for place in problem.targets[problem.outputs.index(output)] if problem.targets else [output[output.axes]]:
                lowering.write(place, self.point(row, column, lanes), value)

    def _store(self, row: Index, column: Index, value: ir.Value) -> None:
        self._write(self._problem.output, row, column, value)

    def _fetched(self, row: Index, column: Index) -> dict[Expr, ir.Value]:
        """The reads that the core has made itself."""
        return {}

    def _owns(self, row: Index) -> Guard:
        return ALWAYS
