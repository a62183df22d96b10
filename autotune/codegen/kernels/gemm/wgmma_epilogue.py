"""Takes a wgmma group's accumulators through the epilogue, and out by TMA, wide stores or plain ones.

Each block of a split finishes its own share of the tile's columns.
"""

from collections.abc import Iterator

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.epilogue import Epilogue, Known
from autotune.codegen.kernels.gemm.patches import SQUARE, as_squares, pixel_of
from autotune.codegen.kernels.gemm.wgmma_shape import WgmmaShape, output_view
from autotune.codegen.lowering import Lowering, spread
from autotune.codegen.tiles import wgmma
from autotune.codegen.tiles.cluster_reduce import await_reads, sum_across_cluster
from autotune.codegen.tiles.registers import Fragment, RegisterTile
from autotune.codegen.tiles.row_sums import RowSums
from autotune.codegen.tiles.scheduler import Tile
from autotune.codegen.tiles.specialized import GROUP, Barriers, Warps
from autotune.codegen.tiles.swizzled import SwizzledTile
from autotune.language.expr import Expr, accesses
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Guard, Index, as_index, below
from autotune.spec.integers import ceil_div


class Staging:
    """The epilogue's shared memory: terms by column, and a tile that holds the streamed read and then the output."""

    def __init__(self, b: Builder, s: WgmmaShape, warps: Warps) -> None:
        self._b, self._s, self.warps, self.width = b, s, warps, s.own_columns
        self.streamed = s.reads.streamed if s.tma_store else None
        count = s.groups * s.tile_n
        self.columns = {
            term: b.shared("by_column", term.dtype.accumulator, count, s.layout.columns + 4 * count * at)
            for at, term in enumerate(s.reads.by_column)
        }
        self.arrived = Barriers(b, "arrived", s.groups if self.streamed else 0, s.layout.barriers + 16 * s.stages)
        self._boxes, rows, columns = s.stored_boxes
        shape = (s.groups * self._boxes * s.is_staged, rows, columns)
        self.tile = SwizzledTile(b, "staging", s.output.dtype, shape, s.layout.staging)

    def origin(self, group: Index, tile: Tile) -> tuple[Index, Index]:
        s = self._s
        return tile.row * s.row_pitch + s.first_row(group), (tile.column * s.splits + tile.split) * self.width

    def offset(self, group: Index, row: Index, column: Index) -> Index:
        return self.tile.offset(group * self._boxes, *self._s.in_output(row, column))

    def copy(self, action: str, group: Index, tile: Tile, *barrier: ir.Pointer) -> None:
        """Moves a group's boxes: the output for "store", otherwise the streamed read."""
        b, s = self._b, self._s
        view = output_view(s.problem, None if action == "store" else self.streamed)
        assert view is not None
        view, pieces = (as_squares(view), s.group_rows // SQUARE) if s.patched else (view, 1)
        parameter = view.parameter(b, s.stored_columns, s.in_output(s.used_rows, self.width)[0], is_operand=False)
        row, column = s.in_output(*self.origin(group, tile))
        for box in b.unrolled("box", self._boxes):
            for piece in b.unrolled("square", pieces):
                down, across = piece * SQUARE, box * s.stored_columns
                start = self.tile.memory.pointer(self.tile.offset(group * self._boxes, down, across))
                staged = [] if action == "prefetch" else [start]
                at = [column + across, row + down, as_index(0), tile.batch]
                b.emit(view.copy(action, parameter, at, *staged, *barrier))

    def set_up(self) -> None:
        if self.streamed:
            for group in self._b.unrolled("i", self._s.groups):
                self.arrived.set_up(group)

    def prefetch(self, tile: Tile) -> None:
        if self.streamed:
            for group in self._b.unrolled("i", self._s.tile_groups):
                self.copy("prefetch", group, tile)

    def drain(self) -> None:
        if self._s.tma_store:
            with self._b.when(self.warps.is_leader):
                self.warps.await_stores()


class GroupEpilogue(Epilogue):
    """Making one starts its loads, which the main loop then hides."""

    def __init__(
        self, b: Builder, s: WgmmaShape, staging: Staging, group: Index, tile: Tile, uniform: Known | None = None
    ) -> None:
        super().__init__(b, s.problem, tile, pixel_of if s.patched else spread, uniform)
        self._s, self._staging, self._group, self._tile, warps = s, staging, group, tile, staging.warps
        self._row, self._column = staging.origin(group, tile)
        turns = ceil_div(staging.width, GROUP)
        reads = (read for term in s.reads.by_column for read in accesses(term) if read.free_axes)
        self._held = {read: b.registers("held", ir.Type(read.tensor.dtype), turns) for read in dict.fromkeys(reads)}
        for read, values in self._held.items():
            for turn, column in self._own_columns():
                b.assign(values[turn], Lowering(b).read(read, self.point(self._row, self._column + column)))
        self._by_row = {read: b.registers("by_row", ir.Type("float32"), s.group_rows // 32) for read in s.reads.by_row}
        for read, values in self._by_row.items():
            for i, row in wgmma.own_rows(b, s.group_rows):
                b.assign(values[i], Lowering(b).read(read, self.point(self._row + row, self._column), "float32"))
        if staging.streamed:
            with b.when(warps.is_leader):
                if s.persistent:
                    warps.await_stores()
                nbytes = s.used_rows * staging.width * SIZES[s.output.dtype]
                staging.copy("load", group, tile, staging.arrived.expect(group, nbytes))

    def finish_tile(self, result: RegisterTile, earlier_tiles: Index, row_sums: RowSums | None = None) -> None:
        b, s, staging, group, warps = self._b, self._s, self._staging, self._group, self._staging.warps
        if s.persistent and self._held and not s.is_staged:
            warps.sync(group)  # the last tile's values may still be in use
        for turn, column in self._own_columns() if self._held else ():
            with b.when(below(column, staging.width)):
                lowering = Lowering(b, given={**self.uniform, **{read: own[turn] for read, own in self._held.items()}})
                for term, columns in staging.columns.items():
                    [value] = lowering.values(term, [self.point(self._row, self._column + column)])
                    b.assign(columns[group * s.tile_n + column], value)
        if s.splits > 1:
            result = sum_across_cluster(result, warps, self._tile.split)
            if not s.is_staged:  # staging uses every value, but a store beyond the edge is skipped
                await_reads(result, staging.arrived.memory.byte_offset)
        elif s.is_staged and not s.layout.staging:
            warps.sync_all()  # staging overwrites the operands
        else:
            if s.persistent and not staging.streamed:
                staging.drain()
            warps.sync(group)
        if staging.streamed:
            staging.arrived.wait(group, earlier_tiles)

        sums = row_sums.met() if row_sums else lambda _: {}

        def known(fragment: Fragment) -> Known:
            held: dict[Expr, ir.Value] = {read: values[fragment.own_row] for read, values in self._by_row.items()}
            return held | sums(fragment)

        result = result.moved(self._row, self._column * s.problem.fold)
        self.finish(result, RegisterTile.by_columns, s.output.body is not s.problem.sum, known)
        self.finish_rows(result, known)
        if s.tma_store:
            with warps.storing(group):
                staging.copy("store", group, self._tile)
        elif s.wide_store:
            warps.sync(group)
            self._store_staged()

    def _store_staged(self) -> None:
        b, s, staging = self._b, self._s, self._staging
        lanes = 16 // SIZES[s.output.dtype]
        pieces = staging.width // lanes  # of a row
        for turn in b.unrolled("turn", ceil_div(s.used_rows * pieces, GROUP)):
            piece = turn * GROUP + staging.warps.member
            row, column = piece // pieces, piece % pieces * lanes
            with b.when(below(row, s.used_rows)):
                value = b.load(staging.tile.memory, staging.offset(self._group, row, column), lanes, s.output.dtype)
                point = self.point(self._row + row, self._column + column, lanes)
                Lowering(b, lanes).write(s.output[s.output.axes], point, value)

    def _own_columns(self) -> Iterator[tuple[Index, Index]]:
        for turn in self._b.unrolled("turn", ceil_div(self._staging.width, GROUP)):
            yield turn, turn * GROUP + self._staging.warps.member

    def _staged_at(self, row: Index, column: Index) -> list[Index]:
        """Of a pair, or of each of its two elements where they lie apart."""
        row, column, count = row - self._row, column - self._column, 1 + self._problem.is_swapped
        return [self._staging.offset(self._group, row, column + n) for n in range(count)]

    def _fetched(self, row: Index, column: Index) -> dict[Expr, ir.Value]:
        b, staging = self._b, self._staging
        first, lanes = self._group * self._s.tile_n + column - self._column, 2 // self._problem.fold
        values: dict[Expr, ir.Value] = {
            term: b.load(columns, first, lanes, columns.element.dtype) for term, columns in staging.columns.items()
        }
        if staging.streamed:
            dtype, places = staging.streamed.dtype.accumulator, self._staged_at(row, column)
            values[staging.streamed] = ir.join(
                [b.load(staging.tile.memory, at, 2 // len(places), dtype) for at in places]
            )
        return values

    def _store(self, row: Index, column: Index, value: ir.Value) -> None:
        if self._s.is_staged:
            places = self._staged_at(row, column)
            for n, at in enumerate(places):
                self._b.store(self._staging.tile.memory, at, ir.lanes(value, n, value.type.lanes // len(places)))
        else:
            super()._store(row, column, value)

    def _owns(self, row: Index) -> Guard:
        return below(row - self._row, self._s.used_rows)
