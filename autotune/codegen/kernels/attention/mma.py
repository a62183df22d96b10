"""Attention's mma.sync stage. A warp has rows of its own, and their weights stay in its registers."""

from dataclasses import dataclass

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.cooperative import Cooperative, Cost, Products
from autotune.codegen.kernels.attention.loader import SideTile
from autotune.codegen.profile import require
from autotune.codegen.tiles.mma import MmaProduct
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import round_up


@dataclass(frozen=True)
class MmaAttention(Cooperative):
    kernel_name = "attention_mma"

    @property
    def padded(self) -> tuple[str, int, int]:
        p = self.problem
        return p.dtype, round_up(p.depth.extent, 16), round_up(p.column.extent, 16)

    @property
    def _warp_rows(self) -> int:
        return self.rows * 32 // self.threads

    def core_cost(self, device: DeviceInfo) -> Cost:
        require(device.has_mma, "mma.sync needs sm_80")
        down, keys, (depth, columns) = self._warp_rows // 16, self.tile_kv // 16, (n // 16 for n in self.padded[1:])
        squares, loads = down * keys * (depth + columns), keys * (depth + columns) + down * depth
        registers = 44 + down * (8 * (keys + columns) + 12 + (8 + 4 * keys) * bool(self.problem.score_instructions))
        meeting = 0 if device.kind == "cuda" else 2 * 4 * 2 * down * self.threads
        return Cost(registers, (max(4.5 * squares, 4 * loads) + loads) * self.threads / 32, meeting)

    def products(self, b: Builder, queries: SideTile, keys: SideTile, values: SideTile) -> Products:
        scores = MmaProduct(b, (queries, keys), (self._warp_rows, self.tile_kv))
        return Products(scores, MmaProduct(b, (scores.accumulators, values), (self._warp_rows, self.padded[2])))
