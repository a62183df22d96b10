"""The operands of a wgmma kernel in shared memory: what a step fetches, and where the tensor cores find it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.patches import SQUARE, Patches
from autotune.codegen.kernels.gemm.wgmma_shape import WgmmaShape
from autotune.codegen.tiles import tma, wgmma
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.row_sums import RowSums
from autotune.codegen.tiles.scheduler import Tile
from autotune.codegen.tiles.specialized import Ring, Slot
from autotune.codegen.tiles.swizzled import Lines, SwizzledTile
from autotune.spec.index import ALWAYS, Index, as_index, below, minimum


class Step(NamedTuple):
    number: Index  # within the block's share of a tile's k
    slot: Slot


class Place(NamedTuple):
    """Of a box along k."""

    channel: Index
    tap: Index
    term: int = 0  # which of the problem's


class Streamed:
    """Has a box for each box of each stage. Blocks that share it each fetch a part of the lines for both."""

    def __init__(self, b: Builder, s: WgmmaShape, side: str, rank: Index) -> None:
        self._b, self._s, self._is_a = b, s, side == "a"
        views = [tma.operand_view(getattr(term, side)) for term in s.problem.terms]
        self._views = [s.patches] if s.patches and self._is_a else list(filter(None, views))
        (boxes, self._lines), sharers = (s.a_boxes, s.pair_n) if self._is_a else (s.b_boxes, s.pair_m)
        self._action = "multicast" if sharers > 1 else "load"
        self._own_line = rank % sharers * (self._lines // sharers)
        self.maps = [view.parameter(b, s.box_k, self._lines // sharers, is_operand=True) for view in self._views]
        shape, offset = (boxes, self._lines, s.box_k), 0 if self._is_a else s.layout.b_tiles
        self._tile = SwizzledTile(b, f"{side}_tiles", self._views[0].access.tensor.dtype, shape, offset)

    def arriving_bytes(self, step: Step) -> Index:
        return as_index(self._s.boxes * self._s.swizzle * self._lines)

    def lines(self, step: Step, box: Index, first: Index) -> Lines:
        return Lines(self._tile.line(step.slot.stage * self._s.boxes + box, first))

    def element(self, step: Step, box: Index, line: Index, k: Index) -> ir.Pointer:
        return self._tile.memory.pointer(self._tile.offset(step.slot.stage * self._s.boxes + box, line, k))

    def multiply(self, accumulators: RegisterTile, step: Step, first_row: Index, right: "Streamed") -> None:
        """Starts a step's products, as the left operand."""
        s, columns = self._s, partial(right.lines, step)
        wgmma.start(accumulators, s.boxes, s.swizzle, lambda box, row: self.lines(step, box, first_row + row), columns)

    def add_rows(self, sums: RowSums, step: Step, first_row: Index) -> None:
        """Of a step's boxes, as the left operand."""
        for box in self._b.unrolled("box", self._s.boxes):
            offset = partial(self._tile.offset, step.slot.stage * self._s.boxes + box)
            sums.add(self._tile.memory, self._s.box_k, first_row, offset)

    def fetch(self, tile: Tile, step: Step, box: Index, at: Place, full: ir.Pointer | None) -> None:
        """With no barrier to complete, it only goes as far as L2."""
        for line, target in self._copies(tile, step, box):
            action, rest = (self._action, (target, full)) if full else ("prefetch", ())
            position = [at.channel, line, at.tap, tile.batch]
            self._b.emit(self._views[at.term].copy(action, self.maps[at.term], position, *rest))

    def _copies(self, tile: Tile, step: Step, box: Index) -> Iterator[tuple[Index, ir.Pointer]]:
        first = tile.row * self._s.row_pitch if self._is_a else tile.column * self._s.tile_n
        yield first + self._own_line, self.lines(step, box, self._own_line).first


