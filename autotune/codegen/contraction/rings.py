"""The operands of a wgmma kernel in shared memory: what a step fetches, and where the tensor cores find it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.contraction import tma
from autotune.codegen.contraction.order import Tile
from autotune.codegen.contraction.patches import SQUARE, Patches
from autotune.codegen.contraction.wgmma_shape import WgmmaShape
from autotune.codegen.index import Index, as_index, below, minimum
from autotune.spec.dtypes import SIZES


class Step(NamedTuple):
    number: Index  # within the block's share of a tile's depth
    overall: Index  # counted over all the tiles of the block
    stage: Index


class _Side(NamedTuple):
    name: str
    view: tma.View
    offset: int  # in shared memory
    slots: int
    rows: int  # of a box
    sharers: int  # blocks
    first_row: Callable[[Tile], Index]


class Ring:
    """Has a box for each box of each stage. Blocks that share it each fetch a part of the rows for both."""

    row_step = 8

    def __init__(self, b: Builder, s: WgmmaShape, side: _Side, rank: Index) -> None:
        self._b, self._s, self._side = b, s, side
        own_rows, dtype = side.rows // side.sharers, side.view.access.tensor.dtype
        self._action = "multicast" if side.sharers > 1 else "load"
        self._own_row = rank % side.sharers * own_rows
        self.map = side.view.parameter(b, s.box_depth, own_rows, is_operand=True)
        self._box_size = s.box_bytes(side.rows) // SIZES[dtype]
        self._tiles = b.shared(side.name, dtype, side.slots * self._box_size, side.offset)

    def arriving_bytes(self, step: Step) -> Index:
        return as_index(self._s.boxes * self._s.swizzle * self._side.rows)

    def rows_at(self, step: Step, box: Index, row: Index) -> ir.Pointer:
        return self._pointer(step.stage * self._s.boxes + box, row)

    def fetch(self, tile: Tile, step: Step, box: Index, at: tuple[Index, Index], full: ir.Pointer | None) -> None:
        """`at` is the box's channel and tap. With no barrier to complete, it only goes as far as L2."""
        for row, target in self._copies(tile, step, box):
            action, rest = (self._action, (target, full)) if full else ("prefetch", ())
            self._b.emit(self._side.view.copy(action, self.map, [at[0], row, at[1], tile.batch], *rest))

    def _copies(self, tile: Tile, step: Step, box: Index) -> Iterator[tuple[Index, ir.Pointer]]:
        yield self._side.first_row(tile) + self._own_row, self.rows_at(step, box, self._own_row)

    def _pointer(self, slot: Index, row: Index) -> ir.Pointer:
        return self._tiles.pointer(slot * self._box_size + row * self._s.box_depth)


class KeptRing(Ring):
    """Has every box of b. They arrive with the block's first tile."""

    def arriving_bytes(self, step: Step) -> Index:
        return (1 - minimum(step.overall // self._s.steps, 1)) * super().arriving_bytes(step).constant

    def rows_at(self, step: Step, box: Index, row: Index) -> ir.Pointer:
        return self._pointer(step.number * self._s.boxes + box, row)

    def _copies(self, tile: Tile, step: Step, box: Index) -> Iterator[tuple[Index, ir.Pointer]]:
        with self._b.when(below(step.overall, self._s.steps)):
            yield from super()._copies(tile, step, box)


class PatchRing(Ring):
    """Has a patch for each square of the tile. They arrive with the first tap, and stay until after the last."""

    def __init__(self, b: Builder, s: WgmmaShape, side: _Side, patches: Patches) -> None:
        super().__init__(b, s, side, as_index(0))
        self._patches, self._squares = patches, s.tile_m // SQUARE
        self.row_step = patches.line_step

    def arriving_bytes(self, step: Step) -> Index:
        is_first = 1 - minimum(self._tap(step, as_index(0)), 1)
        return is_first * (self._squares * self._side.rows * self._s.swizzle)

    def rows_at(self, step: Step, box: Index, row: Index) -> ir.Pointer:
        return self._pointer(self._slot(step, row // SQUARE), self._patches.first_pixel(self._tap(step, box)))

    def _copies(self, tile: Tile, step: Step, box: Index) -> Iterator[tuple[Index, ir.Pointer]]:
        with self._b.when(below(self._tap(step, box), 1)):
            for square in self._b.unrolled("square", self._squares):
                yield tile.row * self._s.tile_m + square * SQUARE, self._pointer(self._slot(step, square), as_index(0))

    def _tap(self, step: Step, box: Index) -> Index:
        return step.number % self._s.steps_per_patch * self._s.boxes + box

    def _slot(self, step: Step, square: Index) -> Index:
        return step.overall // self._s.steps_per_patch % self._s.patch_stages * self._squares + square


def rings(b: Builder, s: WgmmaShape, rank: Index) -> tuple[Ring, Ring]:
    """Of a and of b."""
    a_view, b_view = s.patches or tma.operand_view(s.problem, s.problem.a), tma.operand_view(s.problem, s.problem.b)
    assert a_view is not None and b_view is not None
    left = _Side("a_tiles", a_view, 0, *s.a_boxes, s.pair_n, lambda tile: tile.row * s.row_pitch)
    right = _Side("b_tiles", b_view, s.layout.b_tiles, *s.b_boxes, s.pair_m, lambda tile: tile.column * s.tile_n)
    a_ring = PatchRing(b, s, left, s.patches) if s.patches else Ring(b, s, left, rank)
    return a_ring, (KeptRing if s.keeps_b else Ring)(b, s, right, rank)
