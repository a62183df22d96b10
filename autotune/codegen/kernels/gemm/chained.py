"""Two products in a row on wgmma: when that is legal, and what it costs.

A block has all the columns of the first, whose results stay in registers as the left operand of the second.
"""

from dataclasses import dataclass
from functools import cached_property

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.chained_kernel import ChainedKernel
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.gemm.wgmma import Wgmma
from autotune.codegen.kernels.gemm.wgmma_shape import SharedLayout, WgmmaShape
from autotune.codegen.profile import Profile, require
from autotune.codegen.tiles.swizzled import PERIOD
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, round_up

_MOST_COLUMN_TILES = 16  # each is written out


@dataclass(frozen=True)
class _Buffer(WgmmaShape):
    """The second product, with no stages of its own, as the epilogue that has the shared memory at `start` sees it."""

    start: int = 0

    @cached_property
    def layout(self) -> SharedLayout:
        own = super().layout
        moved = ("staging", "columns", "barriers", "end")
        return own._replace(**{name: getattr(own, name) - own.staging + self.start for name in moved})


@dataclass(frozen=True, kw_only=True)
class ChainedWgmma(Wgmma):
    """What it inherits is of the first product."""

    kernel_name = "contraction_chained_wgmma"

    second: Contraction
    second_n: int  # columns at a time, whose weights take the place of b in one stage
    second_swizzle: int
    stores_by_tma: bool
    buffers: int  # that column tiles take turns in, so that residuals arrive early and outputs leave late

    @property
    def output(self) -> Tensor:
        return self.second.output

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.second.n, self.second_n)

    @cached_property
    def second_shapes(self) -> list[WgmmaShape]:
        same = {name: getattr(self, name) for name in ("tile_m", "groups", "used_rows", "patched")}
        same |= dict.fromkeys(("boxes", "splits", "pair_m", "pair_n", "band"), 1) | {"stages": 0, "prefetch": 0}
        same |= {"tile_n": self.second_n, "swizzle": self.second_swizzle, "tma_store": self.stores_by_tma}
        shapes: list[WgmmaShape] = [self]
        for _ in range(self.buffers):
            start = round_up(shapes[-1].layout.end, PERIOD)
            shapes.append(_Buffer(self.second, persistent=self.buffers < self.column_tiles, start=start, **same))
        return shapes[1:]

    @property
    def needed_registers(self) -> int:
        return 40 + 2 * self.buffers + self.tile_n // 4 + max(self.tile_n, self.second_n) // 2

    def profile(self, device: DeviceInfo) -> Profile:
        first, p, shape = super().profile(device), self.second, self.second_shapes[-1]
        weights = self.second_n * shape.total_boxes * shape.swizzle
        require(weights <= self.boxes * self.tile_n * self.swizzle, "the second weights do not fit a stage")
        require(self.column_tiles <= _MOST_COLUMN_TILES, "too much unrolled code")
        outputs = self.tile_m * self.second_n * self.column_tiles
        finishing = outputs * (2 + 1.5 * p.epilogue_instructions) / 128
        moved = outputs * p.a.size * (1 + bool(shape.reads.streamed)) * (1 if self.stores_by_tma else 10)
        waits = ceil_div(self.column_tiles, self.buffers) - 1
        return first._replace(
            shared_bytes=shape.layout.end,
            math_cycles=first.math_cycles + outputs * self.tile_n / 2048 + finishing,
            cache_bytes=first.cache_bytes + weights * self.column_tiles + moved,
            memory_bytes=first.memory_bytes + p.memory_bytes - 2 * p.a.tensor.nbytes,
            round_trips=first.round_trips + 0.3 * self.column_tiles + waits * (1.5 if shape.reads.streamed else 0.3),
            epilogue_instructions=p.epilogue_instructions,
        )

    def _store_cost(self) -> float:
        return 0

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        profile = self.profile(device)
        b = Builder(self.kernel_name, device, profile.blocks, self.threads, overlap)
        b.function.resident_blocks = min(2, profile.resident_blocks(device))
        ChainedKernel(b, self, self.second_shapes, self.left_operand).emit()
        return b
