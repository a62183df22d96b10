"""Attention on a CPU for a few queries, as in decoding: the lanes run along the lines of k and v."""

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.cpu_keys import Keys
from autotune.codegen.kernels.attention.softmax import weighing
from autotune.codegen.kernels.attention.work import Work
from autotune.codegen.lowering import Lowering, lane_index
from autotune.codegen.tiles import atoms
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.vectors import in_runs, line_sums
from autotune.spec.index import Index, as_index


class Rows:
    """`lanes` divide the lines of k and v. A register tile is all the rows by `vectors`."""

    def __init__(self, b: Builder, work: Work, lanes: int, vectors: int) -> None:
        self._b, self._work, self._problem, self._lanes, self._vectors = b, work, work.tiling.problem, lanes, vectors
        self._rows, atom, origin = work.queries * work.tiling.heads, atoms.fma("float32", lanes), (as_index(0),) * 2
        self._vector, self._pieces = atom.register, self._problem.depth.extent // lanes
        self._queries = b.registers("queries", self._vector, self._rows * self._pieces)
        self._scores, self._sums = (
            RegisterTile.zeros(b, name, atom, atom.repeated(self._rows, width), origin, 1)
            for name, width in (("scores", work.tiling.keys), ("sums", self._problem.column.extent))
        )
        self._weights = b.registers("weights", ir.FLOAT, self._rows * work.tiling.keys)

    def attend(self) -> None:
        b, p, work, lanes = self._b, self._problem, self._work, self._lanes
        with b.loop("i", self._rows, unroll=1) as i, b.loop("piece", self._pieces, unroll=1) as piece:
            point = work.point(i) | {p.depth: piece * lanes + lane_index(lanes)}
            b.assign(self._queries[i * self._pieces + piece], Lowering(b, lanes).read(p.q, point, "float32"))
        softmax = weighing(b, work, self._sums, lanes)
        with b.loop("step", work.steps, unroll=1) as step:
            keys = Keys(b, work, step)
            self._multiply_keys(keys)
            softmax.absorb(self._scores, step)
            softmax.rescale()
            for n in b.unrolled("n", self._scores.memory.size):
                b.store(self._weights, n * lanes, self._scores.memory[n])
            for first, vectors in in_runs(b, "group", p.column.extent // lanes, self._vectors):
                self._add_columns(keys, first, vectors)
        softmax.finish()

    def _multiply_keys(self, keys: Keys) -> None:
        """A vector's worth of keys are summed across their lanes together."""
        b, p, lanes, rows = self._b, self._problem, self._lanes, self._rows
        partial = b.registers("partial", self._vector, rows * lanes)
        with b.loop("group", (keys.count + lanes - 1) // lanes, unroll=1) as group:
            with b.loop("n", lanes, unroll=1) as n:
                key, dots = keys.nearest(group * lanes + n), b.registers("dots", self._vector, rows, zeroed=True)
                with b.loop("piece", self._pieces, unroll=8) as piece:
                    own = keys.read(p.k, key, piece * lanes, lanes)
                    for i in b.unrolled("i", rows):
                        b.assign(dots[i], ir.apply("fma", self._queries[i * self._pieces + piece], own, dots[i]))
                for i in b.unrolled("i", rows):
                    b.assign(partial[i * lanes + n], dots[i])
            with b.loop("i", rows, unroll=1) as i:
                square = [b.let("line", partial[i * lanes + n]) for n in range(lanes)]
                self._scores.fragment(i, group).assign(b, line_sums(b, square))

    def _add_columns(self, keys: Keys, first: Index, vectors: int) -> None:
        b, lanes = self._b, self._lanes
        tile = b.registers("acc", self._vector, self._rows * vectors, zeroed=True)
        with b.loop("n", keys.count, unroll=1) as n:
            key = keys.key(n)
            for j in b.unrolled("j", vectors):
                own = keys.read(self._problem.v, key, (first + j) * lanes, lanes)
                for i in b.unrolled("i", self._rows):
                    weight = self._weights[i * self._work.tiling.keys + n]
                    b.assign(tile[i * vectors + j], ir.apply("fma", weight, own, tile[i * vectors + j]))
        for i in b.unrolled("i", self._rows):
            for j in b.unrolled("j", vectors):
                total = self._sums.fragment(i, first + j)
                total.assign(b, ir.apply("add", total.value, tile[i * vectors + j]))
