"""The CPU core: a work-item walks register tiles, broadcasting a against vectors of a panel of b."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.contraction.cpu_loader import OwnPanel
from autotune.codegen.contraction.epilogue import Epilogue
from autotune.codegen.contraction.order import Tile, TileOrder
from autotune.codegen.contraction.problem import Contraction
from autotune.codegen.index import Index, as_index, below, minimum
from autotune.codegen.lowering import Lowering, Point, in_vectors, lane_index, spread
from autotune.codegen.profile import Profile, require
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div

_ReadPanel = Callable[[Point, Index], ir.Value]  # (a point of the depth, a vector's number) -> that vector


@dataclass(frozen=True)
class CpuVectors:
    """Unless an earlier stage has packed b, each work-item packs its own panel."""

    problem: Contraction
    rows: int  # of a register tile
    vectors: int  # across it
    vector: int
    row_tiles: int  # for a work-item
    column_tiles: int
    unroll: int
    band: int

    @property
    def output(self) -> Tensor:
        return self.problem.output

    @property
    def _columns(self) -> int:
        return self.vectors * self.vector

    @property
    def _order(self) -> TileOrder:
        return TileOrder.of(
            self.problem.extents, self.rows * self.row_tiles, self._columns * self.column_tiles, band=self.band
        )

    def profile(self, device: DeviceInfo) -> Profile:
        p, order = self.problem, self._order
        require(p.b.panel or self.column_tiles == 1, "a work-item packs only one panel")
        require(self.rows <= p.m, "a register tile taller than the output")
        per_vector = ceil_div(self.vector, device.vector_lanes)
        across = self.vectors * per_vector
        registers = (self.rows + 1) * across + 1
        require(registers <= (32 if device.vector_lanes >= 16 else 16), "too many vector registers")
        tiles = p.batch * ceil_div(p.m, self.rows) * ceil_div(p.n, self.vector) / self.vectors
        depth = p.k * tiles / order.tiles
        # Two multiply-adds and two loads a cycle, with a latency of four. Unevenly spaced rows each need a pointer.
        scattered = not p.a.panel and len(p.a.axes) > 1 and p.a.axes[-1].extent % self.rows
        loads = across + self.rows + (max(0, self.rows - 8) if scattered else 0)
        step = max(4, self.rows * across / 2, loads / 2) + loads / 8 + 0.5 / self.unroll
        packing = 0 if p.b.panel else p.k * across * 8
        return Profile(
            blocks=order.tiles,
            threads=1,
            shared_bytes=0 if p.b.panel else 4 * p.k * self._columns,
            registers=registers,
            math_cycles=depth * (step + 6 * self.rows * across / p.k) + packing + 100,
            cache_bytes=depth * 4 * (self._columns * (0.5 + 2 / self.row_tiles) + 4 * self.rows / self.column_tiles),
            memory_bytes=p.memory_bytes,
            round_trips=0,
            useful=p.useful(tiles, self.rows, self._columns, p.k),
            access_bytes=4 * self.vector,
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        p, order = self.problem, self._order
        b = Builder("contraction_cpu", device, order.tiles, 1, overlap)
        tile = order.tile(b, b.block)
        row_count, panel_count = ceil_div(p.m, self.rows), ceil_div(p.n, self._columns)
        last_vectors = ceil_div(p.n - (panel_count - 1) * self._columns, self.vector)
        own = None if p.b.panel else OwnPanel(b, p, tile.batch, tile.column * self._columns, self.vectors, self.vector)

        def register_tile(row: Index, panel: Index, vectors: int) -> None:
            column = panel * self._columns

            def read_packed(point: Point, j: Index) -> ir.Value:
                at = point | spread(column + j * self.vector + lane_index(self.vector), p.b.axes)
                return Lowering(b, self.vector).read(p.b.access, at, "float32")

            self._register_tile(b, tile, row * self.rows, column, vectors, own.read if own else read_packed)

        with b.loop("down", self.row_tiles, unroll=1) as down, b.loop("across", self.column_tiles, unroll=1) as across:
            row, panel = tile.row * self.row_tiles + down, tile.column * self.column_tiles + across
            with b.when(below(row, row_count)):
                row, whole = b.index("rows", row, row_count), panel_count - (last_vectors < self.vectors)
                if whole:
                    with b.when(below(panel, whole)):
                        register_tile(row, b.index("panel", panel, whole), self.vectors)
                if whole < panel_count:
                    with b.when(below(whole - 1, panel) & below(panel, panel_count)):
                        register_tile(row, as_index(whole), last_vectors)
        return b

    def _register_tile(self, b: Builder, tile: Tile, row: Index, column: Index, vectors: int, read: _ReadPanel) -> None:
        p = self.problem
        # The last tile moves up rather than reach past the end, so no read needs a check.
        first = row if p.a.panel else b.index("first_row", minimum(row, p.m - self.rows))
        element, count = ir.Type("float32", self.vector), self.rows * vectors
        sums = b.registers("sums", element, count, zeroed=True)
        with ExitStack() as loops:
            point = spread(tile.batch, p.batch_axes)
            for axis in p.a.depth:
                unroll = self.unroll if axis is p.a.depth[-1] else 1
                point[axis] = loops.enter_context(b.loop(axis.name, axis.extent, unroll))
            right = b.registers("right", element, vectors)
            for j in b.unrolled("j", vectors):
                b.assign(right[j], read(point, j))
            for i in b.unrolled("i", self.rows):
                left = Lowering(b).read(p.a.access, point | spread(first + i, p.a.axes), "float32")
                for j in b.unrolled("j", vectors):
                    b.assign(sums[i * vectors + j], ir.apply("fma", left, right[j], sums[i * vectors + j]))

        b.comment("Through memory, so that the tail is a small loop and the sums stay in registers.")
        finished = b.registers("finished", ir.FLOAT, count * self.vector)
        for i in b.unrolled("i", count):
            b.store(finished, i * self.vector, sums[i])
        epilogue = Epilogue(b, p, tile)
        with b.loop("i", self.rows, 1) as i, b.when(below(row, first + i + 1)), b.loop("j", vectors, 1) as j:

            def finish(at: Index, lanes: int) -> None:
                epilogue.finish_one(first + i, at, finished.vector(i * vectors * self.vector + at - column, lanes))

            in_vectors(b, column + j * self.vector, self.vector, p.n, finish)
