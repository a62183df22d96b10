"""Attention on a CPU, with the lanes along the queries.

Everything that belongs to a query is held transposed. So the softmax needs no work across lanes, and both products
broadcast single elements of k and v, which need no transpose.
"""

import math
from collections.abc import Callable

import numpy as np

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.cpu_keys import Keys
from autotune.codegen.kernels.attention.problem import LEAST_TOTAL, LOG2_E
from autotune.codegen.kernels.attention.work import Work
from autotune.codegen.lowering import Lowering, lane_index
from autotune.codegen.tiles.vectors import in_pieces, in_runs, larger, small_exp2, transposed
from autotune.language.expr import Access
from autotune.spec.index import ALWAYS, Index, IndexLike, as_index
from autotune.spec.integers import round_up


class Panel:
    """A register tile is `lines` keys, or columns of v, by all the `vectors` of rows."""

    def __init__(self, b: Builder, work: Work, lanes: int, vectors: int, lines: int, unroll: int) -> None:
        self._b, self._work, self._problem = b, work, (p := work.tiling.problem)
        self._lanes, self._vectors, self._lines, self._unroll = lanes, vectors, lines, unroll
        self._vector = ir.Type("float32", lanes)
        depth, columns = (round_up(axis.extent, lanes) for axis in (p.depth, p.column))
        self._pitch = max(depth, columns)
        self._queries = b.registers("queries", self._vector, depth * vectors)
        self._scores = b.registers("scores", self._vector, round_up(work.tiling.keys, lines) * vectors)
        self._sums = b.registers("sums", self._vector, columns * vectors)
        self._peaks, self._totals, self._decays = (
            b.registers(name, self._vector, vectors) for name in ("peaks", "totals", "decays")
        )
        self._staging = b.registers("staging", ir.FLOAT, max(lanes, round_up(work.tiling.keys, lines)) * self._pitch)

    def attend(self) -> None:
        b = self._b
        self._pack_queries()
        with b.loop("i", self._sums.size, unroll=1) as i:
            b.assign(self._sums[i], ir.Literal(0))
        for j in b.unrolled("j", self._vectors):
            b.assign(self._peaks[j], ir.Literal(float(np.finfo(np.float32).min)))
            b.assign(self._totals[j], ir.Literal(0))
            if not self._problem.has_softmax:
                b.assign(self._decays[j], ir.Literal(1))
        with b.loop("step", self._work.steps, unroll=1) as step:
            keys = Keys(b, self._work, step)
            self._multiply_keys(keys)
            if not self._problem.scale:
                self._score(keys)
            if self._problem.has_softmax:
                self._hide(keys)
                self._weigh(keys)
            self._multiply_values(keys)
        self._finish()

    def _pack_queries(self) -> None:
        """A plain scale goes into them, so that the products count doublings."""
        b, p, lanes = self._b, self._problem, self._lanes
        with b.loop("j", self._vectors, unroll=1) as j:
            with b.loop("i", lanes, unroll=1) as i:
                row = self._work.point(j * lanes + i)
                for first, width in in_pieces(b, "piece", p.depth.extent, lanes):
                    value = Lowering(b, width).read(p.q, row | {p.depth: first + lane_index(width)}, "float32")
                    value = ir.apply("mul", value, ir.Literal(p.scale * LOG2_E)) if p.scale else value
                    b.store(self._staging, i * self._pitch + first, value)
            with b.loop("square", self._queries.size // self._vectors // lanes, unroll=1) as square:
                lines = [
                    b.load(self._staging, square * lanes + i * self._pitch, lanes, "float32") for i in range(lanes)
                ]
                for c, line in enumerate(transposed(b, lines)):
                    b.assign(self._queries[(square * lanes + c) * self._vectors + j], line)

    def _product(
        self, lines: int, length: IndexLike, right: ir.Memory, left: Callable[[Index, Index], Index]
    ) -> ir.Memory:
        """`left` says where a line's element is staged."""
        b, vectors = self._b, self._vectors
        tile = b.registers("acc", self._vector, lines * vectors, zeroed=True)
        with b.loop("k", length, self._unroll) as k:
            own = [b.let("right", right[k * vectors + j]) for j in range(vectors)]
            for i in b.unrolled("i", lines):
                factor = b.let("left", ir.splat(self._staging[left(i, k)], self._lanes))
                for j, vector in enumerate(own):
                    b.assign(tile[i * vectors + j], ir.apply("fma", factor, vector, tile[i * vectors + j]))
        return tile

    def _stage(self, keys: Keys, access: Access, width: int, count: Index) -> None:
        """As floats at a fixed pitch, so that one pointer serves a register tile whatever the strides are."""
        b = self._b
        with b.loop("n", count, unroll=1) as n:
            key = keys.nearest(n)
            for first, lanes in in_pieces(b, "piece", width, self._lanes):
                b.store(self._staging, n * self._pitch + first, keys.read(access, key, first, lanes))

    def _multiply_keys(self, keys: Keys) -> None:
        b, p, lines = self._b, self._problem, self._lines
        groups = b.index("groups", (keys.count + lines - 1) // lines)
        self._stage(keys, p.k, p.depth.extent, groups * lines)
        with b.loop("group", groups, unroll=1) as group:
            tile = self._product(
                lines, p.depth.extent, self._queries, lambda i, c: (group * lines + i) * self._pitch + c
            )
            for i in b.unrolled("i", tile.size):
                b.assign(self._scores[group * tile.size + i], tile[i])

    def _score(self, keys: Keys) -> None:
        b, p, lanes = self._b, self._problem, self._lanes
        with b.loop("j", self._vectors, unroll=1) as j, b.loop("n", keys.count, unroll=1) as n:
            own = self._scores[n * self._vectors + j]
            point = self._work.point(j * lanes + lane_index(lanes)) | {p.key: keys.key(n)}
            b.assign(own, Lowering(b, lanes, given={p.dot: own}).values(p.score, [point], "float32")[0])

    def _hide(self, keys: Keys) -> None:
        """Only a step on an edge pays for it."""
        b, p, work, lanes = self._b, self._problem, self._work, self._lanes
        sees_all = work.sees(work.query, keys.last_query, keys.first, keys.first + keys.count - 1)
        if not (p.begins or p.ends) or sees_all == ALWAYS:
            return
        with b.unless(sees_all), b.loop("j", self._vectors, unroll=1) as j:
            bounds = b.registers("bounds", ir.FLOAT, 2 * lanes)
            with b.loop("i", lanes) as i:
                query = work.point(j * lanes + i)[p.query]
                b.assign(bounds[i], ir.Count(work.begin(query) - keys.first))
                b.assign(bounds[lanes + i], ir.Count(work.end(query) - keys.first))
            begin, end = (b.load(bounds, as_index(at), lanes, "float32") for at in (0, lanes))
            with b.loop("n", keys.count, unroll=1) as n:
                own, hidden = self._scores[n * self._vectors + j], ir.Literal(-math.inf)
                value = ir.apply("where", ir.apply("less", ir.Count(n), end), own, hidden)
                b.assign(
                    own, ir.apply("where", ir.apply("less", ir.Count(n), begin), hidden, value) if p.begins else value
                )

    def _power(self, value: ir.Value, peak: ir.Value) -> ir.Value:
        difference = ir.apply("sub", value, peak)
        return small_exp2(difference if self._problem.scale else ir.apply("mul", difference, ir.Literal(LOG2_E)))

    def _weigh(self, keys: Keys) -> None:
        b, vectors = self._b, self._vectors
        peaks = [b.variable("peak", self._peaks[j]) for j in range(vectors)]
        totals = [b.variable("total", ir.Literal(0, self._vector)) for _ in peaks]
        with b.loop("n", keys.count, unroll=1) as n:
            for j, peak in enumerate(peaks):
                b.assign(peak, larger(self._scores[n * vectors + j], peak))
        with b.loop("n", keys.count, unroll=1) as n:
            for j, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                weight = b.let("weight", self._power(self._scores[n * vectors + j], peak))
                b.assign(self._scores[n * vectors + j], weight)
                b.assign(total, ir.apply("add", total, weight))
        for j, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
            b.assign(self._decays[j], self._power(self._peaks[j], peak))
            b.assign(self._totals[j], ir.apply("fma", self._totals[j], self._decays[j], total))
            b.assign(self._peaks[j], peak)

    def _multiply_values(self, keys: Keys) -> None:
        self._stage(keys, self._problem.v, self._problem.column.extent, keys.count)
        for first, lines in in_runs(self._b, "group", self._problem.column.extent, self._lines):
            self._add_columns(keys, first, lines)

    def _add_columns(self, keys: Keys, first: Index, lines: int) -> None:
        b = self._b
        tile = self._product(lines, keys.count, self._scores, lambda i, n: n * self._pitch + first + i)
        for i in b.unrolled("i", tile.size):
            own = self._sums[first * self._vectors + i]
            b.assign(own, ir.apply("fma", own, self._decays[i % self._vectors], tile[i]))

    def _finish(self) -> None:
        b, lanes, divides = self._b, self._lanes, self._problem.has_softmax and not self._work.tiling.parts
        with b.loop("j", self._vectors, unroll=1) as j:
            total = ir.apply("maximum", self._totals[j], ir.Literal(LEAST_TOTAL))
            factor = b.let("factor", ir.apply("reciprocal", total)) if divides else ir.Literal(1)
            with b.loop("square", self._sums.size // self._vectors // lanes, unroll=1) as square:
                sums = (self._sums[(square * lanes + c) * self._vectors + j] for c in range(lanes))
                for i, line in enumerate(
                    transposed(b, [b.let("result", ir.apply("mul", each, factor)) for each in sums])
                ):
                    b.store(self._staging, square * lanes + i * self._pitch, line)
            with b.loop("i", lanes, unroll=1) as row, b.when(self._work.owns(j * lanes + row)):
                self._write_row(j, row)

    def _write_row(self, j: Index, i: Index) -> None:
        b, p, parts, lanes = self._b, self._problem, self._work.tiling.parts, self._lanes
        output, row = self._work.tiling.output, self._work.point(j * lanes + i)
        assert p.output.body is not None
        if parts:
            row |= {each.axes[0]: self._work.split for each in (parts.sums, parts.peaks, parts.totals)}
        if parts and p.has_softmax:
            scalars, unit = b.registers("scalars", ir.FLOAT, lanes), ir.Literal(1 / LOG2_E if p.scale else 1)
            for part, value in ((parts.peaks, ir.apply("mul", self._peaks[j], unit)), (parts.totals, self._totals[j])):
                b.store(scalars, as_index(0), value)
                Lowering(b).write(part[part.axes], row, scalars[i])
        for first, width in in_pieces(b, "piece", p.column.extent, lanes):
            value = b.load(self._staging, i * self._pitch + first, width, "float32")
            lowering, point = Lowering(b, width, given={p.result: value}), row | {p.column: first + lane_index(width)}
            lowering.write(output[output.axes], point, value if parts else lowering.values(p.output.body, [point])[0])
