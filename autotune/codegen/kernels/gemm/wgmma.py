"""The wgmma stage: when it is legal, and what it costs."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.patches import SQUARE
from autotune.codegen.kernels.gemm.wgmma_kernel import WgmmaKernel
from autotune.codegen.kernels.gemm.wgmma_operands import Patched, Streamed
from autotune.codegen.kernels.gemm.wgmma_shape import WgmmaShape, output_view
from autotune.codegen.profile import Profile, register_limit, require
from autotune.codegen.tiles import tma
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.row_sums import ROW_SUM_REGISTERS
from autotune.codegen.tiles.specialized import GROUP, lent_registers
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Index
from autotune.spec.integers import ceil_div

_SET_UP_CYCLES = 240
_FREE_PREFETCH_BYTES = 48 << 10  # are done when the kernel ahead is; real loads queue behind any more
_BYTES_IN_A_ROUND_TRIP = 50_000
_CYCLES_IN_A_ROUND_TRIP = 700
_OTHER_REGISTERS = 34  # than accumulators


def widest_tile(groups: int, group_rows: int, has_chains: bool, lends_registers: bool) -> int:
    """The columns that a group has registers for. One instruction cannot use more than the kernel is launched with."""
    at_launch = register_limit(groups * GROUP + 32)
    limit = lent_registers(groups) if lends_registers else at_launch
    return min((limit - _OTHER_REGISTERS) * GROUP // group_rows // (1 + has_chains), 2 * (at_launch - 32))


@dataclass(frozen=True)
class Wgmma(WgmmaShape):
    kernel_name: ClassVar[str] = "contraction_wgmma"

    @property
    def fetched_a(self) -> Operand:
        return self.problem.a

    @property
    def needed_registers(self) -> int:
        """By a consumer."""
        others = _OTHER_REGISTERS + ROW_SUM_REGISTERS * bool(self.problem.row_sums)
        return others + self.group_rows * self.tile_n // GROUP * (2 if self.chain else 1)

    @property
    def registers(self) -> int:
        """At launch."""
        return register_limit(self.threads) if self.lends_registers else self.needed_registers

    @property
    def traits(self) -> dict[str, int]:
        own = {"steps": self.steps, "tiles": self.order.tiles * self.cluster, "loaded_rows": self.loaded_rows}
        return self.problem.traits | own | {"streams_residual": bool(self.reads.streamed)}

    def _check(self, device: DeviceInfo) -> None:
        p = self.problem
        view = tma.operand_view(self.fetched_a)
        require(device.has_wgmma, "wgmma needs sm_90a")
        require(view and tma.operand_view(p.b), "TMA cannot describe an operand")
        overruns = view and view.window and p.batch > 1 and p.channels % self.box_k
        require(not overruns, "a box would reach into the next group's channels")
        require(self.tile_m % (64 * self.tile_groups) == 0, "a group's rows are not a multiple of 64")
        require(self.tile_n % (8 * self.splits * self.pair_m) == 0, "a block's columns are not a multiple of 8")
        require(self.row_pitch % (8 * self.pair_n) == 0, "a block's share of the rows is not a multiple of 8")
        require(self.total_boxes % self.boxes == 0, "boxes that do not divide k")
        require((self.splits - 1) * self.steps < self.total_boxes // self.boxes, "a split with no work")
        require(self.stages > 1 or self.steps == 1, "one stage for several steps")
        require(self.persistent or self.stages <= self.steps, "more stages than steps")
        require(self.pair_m * self.pair_n <= 2, "multicast along both sides")
        require(self.splits == 1 or (self.cluster == self.splits and not self.persistent), "a split tile stands alone")
        require(
            self.extents.m > self.row_pitch * (self.pair_m - 1) and p.n > self.tile_n * (self.pair_n - 1),
            "no tile to pair with",
        )
        require(not self.tma_store or output_view(p), "TMA cannot describe the output")
        require(not self.tma_store or self.stored_columns * SIZES[self.output.dtype] >= 16, "a box under 16 bytes")
        if self.patched:
            require(self.patches and self.problem.taps % self.boxes == 0, "a step would span two patches")
            require(self.steps % self.steps_per_patch == 0, "a split would start within a patch")
            require(self.pair_n == 1 and self.row_pitch == self.tile_m <= self.extents.m, "patches are fetched whole")
        require(self.splits == 1 or not p.row_sums, "a split with only part of a row's sums")
        if self.takes_turns:
            require(self.persistent and self.groups > 1 and not self.chain, "a turn is one product of several tiles")
        if self.keeps_b:
            require(self.persistent and p.batch == self.order.band == self.cluster == 1, "a block would leave its b")

    def profile(self, device: DeviceInfo) -> Profile:
        """The costs are rounded from a fit to trials of real layers on an H100."""
        self._check(device)
        p, tiles = self.problem, self.order.tiles
        boxes, outputs = self.steps * self.boxes, self.tile_m * self.tile_n
        instruction = self._instruction_cycles()
        epilogue = outputs / self.splits * p.epilogue_instructions / 128
        stepping = 250 if self.patched and self.boxes == 1 else 30  # one tap is too short to hide finding the next
        product = boxes * self.swizzle / 32 * self.tile_m / 64 * instruction + self.steps * stepping
        summing = boxes * self.box_k * self.tile_m * p.row_sum_instructions / 128  # mostly in the product's shadow
        product = max(product, summing) + summing / 4
        math = product + outputs / 64 + 1.5 * epilogue
        a_bytes, b_bytes = self._load_costs()
        prefetched = 0.6 * max(0, (a_bytes + b_bytes) * min(1, self.prefetch / self.steps) - _FREE_PREFETCH_BYTES)
        stored = self._store_cost()
        laps = self.steps / (self.stages - 1) if self.steps > self.stages else self.steps / self.stages
        starting = self._first_step_bytes() / _BYTES_IN_A_ROUND_TRIP + 0.8 * (self.cluster > 1)
        finishing = epilogue / _CYCLES_IN_A_ROUND_TRIP
        one_tile = Profile(
            blocks=tiles * self.cluster,
            threads=self.threads,
            shared_bytes=self.layout.end,
            registers=self.registers,
            math_cycles=_SET_UP_CYCLES + math,
            cache_bytes=prefetched + a_bytes + b_bytes + stored,
            memory_bytes=p.memory_bytes,
            round_trips=starting + 1.6 * laps + finishing,
            useful=p.useful(tiles * self.cluster, self.tile_m, self.tile_n, boxes * self.box_k),
            access_bytes=self.swizzle,
            busy_warps=4,
            cluster=self.cluster,
            epilogue_instructions=p.epilogue_instructions,
        )
        if not self.persistent:
            return one_tile
        abreast = self.order.columns if self.keeps_b else 1  # clusters come in multiples of this
        room = device.compute_units * one_tile.resident_blocks(device) // self.cluster // abreast
        rounds = ceil_div(tiles // abreast, max(1, room))
        require(rounds > 1, "too few tiles for a persistent grid")
        # In turns, a tile's finish lies behind the next one's product, until the groups are what limits.
        hidden = rounds - 1 if self.takes_turns else 0
        return one_tile._replace(
            blocks=ceil_div(tiles // abreast, rounds) * abreast * self.cluster,
            math_cycles=_SET_UP_CYCLES + math * rounds - min(math - product, math / 2) * hidden,
            cache_bytes=prefetched + (a_bytes + stored) * rounds + b_bytes * (1 if self.keeps_b else rounds),
            round_trips=starting
            + rounds * (1.2 * self.steps / max(0.5, self.stages - 1) + finishing)
            - finishing * hidden,
        )

    def _instruction_cycles(self) -> float:
        """32 bytes of k take n/2 cycles on the tensor cores, unless reading the operands takes longer."""
        return max(self.tile_n / 2, (64 + self.tile_n) / 4) * (1.1 if self.groups == 1 else 1)

    def _load_costs(self) -> tuple[float, float]:
        """Of a and of b for one tile, as bytes that move at the full rate."""
        a = self.fetched_a
        view = tma.operand_view(a)
        a_cost = 1.25 if view and view.window else 1.0  # TMA walks a window pixel by pixel
        if self.patches:
            a_cost *= self.patches.pixels / SQUARE / self.problem.taps
        if self.problem.channels * a.size % 32:  # rows straddle sectors
            a_cost *= 4
        row = self.steps * self.boxes * self.swizzle * (2 if self.swizzle < 64 else 1)
        return row * a_cost * self.loaded_rows / self.pair_n, row * self.tile_n / self.pair_m

    def _store_cost(self) -> float:
        """Likewise. A line of a TMA box takes as long however short it is."""
        size = SIZES[self.output.dtype]
        element = 128 / self.stored_columns if self.is_staged else 10 * size
        elements = min(self.problem.m, self.row_pitch) * self.tile_n // self.splits * (2 if self.reads.streamed else 1)
        direct = sum(10 * SIZES[other.dtype] for other in self.problem.outputs[1:])
        return elements * (element + direct) + 18 * self.tile_m * self.tile_n * (self.splits > 1)

    def _first_step_bytes(self) -> int:
        a_rows = self.patches.pixels * self.tile_m // SQUARE if self.patches else self.boxes * self.loaded_rows
        return self.swizzle * (a_rows + self.boxes * self.tile_n)

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        profile = self.profile(device)
        b = Builder(self.kernel_name, device, profile.blocks, self.threads, overlap)
        b.cluster = self.cluster
        b.function.resident_blocks = min(2, profile.resident_blocks(device))
        WgmmaKernel(self, b, self.left_operand).emit()
        return b

    def left_operand(self, b: Builder, rank: Index) -> Streamed:
        return Patched(b, self, self.patches) if self.patches else Streamed(b, self, "a", rank)
