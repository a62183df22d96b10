"""Takes a wgmma group's sums through the epilogue: across a split's cluster, and out by TMA or plain stores."""

from collections.abc import Callable, Iterator

from autotune.codegen import ir
from autotune.codegen import ptx_hopper as hopper
from autotune.codegen.builder import Builder
from autotune.codegen.contraction import tma
from autotune.codegen.contraction.epilogue import Epilogue
from autotune.codegen.contraction.order import Tile
from autotune.codegen.contraction.patches import SQUARE, as_squares, pixel_of
from autotune.codegen.contraction.wgmma_shape import WgmmaShape
from autotune.codegen.index import Index, as_index, below
from autotune.codegen.lowering import Lowering, spread
from autotune.language.expr import Expr
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div

_ALL_GROUPS = 1  # the name of a hardware barrier; each group's own follow it


class GroupOutput:
    """Each block of a split finishes its own share of the tile's columns."""

    def __init__(self, s: WgmmaShape, b: Builder) -> None:
        self._s, self._b = s, b
        self._width = s.tile_n // s.splits
        self._member = b.thread % 128
        self._is_leader = below(self._member, 1)
        self._by_column = s.reads.by_column
        self._streamed = s.reads.streamed if s.tma_store else None
        self._columns = b.shared("by_column", "float32", len(self._by_column) * s.groups * s.tile_n, s.layout.columns)
        self._arrived = b.shared(
            "arrived", "uint64", s.groups if self._streamed else 0, s.layout.barriers + 16 * s.stages
        )
        if s.tma_store:
            self._size = SIZES[s.output.dtype]
            self._box_width = s.stored_columns
            self._staging = b.shared("staging", s.output.dtype, s.tile_m * self._width, s.layout.staging)

    def _copy(self, action: str, group: Index, tile: Tile) -> None:
        """Moves a group's boxes: the output for "store", otherwise the streamed read."""
        b, s = self._b, self._s
        view = tma.output_view(s.problem, None if action == "store" else self._streamed)
        assert view is not None
        view, pieces = (as_squares(view), s.group_rows // SQUARE) if s.patched else (view, 1)
        parameter = view.parameter(b, self._box_width, s.used_rows, is_operand=False)
        row, column = self._origin(group, tile)
        for box in b.unrolled("box", self._width // self._box_width):
            for piece in b.unrolled("square", pieces):
                down, across = piece * SQUARE, box * self._box_width
                staged = self._staging.pointer(self._staged_at(group, down, across))
                rest = {"store": [staged], "load": [staged, self._arrived.pointer(group)], "prefetch": []}[action]
                b.emit(view.copy(action, parameter, [column + across, row + down, as_index(0), tile.batch], *rest))

    def _origin(self, group: Index, tile: Tile) -> tuple[Index, Index]:
        s = self._s
        return tile.row * s.row_pitch + group * s.used_rows, tile.column * s.tile_n + tile.split * self._width

    def _staged_at(self, group: Index, row: Index, column: Index) -> Index:
        """TMA's swizzle: a 16-byte piece's place in its row is mixed with the number of its 128-byte line."""
        width, piece, rows = self._box_width, 16 // self._size, self._s.group_rows
        line = row // (128 // (width * self._size)) % (width // piece)
        within = (column % width // piece ^ line) * piece + column % piece
        return group * rows * self._width + (column // width * rows + row) * width + within

    def set_up(self) -> None:
        if self._streamed:
            for group in self._b.unrolled("i", self._s.groups):
                self._b.emit(hopper.INIT_BARRIER(self._arrived.pointer(group), 1))

    def prefetch(self, tile: Tile) -> None:
        if self._streamed:
            for group in self._b.unrolled("i", self._s.groups):
                self._copy("prefetch", group, tile)

    def begin(self, group: Index, tile: Tile, done: Index) -> Callable[[ir.Memory], None]:
        """Starts the tail's loads, which the main loop then hides. Returns what finishes the tile."""
        b, s = self._b, self._s
        epilogue = Epilogue(b, s.problem, tile, pixel_of if s.patched else spread)
        row, column = self._origin(group, tile)
        turns = ceil_div(self._width, 128)
        held = [b.registers("held", ir.Type(read.tensor.dtype), turns) for read in self._by_column]
        for read, values in zip(self._by_column, held, strict=True):
            for turn in b.unrolled("turn", turns):
                b.assign(values[turn], Lowering(b).read(read, epilogue.point(row, column + turn * 128 + self._member)))
        if self._streamed:
            with b.when(self._is_leader):
                if s.persistent:
                    b.emit(hopper.AWAIT_STORES_READ())
                b.emit(hopper.EXPECT_BYTES(self._arrived.pointer(group), s.used_rows * self._width * self._size))
                self._copy("load", group, tile)

        def finish(sums: ir.Memory) -> None:
            if s.persistent and held and not s.tma_store:
                self._sync(group)  # the last tile's values may still be in use
            for number, values in enumerate(held):
                for turn in b.unrolled("turn", turns):
                    with b.when(below(turn * 128 + self._member, self._width)):
                        at = self._column_at(number, group, turn * 128 + self._member)
                        b.assign(self._columns[at], ir.cast(values[turn], "float32"))
            if s.splits > 1:
                sums = self._sum_across_cluster(sums, tile.split)
            elif s.tma_store and not s.layout.staging:
                b.emit(hopper.SYNC_GROUP(_ALL_GROUPS, 128 * s.groups))  # staging overwrites the operands
            else:
                if s.tma_store and s.persistent and not self._streamed:
                    self.drain()
                self._sync(group)
            if self._streamed:
                b.emit(hopper.AWAIT_BARRIER(self._arrived.pointer(group), done % 2))
            self._write(epilogue, group, tile, sums)

        return finish

    def _sync(self, group: Index) -> None:
        for number in range(self._s.groups):  # a name known only at run time would reserve all sixteen barriers
            with self._b.when(below(number - 1, group) & below(group, number + 1)):
                self._b.emit(hopper.SYNC_GROUP(_ALL_GROUPS + 1 + number, 128))

    def _column_at(self, number: int, group: Index, column: Index) -> Index:
        return (group + number * self._s.groups) * self._s.tile_n + column

    def _sum_across_cluster(self, sums: ir.Memory, split: Index) -> ir.Memory:
        """Every block offers its sums in shared memory, then adds up its columns in the order of the ranks."""
        b, s = self._b, self._s
        consumers, quad = 128 * s.groups, ir.Type("float32", 4)
        partial = b.shared("partial", "float32", s.tile_m * s.tile_n, 0)
        b.emit(hopper.SYNC_GROUP(_ALL_GROUPS, consumers))
        for i in b.unrolled("i", sums.size // 4):
            b.store(partial, (i * consumers + b.thread) * 4, ir.join([sums[i * 4 + part] for part in range(4)]))
        b.emit(hopper.CLUSTER_ARRIVE())
        b.emit(hopper.CLUSTER_WAIT())
        totals, own = b.registers("totals", ir.FLOAT, sums.size // s.splits, zeroed=True), self._width // 8
        theirs = b.registers("theirs", quad, sums.size // 4)
        for i in b.unrolled("i", theirs.size):
            mine = i // s.splits
            source = mine // own * (s.tile_n // 8) + split * own + mine % own
            b.emit(
                hopper.LOAD_FROM_BLOCK(
                    theirs.pointer(i), partial.pointer((source * consumers + b.thread) * 4), i % s.splits
                )
            )
        for i in b.unrolled("i", theirs.size):
            for part in range(4):
                total = totals[i // s.splits * 4 + part]
                b.assign(total, ir.apply("add", total, ir.lane(theirs[i], part)))
        if not s.tma_store:
            self._await_reads(totals)
        return totals

    def _await_reads(self, totals: ir.Memory) -> None:
        """The other blocks may exit once this one arrives, and a read of theirs still under way would then fault.

        Staging uses every value, and so waits for it. A plain store beyond the output's edge is skipped, and does not.
        """
        b, s = self._b, self._s
        witness = b.variable("witness", ir.Literal(0))
        for quad in b.unrolled("i", totals.size // 4):
            b.assign(witness, ir.apply("add", witness, totals[quad * 4]))
        unused = b.shared("unused", "float32", 1, s.layout.barriers + 16 * s.stages)  # `arrived` is for TMA stores
        b.emit(hopper.AWAIT_VALUE(unused.pointer(), witness))

    def _pairs(self, sums: ir.Memory) -> Iterator[tuple[Index, Index, list[ir.Load]]]:
        """wgmma's layout: a thread has two neighbouring columns of every eight, in two rows of every 64."""
        b, lane = self._b, self._b.thread % 32
        for j in b.unrolled("j", self._width // 8):
            for i in b.unrolled("i", self._s.group_rows // 32):
                row = i // 2 * 64 + self._member // 32 * 16 + i % 2 * 8 + lane // 4
                first = i // 2 * (self._width // 2) + j * 4 + i % 2 * 2
                yield row, j * 8 + lane % 4 * 2, [sums[first], sums[first + 1]]

    def _write(self, epilogue: Epilogue, group: Index, tile: Tile, sums: ir.Memory) -> None:
        """The tail's loads all come before the stores, which could alias them."""
        b, s = self._b, self._s
        first_row, first_column = self._origin(group, tile)
        if s.output.body is not s.problem.sum:
            for row, column, pair in self._pairs(sums):
                staged: dict[Expr, ir.Value] = {
                    read: b.load(self._columns, self._column_at(number, group, column), 2, "float32")
                    for number, read in enumerate(self._by_column)
                }
                if self._streamed:
                    staged[self._streamed] = b.load(self._staging, self._staged_at(group, row, column), 2, "float32")
                result = epilogue.tail(first_row + row, first_column + column, ir.join([*pair]), staged)
                for lane, target in enumerate(pair):
                    b.assign(target, ir.lane(result, lane))
        for row, column, pair in self._pairs(sums):
            if s.tma_store:
                b.store(self._staging, self._staged_at(group, row, column), ir.join([*pair]))
            else:
                with b.when(below(row, s.used_rows)):
                    epilogue.store(first_row + row, first_column + column, ir.join([*pair]))
        if s.tma_store:
            b.emit(hopper.PUBLISH_TO_TMA())
            self._sync(group)
            with b.when(self._is_leader):
                self._copy("store", group, tile)
                b.emit(hopper.COMMIT_STORES())

    def drain(self) -> None:
        """Waits until TMA has read what was staged."""
        if self._s.tma_store:
            with self._b.when(self._is_leader):
                self._b.emit(hopper.AWAIT_STORES_READ())
