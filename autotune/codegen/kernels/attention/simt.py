"""Attention's stage of plain multiply-adds. A team of threads shares each row, and its weights in shared memory."""

from dataclasses import dataclass

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.cooperative import Cooperative, Cost, Products
from autotune.codegen.kernels.attention.loader import SideTile
from autotune.codegen.profile import require
from autotune.codegen.tiles.block_reduce import shared_parts
from autotune.codegen.tiles.fma import RUN, RowProduct, StagedTile
from autotune.codegen.tiles.padded import PaddedLayout
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import round_up


@dataclass(frozen=True)
class SimtAttention(Cooperative):
    kernel_name = "attention_simt"

    team: int

    @property
    def _lanes(self) -> int:
        """Of the sums: wide ones take fewer reads, and may need more padding."""
        return min((4, 2, 1), key=lambda n: round_up(self.problem.column.extent, self.team * n) * (1 + 0.25 / n))

    @property
    def padded(self) -> tuple[str, int, int]:
        """An even number of runs makes the pitch odd, which spreads neighbouring lines over the banks."""
        p = self.problem
        return "float32", round_up(p.depth.extent, 2 * RUN), round_up(p.column.extent, self.team * self._lanes)

    @property
    def _weights(self) -> PaddedLayout:
        return self.layouts[0]._replace(k=self.tile_kv)

    def core_cost(self, device: DeviceInfo) -> Cost:
        _, depth, width = self.padded
        rows, keys, columns = self.rows * self.team // self.threads, self.tile_kv // self.team, width // self.team
        require(rows * max(keys, columns) <= 128, "too much unrolled code")

        def product(length: int, across: int, lanes: int) -> float:
            """A warp's cycles. Its read takes one for each 128 different bytes."""
            reads = rows / RUN + across / lanes
            banks = rows / RUN * max(2, 4 // self.team) + across / lanes * max(min(2, lanes), self.team * lanes / 32)
            return length * (max((rows * across + reads) / 4, banks) + banks / 3)

        parts = shared_parts(device, self.team)
        meeting = rows * (self.team.bit_length() * 2 if parts == 1 else parts + 10)
        cycles = product(depth, keys, RUN) + product(self.tile_kv, columns, self._lanes) + 2 * rows * keys + meeting
        registers = 40 + rows * (keys + columns + RUN + 6) + RUN * self._lanes
        registers += 16 * bool(self.problem.score_instructions)
        shared_bytes = 4 * self._weights.size + (parts > 1) * 2 * 4 * rows * self.threads
        return Cost(registers, cycles * max(1, self.threads / 32), shared_bytes)

    def products(self, b: Builder, queries: SideTile, keys: SideTile, values: SideTile) -> Products:
        weights = StagedTile(b, "weights", self._weights)
        sums = RowProduct(b, weights, values, self.team, self._lanes)
        return Products(RowProduct(b, queries, keys, self.team), sums, weights)
