"""The CPU core: a work-item walks register tiles, broadcasting a against vectors of a panel of b."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.cpu_loader import OwnPanel, OwnRows
from autotune.codegen.kernels.gemm.epilogue import Epilogue
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.gemm.quantized import EXACT_TERMS
from autotune.codegen.long_sums import summing_loop
from autotune.codegen.lowering import Lowering, Point, in_vectors, lane_index, spread
from autotune.codegen.profile import Profile, require
from autotune.codegen.tiles import atoms
from autotune.codegen.tiles.codes import Coded
from autotune.codegen.tiles.computed import Computed
from autotune.codegen.tiles.fma import add_to_row
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.scheduler import Tile, TileOrder
from autotune.codegen.tiles.vectors import to_whole
from autotune.language.expr import Axis, Tensor, volume
from autotune.spec.device import DeviceInfo
from autotune.spec.index import Index, as_index, below, minimum
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import highest, lowest, varies

_Read = Callable[[Point, Index], ir.Value]  # (a point along k, a vector's or a row's number) -> its value


@dataclass(frozen=True)
class CpuVectors:
    """Unless an earlier stage has packed b, each work-item packs its own panel. It may also decode codes into one."""

    problem: Contraction
    rows: int  # of a register tile
    vectors: int  # across it
    vector: int
    row_tiles: int  # for a work-item
    column_tiles: int
    unroll: int
    band: int
    decodes_ahead: bool = False

    @property
    def _has_own_panel(self) -> bool:
        return self.decodes_ahead or not self.problem.b.panel

    @property
    def _decodes(self) -> bool:
        """In the main loop."""
        return isinstance(self.problem.b, Coded) and not self.decodes_ahead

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
        require(not self._has_own_panel or self.column_tiles == 1, "a work-item packs only one panel")
        require(self.vector >= p.fold, "a vector narrower than a pair")
        require(self.rows <= p.m, "a register tile taller than the output")
        per_vector = ceil_div(self.vector, device.vector_lanes)
        across = self.vectors * per_vector
        registers = (self.rows + 1) * across + 1
        require(registers <= (32 if device.vector_lanes >= 16 else 16), "too many vector registers")
        tiles = p.batch * ceil_div(p.m, self.rows) * ceil_div(p.n, self.vector) / self.vectors
        steps = p.k * tiles / order.tiles
        # Two multiply-adds and two loads a cycle, with a latency of four. Unevenly spaced rows each need a pointer.
        scattered = p.a.is_stored and not p.a.panel and len(p.a.axes) > 1 and p.a.axes[-1].extent % self.rows
        loads = across + self.rows + (max(0, self.rows - 8) if scattered else 0)
        step = max(4, (self.rows + 3 * self._decodes) * across / 2, loads / 2) + loads / 8 + 0.5 / self.unroll
        packing: float = p.k * across * (3 if p.b.panel else 8) * self._has_own_panel
        b_bytes = p.b.bytes_per_element if self._decodes else 4
        own_rows = 0
        if isinstance(p.a, Computed):
            require(self.rows * self.row_tiles % p.a.lines == 0, "a computed piece would span two work-items")
            own_rows = self.rows * self.row_tiles * p.k
            packing += own_rows * p.a.cycles
        return Profile(
            blocks=order.tiles,
            threads=1,
            shared_bytes=4 * (highest(p.k) * self._columns * self._has_own_panel + own_rows),
            registers=registers,
            math_cycles=steps * (step + 6 * self.rows * across / p.k) + packing + 100,
            cache_bytes=steps
            * (b_bytes * self._columns * (0.5 + 2 / self.row_tiles) + 16 * self.rows / self.column_tiles),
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
        last_vectors = self.vectors if varies(p.n) else ceil_div(p.n - (panel_count - 1) * self._columns, self.vector)
        first = tile.column * self._columns
        own = OwnPanel(b, p, tile.batch, first, self.vectors, self.vector) if self._has_own_panel else None

        height, computed = self.rows * self.row_tiles, p.a if isinstance(p.a, Computed) else None
        own_rows = computed and OwnRows(b, computed, tile.batch, tile.row * height, height, self.rows)

        def register_tile(row: Index, panel: Index, vectors: int) -> None:
            column = panel * self._columns

            def read_packed(point: Point, j: Index) -> ir.Value:
                at = point | spread(column + j * self.vector + lane_index(self.vector), p.b.axes)
                return p.b.read(Lowering(b, self.vector), at, "float32")

            read_row = partial(own_rows.read, down * self.rows) if own_rows else None
            self._register_tile(b, tile, row * self.rows, column, vectors, own.read if own else read_packed, read_row)

        # Its own rows are in the cache already, so it stays on a panel for all of them.
        loops, turn = [("down", self.row_tiles), ("across", self.column_tiles)], -1 if own_rows else 1
        with ExitStack() as nest:
            down, across = [nest.enter_context(b.loop(*each, unroll=1)) for each in loops[::turn]][::turn]
            row, panel = tile.row * self.row_tiles + down, tile.column * self.column_tiles + across
            with b.when(below(row, row_count)):
                row, whole = b.index("rows", row, row_count), panel_count - (last_vectors < self.vectors)
                if whole:
                    with b.when(below(panel, whole)):
                        register_tile(row, b.index("panel", panel, whole), self.vectors)
                if whole != panel_count:
                    with b.when(below(whole - 1, panel) & below(panel, panel_count)):
                        register_tile(row, as_index(whole), last_vectors)
        return b

    @contextmanager
    def _loops(self, b: Builder, axes: Sequence[Axis], sums: ir.Memory, is_exact: bool) -> Iterator[Point]:
        with ExitStack() as loops:
            point = {}
            for position, axis in enumerate(axes):
                unroll = self.unroll if axis is self.problem.a.k_axes[-1] else 1
                terms = 0 if is_exact else volume(axes[position + 1 :])
                point[axis] = loops.enter_context(summing_loop(b, axis.name, axis.extent, unroll, sums, terms))
            yield point

    @contextmanager
    def _float_sums(self, b: Builder, sums: ir.Memory, finished: ir.Memory) -> Iterator[Point]:
        with self._loops(b, self.problem.a.k_axes, sums, False) as point:
            yield point
        b.comment("Through memory, so that the epilogue is a small loop and the accumulators stay in registers.")
        for i in b.unrolled("i", sums.size):
            b.store(finished, i * self.vector, sums[i])

    @contextmanager
    def _whole_sums(self, b: Builder, sums: ir.Memory, finished: ir.Memory) -> Iterator[Point]:
        """In floats, which a CPU multiplies faster, for as long as those are exact."""
        axes, zero = self.problem.a.k_axes, ir.Literal(0, ir.Type("int32", self.vector))
        cut = next(at for at in range(len(axes)) if volume(axes[at:]) <= EXACT_TERMS)
        for i in b.unrolled("i", sums.size):
            b.store(finished, i * self.vector, zero)
        with self._loops(b, axes[:cut], sums, True) as outer:
            with self._loops(b, axes[cut:], sums, True) as inner:
                yield outer | inner
            for i in b.unrolled("i", sums.size):
                total = finished.vector(i * self.vector, self.vector)
                b.assign(total, ir.apply("add", total, to_whole(sums[i])))
                b.assign(sums[i], ir.Literal(0))

    def _register_tile(
        self, b: Builder, tile: Tile, row: Index, column: Index, vectors: int, read: _Read, read_row: _Read | None
    ) -> None:
        p = self.problem
        # The last tile moves up rather than reach past the end, so no read needs a check.
        # Where there may be fewer rows than that, those past the end repeat the last one.
        is_filled = p.a.panel or read_row
        repeats = not is_filled and lowest(p.m) < self.rows
        first = row if is_filled or repeats else b.index("first_row", minimum(row, p.m - self.rows))
        atom = atoms.fma("float32", self.vector)
        own = RegisterTile.zeros(b, "acc", atom, atom.repeated(self.rows, vectors * self.vector), (first, column))
        finished = b.registers("finished", ir.Type(p.accumulator), own.memory.size * self.vector)
        loops = self._whole_sums if p.accumulator == "int32" else self._float_sums
        with loops(b, own.memory, finished) as along:
            point = spread(tile.batch, p.a.batch_axes) | along
            right = b.registers("right", atom.register, vectors)
            for j in b.unrolled("j", vectors):
                b.assign(right[j], read(point, j))
            for i in b.unrolled("i", self.rows):
                line = b.index("line", minimum(first + i, p.m - 1)) if repeats else first + i
                at = point | spread(line, p.a.axes)
                left = read_row(at, i) if read_row else Lowering(b).read(p.a.access, at, "float32")
                add_to_row(own, i, left, right.__getitem__)
        epilogue = Epilogue(b, p, tile)
        with b.loop("i", self.rows, 1) as i, b.when(below(row, first + i + 1)), b.loop("j", vectors, 1) as j:

            def finish(at: Index, lanes: int) -> None:
                epilogue.finish_one(first + i, at, finished.vector(i * vectors * self.vector + at - column, lanes))

            in_vectors(b, column + j * self.vector, self.vector, p.n, finish, p.fold)
