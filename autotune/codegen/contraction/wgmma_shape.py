"""The knobs of a wgmma kernel, and the sizes and shared-memory layout that follow from them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from autotune.codegen.contraction.order import TileOrder
from autotune.codegen.contraction.patches import SQUARE, Patches, extents_of, patches_of
from autotune.codegen.contraction.problem import Contraction, Extents
from autotune.language.expr import Access, Tensor
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div, power_of_two_in, round_up

_SWIZZLE_PERIOD = 1024  # bytes; a swizzled tile starts on a multiple of it


class TailReads(NamedTuple):
    streamed: Access | None  # shaped like the output, so TMA can bring it to where the output is staged
    by_column: tuple[Access, ...]


@lru_cache(maxsize=256)
def _tail_reads(problem: Contraction) -> TailReads:
    streamed = (
        read
        for read in problem.tail_reads
        if read.indices == problem.output.axes and read.tensor.dtype == problem.output.dtype
    )
    by_column = (read for read in problem.tail_reads if not set(read.free_axes) & set(problem.a.axes))
    return TailReads(next(streamed, None), tuple(by_column))


class SharedLayout(NamedTuple):
    """Byte offsets. Tiles of a start at zero, and so do a split's partial sums once the main loop is over."""

    b_tiles: int
    staging: int  # zero where it reuses the operands' space
    columns: int
    barriers: int
    end: int


@dataclass(frozen=True)
class WgmmaShape:
    problem: Contraction
    tile_m: int
    tile_n: int
    swizzle: int  # bytes of depth in one TMA box
    boxes: int  # of each operand in a step
    groups: int  # of 128 consumer threads, each with its own rows
    used_rows: int  # of each group's; leaving some idle spreads the loads over more compute units
    stages: int
    splits: int  # blocks of a cluster that share the depth
    pair_m: int  # 2: a cluster of two tiles down, which share b
    pair_n: int  # 2: two tiles across, which share a
    persistent: bool
    tma_store: bool
    prefetch: int  # steps fetched into L2 while the kernel ahead still runs
    band: int
    chain: int = 0  # if not zero, the steps after which plain additions take over the tensor cores' sums
    patched: bool = False  # rows are squares of pixels, and a's boxes are fetched once for all taps
    keeps_b: bool = False  # a persistent block stays on its columns, and fetches all of b for them once

    @property
    def output(self) -> Tensor:
        return self.problem.output

    @property
    def reads(self) -> TailReads:
        return _tail_reads(self.problem)

    @property
    def patches(self) -> Patches | None:
        return patches_of(self.problem) if self.patched else None

    @cached_property
    def extents(self) -> Extents:
        return extents_of(self.problem, self.patches)

    @property
    def threads(self) -> int:
        return self.groups * 128 + 32

    @property
    def cluster(self) -> int:
        return self.splits * self.pair_m * self.pair_n

    @property
    def group_rows(self) -> int:
        return self.tile_m // self.groups

    @property
    def row_pitch(self) -> int:
        return self.groups * self.used_rows

    @property
    def box_depth(self) -> int:
        return self.swizzle // self.problem.a.size

    @property
    def boxes_per_tap(self) -> int:
        return ceil_div(self.problem.channels, self.box_depth)

    @property
    def total_boxes(self) -> int:
        return self.boxes_per_tap * self.problem.taps

    @property
    def steps(self) -> int:
        """For each split. The last may have fewer."""
        return ceil_div(self.total_boxes // self.boxes, self.splits)

    @property
    def loaded_rows(self) -> int:
        """Rows beyond these multiply whatever follows in shared memory, and are never stored."""
        return min(self.row_pitch, round_up(self.extents.m, 8 * self.pair_n))

    @property
    def stored_columns(self) -> int:
        """Of one TMA box of the output."""
        return power_of_two_in(self.tile_n // self.splits, 128 // SIZES[self.output.dtype])

    @property
    def steps_per_patch(self) -> int:
        return self.problem.taps // self.boxes

    @property
    def patch_stages(self) -> int:
        """A patch comes with the first step that uses it, by which time the ring has freed one this far back."""
        enough = ceil_div(self.stages - 1, self.steps_per_patch) + 1
        return enough if self.persistent else min(enough, self.steps // self.steps_per_patch)

    @property
    def a_boxes(self) -> tuple[int, int]:
        """How many lie in shared memory, and the rows of each."""
        if self.patches:
            return self.patch_stages * self.tile_m // SQUARE, self.patches.pixels
        return self.stages * self.boxes, self.loaded_rows

    @property
    def b_boxes(self) -> tuple[int, int]:
        return self.total_boxes if self.keeps_b else self.stages * self.boxes, self.tile_n

    def box_bytes(self, rows: int) -> int:
        return round_up(rows * self.swizzle, _SWIZZLE_PERIOD)

    @cached_property
    def order(self) -> TileOrder:
        """Of clusters."""
        height, width = self.row_pitch * self.pair_m, self.tile_n * self.pair_n
        return TileOrder.of(self.extents, height, width, band=self.band)

    @cached_property
    def layout(self) -> SharedLayout:
        reads = self.reads
        b_tiles, b_bytes = (count * self.box_bytes(rows) for count, rows in (self.a_boxes, self.b_boxes))
        overread = b_tiles + (self.tile_m - self.loaded_rows) * self.swizzle
        partial = 4 * self.tile_m * self.tile_n * (self.splits > 1)
        operands = round_up(max(b_tiles + b_bytes, overread, partial), _SWIZZLE_PERIOD)
        staged = self.tma_store * self.tile_m * self.tile_n // self.splits * SIZES[self.output.dtype]
        staging = operands if self.persistent or self.splits > 1 or reads.streamed else 0
        columns = max(operands, staging + staged)
        barriers = columns + 4 * len(reads.by_column) * self.groups * self.tile_n
        return SharedLayout(b_tiles, staging, columns, barriers, barriers + 8 * (2 * self.stages + self.groups))
