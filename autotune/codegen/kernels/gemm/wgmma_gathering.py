"""The wgmma product whose threads gather their own share of a computed left operand, straight into registers.

One step has all of k, so TMA brings only b, and a persistent block keeps that.
"""

from dataclasses import dataclass

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.wgmma import Wgmma
from autotune.codegen.kernels.gemm.wgmma_operands import Place, Step, Streamed
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles.atoms import K_BYTES, OPERAND
from autotune.codegen.tiles.computed import Computed
from autotune.codegen.tiles.held import HeldOperand
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.scheduler import Tile
from autotune.spec.index import Index, as_index

_CYCLES_TO_GATHER = 0.05  # an element: a warp's load of 32 takes the cache a cycle or two


@dataclass(frozen=True)
class GatheringWgmma(Wgmma):
    kernel_name = "contraction_gathering_wgmma"

    @property
    def fetched_a(self) -> Operand:
        """TMA need describe only b."""
        return self.problem.b

    @property
    def a_bytes(self) -> int:
        return 0

    @property
    def loaded_rows(self) -> int:
        return self.tile_m

    @property
    def needed_registers(self) -> int:
        return super().needed_registers + self.problem.k // 4 + 16

    def _instruction_cycles(self) -> float:
        return self.tile_n / 2 + 64 * K_BYTES / self.problem.a.size * _CYCLES_TO_GATHER

    def _load_costs(self) -> tuple[float, float]:
        return self.tile_m * self.problem.k * self.problem.a.bytes_per_element, super()._load_costs()[1]

    def left_operand(self, b: Builder, rank: Index) -> Streamed:
        return _Gathered(b, self)


class _Gathered(Streamed):
    def __init__(self, b: Builder, s: GatheringWgmma) -> None:
        self._b, self._s, self.maps = b, s, []

    def arriving_bytes(self, step: Step) -> Index:
        return as_index(0)

    def fetch(self, tile: Tile, step: Step, box: Index, at: Place, full: ir.Pointer | None) -> None:
        """The consumers do."""

    def multiply(self, accumulators: RegisterTile, step: Step, first_row: Index, right: Streamed) -> None:
        """A thread's places in a square of a are those that it has in the accumulators."""
        b, s, a, side, zero = self._b, self._s, self._s.problem.a, accumulators.atom.k, as_index(0)
        assert isinstance(a, Computed)
        tile = s.order.tile(b, b.index("position", step.slot.load * b.function.blocks + b.block, s.order.tiles))
        places = [accumulators.fragment(as_index(i), as_index(j)) for j in range(2) for i in range(2)]
        rows = [a.first_point(b, tile.batch, tile.row * s.row_pitch + first_row + each.row) for each in places[:2]]

        def square(number: Index) -> ir.Value:
            pairs = [a.piece(b, rows[n % 2], number * side + each.column, a.dtype)[0] for n, each in enumerate(places)]
            return ptx_ampere.AS_WORDS(ir.join([ir.lane(pair, n) for pair in pairs for n in range(2)]), returns=OPERAND)

        HeldOperand(b, a.k // side, s.swizzle, square).start(accumulators, lambda box: right.lines(step, box, zero))
