"""How a CPU work-item brings an operand in by itself."""

from contextlib import ExitStack

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.lowering import Lowering, Point, lane_index, locate
from autotune.codegen.tiles.computed import Computed
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.vectors import PREFETCH, transposed
from autotune.language.expr import accesses, reductions
from autotune.language.linear import linear_indices
from autotune.spec.index import Index, below, flatten, minimum
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.sizes import highest, lowest

_AHEAD = 2  # pieces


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
        offset = _k_at(point, self._operand) * self._width + j * self._lanes
        return self._b.load(self._memory, offset, self._lanes, "float32")


class OwnRows:
    """Rows of a computed into [row, k] in local memory, for all of the work-item's columns."""

    def __init__(self, b: Builder, a: Computed, batch: Index, first: Index, count: int, tile_rows: int) -> None:
        self._b, self._operand = b, a
        self._memory = b.shared("own_rows", "float32", count * a.k)
        end = round_up(a.extent, tile_rows)  # a register tile reads all of its rows
        with b.loop("piece", count // a.lines, unroll=1) as piece, b.when(below(first + piece * a.lines, end)):
            point = a.first_point(b, batch, first + piece * a.lines)
            with b.loop("vector", ceil_div(a.k, a.lanes), unroll=1) as vector:
                k = vector * a.lanes
                k = b.index("k", minimum(k, a.k - a.lanes)) if a.k % a.lanes else k  # the last may overlap
                self._prefetch(point, k)
                for i, value in enumerate(a.piece(b, point, k, "float32")):
                    b.store(self._memory, (piece * a.lines + i) * a.k + k, value)

    def _prefetch(self, first: Point, k: Index) -> None:
        """The taps that no earlier window has read. A piece walks too many short runs for the hardware to follow."""
        b, a = self._b, self._operand
        [window] = reductions(a.access.tensor.body)
        image = accesses(window)[0]
        with ExitStack() as loops:
            [point] = a.points(first, k, [loops.enter_context(b.loop("i", a.lines, a.lines)) + _AHEAD * a.lines])
            for form in linear_indices(image) or ():
                stride = max([1, *(step for axis, step in form.steps.items() if axis not in window.axes)])
                for tap in (axis for axis in form.steps if axis in window.axes):
                    point[tap] = tap.extent - 1 - loops.enter_context(b.loop("tap", min(stride, tap.extent)))
            b.emit(PREFETCH(b.memory(image.tensor).pointer(locate(image, point)[0])))

    def read(self, first: Index, point: Point, i: Index) -> ir.Value:
        offset = (first + i) * self._operand.k + _k_at(point, self._operand)
        return self._b.load(self._memory, offset, 1, "float32")


def _k_at(point: Point, operand: Operand) -> Index:
    return flatten([point[axis] for axis in operand.k_axes], [axis.extent for axis in operand.k_axes])
