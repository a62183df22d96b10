"""Tile order: which tile of the output a position in the grid computes."""

import math
from typing import NamedTuple

from autotune.codegen.builder import Builder
from autotune.codegen.contraction.problem import Extents
from autotune.codegen.index import Index, unflatten
from autotune.spec.integers import ceil_div


class Tile(NamedTuple):
    batch: Index
    row: Index  # counted in tiles
    column: Index
    split: Index


class TileOrder(NamedTuple):
    batch: int
    rows: int
    columns: int
    splits: int
    band: int  # tiles run down a band of this many rows before moving right, so neighbours share both operands

    @staticmethod
    def of(extents: Extents, tile_m: int, tile_n: int, splits: int = 1, band: int = 1) -> "TileOrder":
        rows = ceil_div(extents.m, tile_m)
        return TileOrder(extents.batch, rows, ceil_div(extents.n, tile_n), splits, math.gcd(rows, band))

    @property
    def tiles(self) -> int:
        return self.batch * self.rows * self.columns * self.splits

    def tile(self, b: Builder, position: Index) -> Tile:
        shape = (self.batch, self.rows // self.band, self.columns, self.band, self.splits)
        batch, band, column, row, split = unflatten(position, shape)
        row += band * self.band
        names = ("batch", "row_tile", "column_tile", "split")
        return Tile(*map(b.index, names, (batch, row, column, split)))
