"""The mma.sync cores: when they are legal, and what they cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.cooperative import Cooperative
from autotune.codegen.profile import require
from autotune.codegen.tiles.atoms import K_BYTES
from autotune.codegen.tiles.codes import Coded, per_word
from autotune.codegen.tiles.mma import DecodingMmaProduct, Float8MmaProduct, MmaProduct, SplitMmaProduct
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.padded import PaddedLayout, PaddedTile
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import FLOAT8S
from autotune.spec.integers import ceil_div


@dataclass(frozen=True)
class Mma(Cooperative):
    kernel_name = "contraction_mma"
    store_cost = 8  # a thread stores two elements at a time

    warp_m: int
    warp_n: int

    @property
    def threads(self) -> int:
        return 32 * (self.tile_m // self.warp_m) * (self.tile_n // self.warp_n)

    @property
    def slices(self) -> int:
        return self.tile_k * self.problem.a.size // K_BYTES

    def layouts(self) -> tuple[PaddedLayout, ...]:
        return self._layout(self.problem.a, self.tile_m, self.tile_k), self._layout(
            self.problem.b, self.tile_n, self.tile_k
        )

    def _layout(self, operand: Operand, lines: int, k: int) -> PaddedLayout:
        return PaddedLayout(operand, lines, k, operand.dtype, True, 16, self.async_copies)

    def core_cost(self, device: DeviceInfo) -> tuple[int, float]:
        require(device.has_mma, "mma.sync needs sm_80")
        require(
            self.tile_m % self.warp_m == self.tile_n % self.warp_n == 0, "a warp's tile does not divide the block's"
        )
        rows, columns = self.warp_m // 16, self.warp_n // 16
        cycles = max(4.5 * rows * columns, 5 * (rows + columns)) + 2 * (rows + columns)
        cycles += rows * self.problem.row_sum_instructions * 2  # each warp sums its own rows, 8 elements a thread
        return 8 * (rows * columns + rows + columns), cycles * self.slices * self.threads / 32

    def product(self, b: Builder, tiles: Sequence[PaddedTile]) -> MmaProduct:
        product = Float8MmaProduct if self.problem.a.dtype in FLOAT8S else MmaProduct
        return product(b, (tiles[0], tiles[1]), (self.warp_m, self.warp_n))


@dataclass(frozen=True)
class DecodingMma(Mma):
    """b's codes go to shared memory as they are, and each warp decodes its own in registers."""

    kernel_name = "contraction_decoding_mma"

    @property
    def _codes(self) -> Coded:
        assert isinstance(self.problem.b, Coded)
        return self.problem.b

    def layouts(self) -> tuple[PaddedLayout, ...]:
        codes, a = self._codes, self._layout(self.problem.a, self.tile_m, self.tile_k)
        words = self._layout(codes.words, self.tile_n, self.tile_k // per_word(codes.code_type))
        if not codes.factor_lines:
            return a, words
        return a, words, self._layout(codes.factor_lines, ceil_div(self.tile_k, codes.group), 2 * self.tile_n)

    def core_cost(self, device: DeviceInfo) -> tuple[int, float]:
        (registers, cycles), columns = super().core_cost(device), self.warp_n // 16
        return registers + 8 * columns, cycles + columns * self._codes.square_cycles * self.slices * self.threads / 32

    def product(self, b: Builder, tiles: Sequence[PaddedTile]) -> MmaProduct:
        return DecodingMmaProduct(b, tiles, (self.warp_m, self.warp_n), self._codes)


@dataclass(frozen=True)
class SplitMma(Mma):
    """Float32 accuracy: each operand is split in registers, and a product takes three TF32 ones."""

    kernel_name = "contraction_split_mma"
    store_cost = 2

    def core_cost(self, device: DeviceInfo) -> tuple[int, float]:
        registers, _ = super().core_cost(device)
        rows, columns = self.warp_m // 16, self.warp_n // 16
        cycles = 12 * rows * columns + 3 * (rows + columns)
        return registers + 8 * rows * columns + 4 * (rows + columns), cycles * self.slices * self.threads / 32

    def product(self, b: Builder, tiles: Sequence[PaddedTile]) -> MmaProduct:
        return SplitMmaProduct(b, (tiles[0], tiles[1]), (self.warp_m, self.warp_n))
