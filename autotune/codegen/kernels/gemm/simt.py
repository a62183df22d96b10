"""The SIMT core, of plain multiply-adds: when it is legal, and what it costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.cooperative import Cooperative
from autotune.codegen.profile import require
from autotune.codegen.tiles.fma import FmaProduct
from autotune.codegen.tiles.padded import PaddedLayout, PaddedTile
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES


@dataclass(frozen=True)
class Simt(Cooperative):
    kernel_name = "contraction_simt"

    thread_m: int
    thread_n: int
    vector: int
    half_sums: bool

    @property
    def dtype(self) -> str:
        return "float16" if self.half_sums else self.problem.accumulator

    @property
    def threads(self) -> int:
        return self.tile_m // self.thread_m * (self.tile_n // self.thread_n)

    @property
    def slices(self) -> int:
        return self.tile_k

    @property
    def row_vector(self) -> int:
        return math.gcd(self.thread_m, self.vector, 16 // SIZES[self.dtype])

    def layouts(self) -> tuple[PaddedLayout, ...]:
        common = (self.tile_k, self.dtype, False, self.vector, self.async_copies)
        return PaddedLayout(self.problem.a, self.tile_m, *common), PaddedLayout(self.problem.b, self.tile_n, *common)

    def core_cost(self, device: DeviceInfo) -> tuple[int, float]:
        require(
            self.tile_m % self.thread_m == self.tile_n % self.thread_n == 0,
            "a thread's tile does not divide the block's",
        )
        require(self.thread_n % self.vector == 0, "a vector wider than a thread's tile")
        require(self.vector >= self.problem.fold, "a vector narrower than a pair")
        require(not self.half_sums or self.vector > 1, "packed halves need vectors")
        outputs, per_word = self.thread_m * self.thread_n, 4 // SIZES[self.dtype]
        require(outputs * self.tile_k <= 2048, "too much unrolled code")
        reads = self.thread_m / self.row_vector + self.thread_n / min(self.vector, 4 * per_word)
        bank_cycles = max(reads, (self.thread_m + self.thread_n * max(1, self.vector // 4)) / (2 * per_word))
        cycles = max((outputs / per_word + reads) / 4, bank_cycles) + bank_cycles / 2
        registers = outputs + 2 * (self.thread_m + self.thread_n) // per_word
        return registers, cycles * self.tile_k * max(1, self.threads / 32)

    def product(self, b: Builder, tiles: Sequence[PaddedTile]) -> FmaProduct:
        return FmaProduct(b, (tiles[0], tiles[1]), (self.thread_m, self.thread_n), (self.row_vector, self.vector))