class Kept(Streamed):
    """Has every box of b. They arrive with the block's first tile."""

    def arriving_bytes(self, step: Step) -> Index:
        return (1 - minimum(step.slot.load // self._s.steps, 1)) * super().arriving_bytes(step).constant

    def lines(self, step: Step, box: Index, first: Index) -> Lines:
        return Lines(self._tile.line(step.number * self._s.boxes + box, first))

    def _copies(self, tile: Tile, step: Step, box: Index) -> Iterator[tuple[Index, ir.Pointer]]:
        with self._b.when(below(step.slot.load, self._s.steps)):
            yield from super()._copies(tile, step, box)


class Patched(Streamed):
    """Has a patch for each square of the tile. They arrive with the first tap, and stay until after the last."""

    def __init__(self, b: Builder, s: WgmmaShape, patches: Patches) -> None:
        super().__init__(b, s, "a", as_index(0))
        self._patches, self._squares = patches, s.tile_m // SQUARE

    def arriving_bytes(self, step: Step) -> Index:
        is_first = 1 - minimum(self._tap(step, as_index(0)), 1)
        return is_first * (self._squares * self._lines * self._s.swizzle)

    def lines(self, step: Step, box: Index, first: Index) -> Lines:
        pixel = self._patches.first_pixel(self._tap(step, box))
        return Lines(self._tile.line(self._box(step, first // SQUARE), pixel), self._patches.line_step)

    def _copies(self, tile: Tile, step: Step, box: Index) -> Iterator[tuple[Index, ir.Pointer]]:
        with self._b.when(below(self._tap(step, box), 1)):
            for square in self._b.unrolled("square", self._squares):
                yield tile.row * self._s.tile_m + square * SQUARE, self._tile.line(self._box(step, square), as_index(0))

    def _tap(self, step: Step, box: Index) -> Index:
        return step.number % self._s.steps_per_patch * self._s.boxes + box

    def _box(self, step: Step, square: Index) -> Index:
        return step.slot.load // self._s.steps_per_patch % self._s.patch_stages * self._squares + square


class Fetcher:
    """The producer's loads, for a block that has `steps` in each tile."""

    def __init__(self, b: Builder, s: WgmmaShape, operands: Sequence[Streamed], ring: Ring, steps: Index) -> None:
        self._b, self._s, self._operands, self._ring, self._steps = b, s, operands, ring, steps
        self._weights = operands[not s.problem.is_swapped] if s.preload else None
        self._preloaded = minimum(steps, min(s.stages, s.preload))

    def begin(self, tile: Tile) -> None:
        """While the kernel ahead still runs. A stage's bytes may arrive before they are announced."""
        b, s = self._b, self._s
        if self._weights:
            b.preloads = True
            with b.loop("step", self._preloaded, unroll=1) as number:
                for box, at in self._boxes(tile, step := Step(number, Slot(number, number))):
                    self._weights.fetch(tile, step, box, at, self._ring.full(number))
        if s.prefetch:
            b.comment("L2 is coherent, so this is safe even if the kernel ahead is still writing these tensors.")
            with b.loop("step", minimum(self._steps, s.prefetch), unroll=1) as number:
                self._fetch(tile, Step(number, Slot(number, as_index(0))), None)

    def load(self, tile: Tile, step: Step) -> None:
        self._fetch(tile, step, self._ring.expect(step.slot, sum(each.arriving_bytes(step) for each in self._operands)))

    def _fetch(self, tile: Tile, step: Step, full: ir.Pointer | None) -> None:
        for box, at in self._boxes(tile, step):
            for operand in self._operands:
                with self._b.when(below(self._preloaded - 1, step.slot.load) if operand is self._weights else ALWAYS):
                    operand.fetch(tile, step, box, at, full)

    def _boxes(self, tile: Tile, step: Step) -> Iterator[tuple[Index, Place]]:
        """k runs through a tap's channels first or, with patches, through the taps of some channels."""
        b, s, own = self._b, self._s, self._s.boxes_per_tap * self._s.problem.taps
        for box in b.unrolled("box", s.boxes):
            number = b.index("box_number", (tile.split * s.steps + step.number) * s.boxes + box, s.total_boxes)
            if s.patched:
                channels, tap = number // s.problem.taps, number % s.problem.taps
            else:
                channels, tap = number % s.boxes_per_tap, number // s.boxes_per_tap
            with b.when(below(number, own) if s.problem.addend else ALWAYS):
                yield box, Place(channels * s.box_k, tap)
            if s.problem.addend:
                with b.when(below(own - 1, number)):
                    yield box, Place((number - own) * s.box_k, as_index(0), 1)
