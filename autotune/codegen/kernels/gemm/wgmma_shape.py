"""The knobs of a wgmma kernel, and the sizes and shared-memory layout that follow from them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from autotune.codegen.kernels.gemm.patches import SQUARE, Patches, extents_of, patches_of
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.tiles import tma
from autotune.codegen.tiles.scheduler import Extents, TileOrder
from autotune.codegen.tiles.specialized import GROUP
from autotune.codegen.tiles.swizzled import PERIOD, box_bytes
from autotune.language.expr import Access, Expr, Tensor
from autotune.operators.quantization import EIGHT_BITS
from autotune.spec.dtypes import FLOATS, SIZES
from autotune.spec.index import Index, as_index
from autotune.spec.integers import ceil_div, power_of_two_in, round_up
from autotune.spec.sizes import highest

_Side = TypeVar("_Side")
_STAGED = (*FLOATS, *EIGHT_BITS)


@lru_cache(maxsize=1024)
def output_view(problem: Contraction, read: Access | None = None) -> tma.View | None:
    """For the first output, or for a `read` of the epilogue."""
    sides = (problem.a.axes, problem.column_axes) if problem.is_swapped else (problem.column_axes, problem.a.axes)
    output, groups = problem.output, (*sides, (), problem.a.batch_axes)
    return tma.tiled(read or output[output.axes], groups) if output.dtype in _STAGED and not problem.places else None


class EpilogueReads(NamedTuple):
    streamed: Access | None  # shaped like the output, so TMA can bring it to where the output is staged
    by_column: tuple[Expr, ...]  # computed once for a tile
    by_row: tuple[Access, ...]


@lru_cache(maxsize=256)
def _epilogue_reads(problem: Contraction) -> EpilogueReads:
    output, reads = problem.output, [read for read in problem.epilogue_reads if read.tensor.dtype in _STAGED]
    alike = (read for read in reads if read.indices == output.axes and read.tensor.dtype == output.dtype)
    streamed = next((read for read in alike if read.tensor.shape == output.shape), None)
    floats, rows = [read for read in reads if read.tensor.dtype in FLOATS and read.free_axes], set(problem.a.axes)
    by_row = (read for read in floats if rows.issuperset(read.free_axes))
    return EpilogueReads(streamed, problem.column_terms, tuple(by_row))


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
    swizzle: int  # bytes of k in one TMA box
    boxes: int  # of each operand in a step
    groups: int  # of 128 consumer threads, each with its own rows of a tile unless they take turns
    used_rows: int  # of each group's; leaving some idle spreads the loads over more compute units
    stages: int
    splits: int  # blocks of a cluster that share k
    pair_m: int  # 2: a cluster of two tiles down, which share b
    pair_n: int  # 2: two tiles across, which share a
    persistent: bool
    tma_store: bool
    prefetch: int  # steps fetched into L2 while the kernel ahead still runs
    band: int
    chain: int = 0  # if not zero, the steps after which plain additions take over the tensor cores' sums
    patched: bool = False  # rows are squares of pixels, and a's boxes are fetched once for all taps
    keeps_b: bool = False  # a persistent block stays on its columns, and fetches all of b for them once
    wide_store: bool = False  # where TMA cannot, threads take the staged output away in vectors of 16 bytes
    takes_turns: bool = False  # each group has whole tiles, and finishes one while the other group multiplies
    lends_registers: bool = False  # the producer is a whole group, whose registers the consumers get
    preload: int = 0  # stages that constant weights fill while the kernel ahead still runs

    @property
    def is_staged(self) -> bool:
        return self.tma_store or self.wide_store

    @property
    def output(self) -> Tensor:
        return self.problem.output

    @property
    def reads(self) -> EpilogueReads:
        return _epilogue_reads(self.problem)

    @property
    def patches(self) -> Patches | None:
        return patches_of(self.problem) if self.patched else None

    @cached_property
    def extents(self) -> Extents:
        return extents_of(self.problem, self.patches)

    @property
    def threads(self) -> int:
        return self.groups * GROUP + (GROUP if self.lends_registers else 32)

    @property
    def cluster(self) -> int:
        return self.splits * self.pair_m * self.pair_n

    @property
    def tile_groups(self) -> int:
        """That share a tile."""
        return 1 if self.takes_turns else self.groups

    @property
    def group_rows(self) -> int:
        return self.tile_m // self.tile_groups

    @property
    def row_pitch(self) -> int:
        return self.tile_groups * self.used_rows

    def first_row(self, group: Index) -> Index:
        """Within its tile."""
        return as_index(0) if self.takes_turns else group * self.used_rows

    @property
    def box_k(self) -> int:
        return self.swizzle // self.problem.b.size

    @property
    def boxes_per_tap(self) -> int:
        return ceil_div(self.problem.channels, self.box_k)

    @property
    def total_boxes(self) -> int:
        addend = self.problem.addend
        return self.boxes_per_tap * self.problem.taps + (addend.boxes(self.swizzle) if addend else 0)

    @property
    def steps(self) -> int:
        """For each split. The last may have fewer."""
        return ceil_div(self.total_boxes // self.boxes, self.splits)

    @property
    def loaded_rows(self) -> int:
        """Rows beyond these multiply whatever follows in shared memory, and are never stored."""
        return min(self.row_pitch, round_up(highest(self.extents.m), 8 * self.pair_n))

    @property
    def own_columns(self) -> int:
        """Of the outputs, that a block finishes."""
        return self.tile_n // self.splits // self.problem.fold

    def in_output(self, row: _Side, column: _Side) -> tuple[_Side, _Side]:
        """The tile's two sides as the output has them."""
        return (column, row) if self.problem.is_swapped else (row, column)

    @cached_property
    def stored_boxes(self) -> tuple[int, int, int]:
        """Of a group's share of the output, for TMA: how many, and their rows and columns."""
        rows, columns = self.in_output(self.group_rows, self.own_columns)
        width = power_of_two_in(columns, 128 // SIZES[self.output.dtype])
        return columns // width, rows, width

    @property
    def stored_columns(self) -> int:
        return self.stored_boxes[2]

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
    def a_bytes(self) -> int:
        return self.a_boxes[0] * box_bytes(self.a_boxes[1], self.swizzle)

    @property
    def b_boxes(self) -> tuple[int, int]:
        return self.total_boxes if self.keeps_b else self.stages * self.boxes, self.tile_n

    @cached_property
    def order(self) -> TileOrder:
        """Of clusters."""
        height, width = self.row_pitch * self.pair_m, self.tile_n * self.pair_n
        return TileOrder.of(self.extents, height, width, band=self.band)

    @cached_property
    def layout(self) -> SharedLayout:
        reads = self.reads
        b_tiles, b_bytes = self.a_bytes, self.b_boxes[0] * box_bytes(self.b_boxes[1], self.swizzle)
        overread = b_tiles + (self.tile_m - self.loaded_rows) * self.swizzle
        partial = 4 * self.tile_m * self.tile_n * (self.splits > 1)
        operands = round_up(max(b_tiles + b_bytes, overread, partial), PERIOD)
        boxes, rows, width = self.stored_boxes
        staged = self.is_staged * self.groups * boxes * box_bytes(rows, width * SIZES[self.output.dtype])
        staging = operands if self.persistent or self.splits > 1 or reads.streamed else 0
        columns = max(operands, staging + staged)
        barriers = columns + 4 * len(reads.by_column) * self.groups * self.tile_n
        return SharedLayout(b_tiles, staging, columns, barriers, barriers + 8 * (2 * self.stages + self.groups))
