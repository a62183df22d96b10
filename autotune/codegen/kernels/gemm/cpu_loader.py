"""How a CPU work-item brings b in by itself."""

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.lowering import Lowering, Point, lane_index, locate
from autotune.codegen.tiles.vectors import PREFETCH, transposed
from autotune.spec.index import Index, flatten, minimum
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import highest, lowest


class OwnPanel:
    """Columns of b transposed or decoded into [k, column] in local memory, where they stay in this core's cache."""

    def __init__(self, b: Builder, problem: Contraction, batch: Index, first: Index, vectors: int, lanes: int) -> None:
        self._b, self._operand, self._lanes, self._width = b, problem.b, lanes, vectors * lanes
        self._batch = batch
        self._memory = b.shared("panel", "float32", highest(problem.k) * self._width)
        with b.loop("j", vectors, unroll=1) as j:
            column = first + j * lanes
            if problem.b.panel:
                count = problem.b.k_axes[-1].extent  # the codes of a word
                with b.loop("word", problem.k // count, unroll=1) as word, b.loop("at", count, count) as at:
                    point = problem.b.point(batch, column + lane_index(lanes), word * count + at)
                    value = ir.splat(problem.b.read(Lowering(b, lanes), point), lanes)
                    b.store(self._memory, (word * count + at) * self._width + j * lanes, value)
            elif lowest(problem.k) >= lanes:
                with b.loop("square", ceil_div(problem.k, lanes), unroll=1) as square:
                    # The last square may overlap the one before.
                    self._transpose_square(column, b.index("k", minimum(square * lanes, problem.k - lanes)), j)
            else:
                with b.loop("k", problem.k, unroll=1) as k, b.loop("i", lanes, unroll=1) as i:
                    value = Lowering(b).read(problem.b.access, self._point(column + i, k), "float32")
                    b.assign(self._memory[k * self._width + j * lanes + i], value)

    def _point(self, column: Index, k: Index) -> Point:
        """Columns past the end repeat the last one: their results are never stored."""
        return self._operand.point(self._batch, minimum(column, self._operand.extent - 1), k)

    def _transpose_square(self, column: Index, k: Index, j: Index) -> None:
        b, lanes, access = self._b, self._lanes, self._operand.access
        lines: list[ir.Value] = []
        for i in range(lanes):
            b.emit(PREFETCH(b.memory(access.tensor).pointer(locate(access, self._point(column + i, k))[0])))
            lines.append(Lowering(b, lanes).read(access, self._point(column + i, k + lane_index(lanes)), "float32"))
        for i, line in enumerate(transposed(b, lines)):
            b.store(self._memory, (k + i) * self._width + j * lanes, line)

    def read(self, point: Point, j: Index) -> ir.Value:
        axes = self._operand.k_axes
        k = flatten([point[axis] for axis in axes], [axis.extent for axis in axes])
        return self._b.load(self._memory, k * self._width + j * self._lanes, self._lanes, "float32")
