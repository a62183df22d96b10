"""Tile schedulers: which block takes which tile of the output."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from autotune.codegen.builder import Builder
from autotune.spec.index import Index, IndexLike, as_index, below, maximum, minimum, unflatten
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import varies


class Extents(NamedTuple):
    """Of what is cut into tiles."""

    batch: int
    m: int
    n: int

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batch * ceil_div(self.m, tile_m) * ceil_div(self.n, tile_n)


class Tile(NamedTuple):
    batch: Index
    row: Index  # counted in tiles
    column: Index
    split: Index


class TileOrder(NamedTuple):
    """On its own, it gives each block of the grid one tile."""

    batch: int
    rows: int
    columns: int
    splits: int
    band: int  # tiles run down a band of this many rows before moving right, so neighbours share both operands

    @staticmethod
    def of(extents: Extents, tile_m: int, tile_n: int, splits: int = 1, band: int = 1) -> "TileOrder":
        rows = ceil_div(extents.m, tile_m)
        band = band if varies(rows) else math.gcd(rows, band)
        return TileOrder(extents.batch, rows, ceil_div(extents.n, tile_n), splits, band)

    @property
    def tiles(self) -> int:
        return self.batch * self.rows * self.columns * self.splits

    def tile(self, b: Builder, position: Index) -> Tile:
        if self.rows % self.band == 0:
            shape = (self.batch, self.rows // self.band, self.columns, self.band, self.splits)
            batch, band, column, row, split = unflatten(position, shape)
        else:  # the last band may be shorter
            batch, place, split = unflatten(position, (self.batch, self.rows * self.columns, self.splits))
            band, place = b.index("band", place // (self.band * self.columns)), place % (self.band * self.columns)
            height = b.index("height", minimum(as_index(self.rows) - band * self.band, self.band))
            column, row = place // height, place % height
        names, counts = (
            ("batch", "row_tile", "column_tile", "split"),
            (self.batch, self.rows, self.columns, self.splits),
        )
        return Tile(*map(b.index, names, (batch, row + band * self.band, column, split), counts))


class ClusterScheduler:
    """Deals an order's positions to the grid's clusters in rounds, so a grid with fewer of those is persistent.

    A cluster's blocks take `down` or `across` neighbouring tiles, or else they split one.
    """

    def __init__(self, b: Builder, order: TileOrder, down: int = 1, across: int = 1) -> None:
        self._b, self._order, self._down, self._across = b, order, down, across
        self._own, self._clusters = b.block // b.cluster, b.function.blocks // b.cluster
        self.rank = b.index("rank", b.block % b.cluster)
        self.split = self.rank % (b.cluster // down // across)
        self.rounds = as_index(1)  # in which this block has a tile
        if self._clusters != order.tiles:
            self.rounds = maximum(order.tiles - 1 - self._own, 0) // self._clusters + 1
            if varies(self._clusters):  # or the main loop would divide
                self.rounds = b.index("rounds", self.rounds)

    def first(self) -> Tile:
        return self._tile(self._own)

    def tiles(self, first: IndexLike = 0, stride: int = 1) -> Iterator[tuple[Index, Tile]]:
        """This block's, or one in `stride` of them from the `first` on. Each has the number of all those before it."""
        b, count = self._b, self._order.tiles
        with b.loop("round", ceil_div(ceil_div(count, self._clusters), stride), unroll=1) as own:
            done = own * stride + first
            position = done * self._clusters + self._own
            with b.when(below(position, count)):
                yield done, self._tile(b.index("position", position, count))

    def _tile(self, position: Index) -> Tile:
        batch, row, column, _ = self._order.tile(self._b, position)
        down, across = self._down, self._across
        return Tile(batch, row * down + self.rank % down, column * across + self.rank % across, self.split)
