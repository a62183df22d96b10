"""Products by plain multiply-adds: each thread adds outer products into its own accumulators."""

import math
from collections.abc import Callable

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.tiles import atoms
from autotune.codegen.tiles.atoms import Mode
from autotune.codegen.tiles.padded import PaddedLayout, PaddedTile
from autotune.codegen.tiles.registers import RegisterTile
from autotune.spec.index import Index, as_index, unflatten

RUN = 4  # floats along k, in one read of a tile that has k innermost
_UNROLLED = 512  # multiply-adds


def add_to_row(tile: RegisterTile, i: Index, factor: ir.Value, vector: Callable[[Index], ir.Value]) -> None:
    for j in tile.b.unrolled("j", tile.count(1)):
        total = tile.fragment(i, j)
        total.assign(tile.b, ir.apply("fma", factor, vector(j), total.value))


class StagedTile:
    """Makes a register tile the left operand of multiply-adds, for which a thread needs its neighbours' elements."""

    def __init__(self, b: Builder, name: str, layout: PaddedLayout) -> None:
        self.layout, self.memory = layout, b.shared(name, layout.dtype, layout.size)

    def write(self, tile: RegisterTile) -> None:
        """A barrier must lie between this and any read."""
        for each in tile.by_rows():
            for lane in range(each.value.type.lanes):
                offset = self.layout.offset(as_index(0), each.row, each.column + lane)
                tile.b.store(self.memory, offset, ir.lane(each.value, lane))


def offset_in(tile: PaddedTile | StagedTile, stage: Index, line: Index, k: Index) -> Index:
    """A tile with one stage serves all of the other operand's."""
    return tile.layout.offset(stage % (tile.memory.size // tile.layout.size), line, k)


class FmaProduct:
    """Of two shared tiles. A thread's vectors lie a block's width apart, so a warp reads one unbroken run."""

    def __init__(
        self,
        b: Builder,
        tiles: tuple[PaddedTile, PaddedTile],
        shape: tuple[int, int],
        lanes: tuple[int, int],
    ) -> None:
        """`shape` is a thread's share of the result, and `lanes` how wide it reads each operand."""
        self._b, self._tiles, self._lanes, dtype = b, tiles, lanes, tiles[0].layout.dtype
        down, across = tiles[0].layout.lines // shape[0], tiles[1].layout.lines // shape[1]
        warp_across = math.gcd(across, 8 if down >= 4 else 32)
        outer, y, x = unflatten(b.thread, (across // warp_across, down, warp_across))
        origin = b.index("thread_row", y) * lanes[0], b.index("thread_column", outer * warp_across + x) * lanes[1]
        self._gaps = down * lanes[0], across * lanes[1]
        self._counts = rows, columns = shape[0] // lanes[0], shape[1] // lanes[1]
        self._slots = [
            b.registers(name, ir.Type(dtype, width), 2 * count)
            for name, width, count in zip(("left", "right"), lanes, self._counts, strict=True)
        ]
        atom = atoms.fma(dtype, lanes[1])
        values = (Mode(rows, rows=self._gaps[0]), Mode(lanes[0], rows=1), Mode(columns, columns=self._gaps[1]))
        team = across if across == warp_across else 0
        self.accumulators = RegisterTile.zeros(b, "acc", atom, values + atom.values, origin, team)

    def read(self, stage: Index, part: Index, slot: Index) -> None:
        for side, tile in enumerate(self._tiles):
            for i in self._b.unrolled("i", self._counts[side]):
                offset = tile.layout.offset(stage, i * self._gaps[side] + self.accumulators.origin[side], part)
                value = self._b.load(tile.memory, offset, self._lanes[side], tile.layout.dtype)
                self._b.assign(self._slots[side][slot * self._counts[side] + i], value)

    def multiply(self, slot: Index) -> None:
        (rows, columns), (left, right) = self._counts, self._slots
        for i in self._b.unrolled("i", rows):
            for lane in range(self._lanes[0]):
                factor = ir.lane(left[slot * rows + i], lane)
                add_to_row(self.accumulators, i * self._lanes[0] + lane, factor, lambda j: right[slot * columns + j])

    def result(self) -> RegisterTile:
        return self.accumulators


class RowProduct:
    """Of a left tile with k innermost, as a row-major tensor arrives. A `team` of threads holds whole rows.

    If the right tile has k innermost too, then `lanes` is one.
    """

    def __init__(self, b: Builder, left: PaddedTile | StagedTile, right: PaddedTile, team: int, lanes: int = 1) -> None:
        self._b, self._left, self._right, self._lanes = b, left, right, lanes
        atom, down, across = atoms.fma("float32", lanes), b.function.threads // team, team * lanes
        values = Mode(left.layout.lines // down, rows=down), Mode(right.layout.lines // across, columns=across)
        origin = b.index("thread_row", b.thread // team), b.index("thread_column", b.thread % team) * lanes
        self.accumulators = RegisterTile.zeros(b, "acc", atom, values + atom.values, origin, team)

    def add_all(self, stage: Index) -> None:
        b, own, layout = self._b, self.accumulators, self._right.layout
        with b.loop("part", layout.k // RUN, max(1, _UNROLLED // (own.memory.size * self._lanes * RUN))) as part:
            left = b.registers("left", ir.Type("float32", RUN), own.count(0))
            for i in b.unrolled("i", left.size):
                offset = offset_in(self._left, stage, own.fragment(i, i * 0).row, part * RUN)
                b.assign(left[i], b.load(self._left.memory, offset, RUN, "float32"))
            for j in b.unrolled("j", own.count(1)):
                right = self._column(stage, own.fragment(j * 0, j).column, part * RUN)
                for i in b.unrolled("i", left.size):
                    total = own.fragment(i, j)
                    for k, value in enumerate(right):
                        total.assign(b, ir.apply("fma", ir.lane(left[i], k), value, total.value))

    def _column(self, stage: Index, column: Index, first: Index) -> list[ir.Value]:
        b, memory, layout = self._b, self._right.memory, self._right.layout
        if not layout.k_major:
            return [b.load(memory, layout.offset(stage, column, first + k), self._lanes, "float32") for k in range(RUN)]
        run = b.load(memory, layout.offset(stage, column, first), RUN, "float32")
        return [ir.lane(run, k) for k in range(RUN)]
