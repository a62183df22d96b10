"""How a register tile of products becomes weights, and the end of their weighted sums."""

from collections.abc import Callable

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.work import Work
from autotune.codegen.lowering import Lowering, Point, lane_index
from autotune.codegen.tiles.registers import Fragment, RegisterTile
from autotune.spec.index import ALWAYS, Index

Store = Callable[[Fragment, ir.Value], None]


class Weighing:
    """For each step `absorb` its scores, `rescale` the sums, and add the weights times the values to them.

    Both tiles count their rows from the work's first. Every thread of a row's team must make each call.
    Here the scores are the weights; `Softmax` normalizes them.
    """

    def __init__(self, b: Builder, work: Work, sums: RegisterTile) -> None:
        self._b, self._work, self._sums, self._problem = b, work, sums, work.tiling.problem

    def absorb(self, scores: RegisterTile, step: Index, is_first: bool = False) -> None:
        """Turns products into weights. After the first step's, the sums need no `rescale`."""
        self._score(scores, key := self._work.key(step))
        self._hide(scores, key, 0.0)

    def rescale(self) -> None:
        """These weights depend on no later step."""

    def finish(self, store: Store | None = None) -> None:
        """Writes the output, unless `store` takes it, or else this split's parts."""
        if self._work.tiling.parts:
            return self._write_parts(lambda *_: None)
        self._write_output(lambda each: each.value, store)

    def _write_output(self, result_of: Callable[[Fragment], ir.Value], store: Store | None) -> None:
        b, p = self._b, self._problem
        assert p.output.body is not None
        for each in self._sums.by_rows():
            result = b.let("result", result_of(each))
            lowering, point = Lowering(b, result.type.lanes, given={p.result: result}), self._point(each)
            [value] = lowering.values(p.output.body, [point])
            if store:
                store(each, ir.splat(value, result.type.lanes))
            else:
                with b.when(self._work.owns(each.row)):
                    lowering.write(p.output[p.output.axes], point, value)

    def _write_parts(self, write_others: Callable[[Fragment, Point], None]) -> None:
        b, work, parts = self._b, self._work, self._work.tiling.parts
        assert parts is not None
        split = {each.axes[0]: work.split for each in (parts.sums, parts.peaks, parts.totals)}
        for each in self._sums.by_rows():
            point = self._point(each) | split
            with b.when(work.owns(each.row)):
                Lowering(b, each.value.type.lanes).write(parts.sums[parts.sums.axes], point, each.value)
                write_others(each, point)

    def _point(self, each: Fragment) -> Point:
        return self._work.point(each.row) | {self._problem.column: each.column + lane_index(each.value.type.lanes)}

    def _score(self, scores: RegisterTile, key: Index) -> None:
        p = self._problem

        def scored(each: Fragment) -> ir.Value:
            lanes = each.value.type.lanes
            point = self._work.point(each.row) | {p.key: key + each.column + lane_index(lanes)}
            [value] = Lowering(self._b, lanes, given={p.dot: each.value}).values(p.score, [point], "float32")
            return ir.splat(value, lanes)

        scores.map(scored)

    def _hide(self, scores: RegisterTile, key: Index, fill: float) -> None:
        """Only a tile on an edge pays for it."""
        b, work = self._b, self._work

        def hidden(each: Fragment) -> ir.Value:
            lanes, query = each.value.type.lanes, work.point(each.row)[self._problem.query]
            own = key + each.column + lane_index(lanes)
            return Lowering(b, lanes).masked(each.value, work.sees(query, query, own, own), fill)

        sees_all = work.sees(work.query, work.query + work.queries - 1, key, key + work.tiling.keys - 1)
        if sees_all != ALWAYS:
            with b.unless(sees_all):
                scores.map(hidden)
