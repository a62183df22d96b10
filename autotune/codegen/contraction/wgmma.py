"""The wgmma stage: when it is legal, and what it costs."""

from dataclasses import dataclass

from autotune.codegen.builder import Builder
from autotune.codegen.contraction import tma
from autotune.codegen.contraction.patches import SQUARE
from autotune.codegen.contraction.specialized import SpecializedWarps
from autotune.codegen.contraction.wgmma_shape import WgmmaShape
from autotune.codegen.profile import Profile, require
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div


@dataclass(frozen=True)
class Wgmma(WgmmaShape):
    def _check(self, device: DeviceInfo) -> None:
        p = self.problem
        view = tma.operand_view(p, p.a)
        require(device.has_wgmma, "wgmma needs sm_90a")
        require(view and tma.operand_view(p, p.b), "TMA cannot describe an operand")
        overruns = view and view.window and p.batch > 1 and p.a.depth[-1].extent % self.box_depth
        require(not overruns, "a box would reach into the next group's channels")
        require(self.tile_m % (64 * self.groups) == 0, "a group's rows are not a multiple of 64")
        require(self.tile_n % (8 * self.splits * self.pair_m) == 0, "a block's columns are not a multiple of 8")
        require(self.row_pitch % (8 * self.pair_n) == 0, "a block's share of the rows is not a multiple of 8")
        require(self.total_boxes % self.boxes == 0, "boxes that do not divide the depth")
        require((self.splits - 1) * self.steps < self.total_boxes // self.boxes, "a split with no work")
        require(self.stages > 1 or self.steps == 1, "one stage for several steps")
        require(self.persistent or self.stages <= self.steps, "more stages than steps")
        require(self.pair_m * self.pair_n <= 2, "multicast along both sides")
        require(self.splits == 1 or (self.cluster == self.splits and not self.persistent), "a split tile stands alone")
        require(
            self.rows > self.row_pitch * (self.pair_m - 1) and p.n > self.tile_n * (self.pair_n - 1),
            "no tile to pair with",
        )
        require(not self.tma_store or tma.output_view(p), "TMA cannot describe the output")
        if self.patched:
            require(self.patches and self.taps % self.boxes == 0, "a step would span two patches")
            require(self.steps % self.steps_per_patch == 0, "a split would start within a patch")
            require(self.pair_n == 1 and self.row_pitch == self.tile_m <= self.rows, "patches are fetched whole")

    def profile(self, device: DeviceInfo) -> Profile:
        self._check(device)
        p, tiles = self.problem, self.order.tiles
        boxes, outputs = self.steps * self.boxes, self.tile_m * self.tile_n
        # 32 bytes of depth take n/2 cycles on the tensor cores, unless reading the operands takes longer.
        instruction = max(self.tile_n / 2, (64 + self.tile_n) / 4) * (1.1 if self.groups == 1 else 1)
        view = tma.operand_view(p, p.a)
        a_cost = 1.85 if view and view.window else 1  # TMA walks a window pixel by pixel
        if self.patches:
            a_cost = self.patches.pixels / SQUARE / self.taps
        loaded = boxes * self.swizzle * (a_cost * self.loaded_rows / self.pair_n + self.tile_n / self.pair_m)
        laps = self.steps / (self.stages - 1) if self.steps > self.stages else self.steps / self.stages
        stored = min(p.m, self.row_pitch) * self.tile_n * SIZES[p.output.dtype] * (2 if self.reads.streamed else 1)
        finishing = outputs / 24 + outputs / self.splits * p.tail_instructions / 64
        one_tile = Profile(
            blocks=tiles * self.cluster,
            threads=self.threads,
            shared_bytes=self.layout.end,
            registers=34 + self.group_rows * self.tile_n // 128 * (2 if self.chain else 1),
            math_cycles=boxes * self.swizzle / 32 * self.tile_m / 64 * instruction + self.steps * 20 + finishing,
            cache_bytes=loaded * (1.5 if self.swizzle < 64 else 1)
            + stored * (1 if self.tma_store else 2.5) / self.splits
            + 4 * outputs * (self.splits > 1),
            memory_bytes=p.memory_bytes,
            round_trips=4 * self.splits + 2 * laps,
            useful=p.useful(tiles * self.cluster, self.tile_m, self.tile_n, boxes * self.box_depth),
            access_bytes=self.swizzle,
            busy_warps=4,
            cluster=self.cluster,
            tail_instructions=p.tail_instructions,
        )
        if not self.persistent:
            return one_tile
        rounds = ceil_div(tiles, max(1, device.compute_units * one_tile.resident_blocks(device) // self.cluster))
        require(rounds > 1, "too few tiles for a persistent grid")
        return one_tile._replace(
            blocks=ceil_div(tiles, rounds) * self.cluster,
            math_cycles=one_tile.math_cycles * rounds,
            cache_bytes=one_tile.cache_bytes * rounds,
            round_trips=3 + 2 * rounds * self.steps / max(0.5, self.stages - 1),
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        profile = self.profile(device)
        b = Builder("contraction_wgmma", device, profile.blocks, self.threads, overlap)
        b.cluster = self.cluster
        b.function.resident_blocks = min(2, profile.resident_blocks(device))
        SpecializedWarps(self, b).emit()
        return b
