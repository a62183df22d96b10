"""The core for few rows on tensor cores: a quantized weight's codes go straight from memory into their left operand.

A warp has `columns` of the weight's lines, and four threads along each. A product may take k in any order, so a
thread simply pairs its own run of codes with the same run of x.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.small_batch import SmallBatch
from autotune.codegen.lowering import Lowering, lane_index
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles.atoms import OPERAND, ROW_TEAM
from autotune.codegen.tiles.block_reduce import BlockReduction
from autotune.codegen.tiles.codes import RUN_WORDS, Coded, decoded_square
from autotune.codegen.tiles.scheduler import Tile
from autotune.spec.device import DeviceInfo
from autotune.spec.index import Index, as_index, below, minimum
from autotune.spec.integers import ceil_div

_SIDE = 8  # rows of x in one instruction, and lines that a warp reads at once


@dataclass(frozen=True)
class SmallBatchMma(SmallBatch):
    kernel_name: ClassVar[str] = "contraction_reduction_mma"

    @property
    def _codes(self) -> Coded:
        assert isinstance(self.problem.b, Coded)
        return self.problem.b

    @property
    def _team(self) -> int:
        return self.tile_k * _SIDE

    @property
    def _bands(self) -> int:
        return ceil_div(self.rows, _SIDE)

    def _parts(self, device: DeviceInfo) -> int:
        return self.tile_k // ROW_TEAM

    def _costs(self, device: DeviceInfo) -> tuple[int, float]:
        lines, pieces = self.columns // _SIDE, self._run // _SIDE
        registers = 24 + 2 * lines * self._bands + self.unroll * (5 * lines + 4 * pieces * self._bands)
        decoding = lines * pieces * (self._codes.square_cycles + self._bands) * 0.7
        reading = pieces * 2 * self.rows + lines * _SIDE  # the lines of the cache that its loads touch
        return registers, self._steps * max(decoding, reading) * self._team * self.teams / 32

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        b = super().emit(device, overlap)
        # Or ptxas saves registers, by starting each load only when its value is wanted.
        b.function.resident_blocks = self.profile(device).estimated().resident_blocks(device)
        return b

    def _place(self, b: Builder) -> tuple[Index, Index]:
        member = b.thread % self._team // 32 * ROW_TEAM + b.thread % ROW_TEAM
        return b.index("team", b.thread // self._team), b.index("member", member)

    def _accumulators(self, b: Builder) -> ir.Memory:
        return b.registers("acc", ir.FLOAT, self.columns // 4 * self._bands, zeroed=True)

    def _own_columns(self, b: Builder) -> Iterator[Index]:
        for j in b.unrolled("j", self.columns // _SIDE):
            yield j * _SIDE + b.thread % 32 // ROW_TEAM

    def _step(self, b: Builder, tile: Tile, team: Index, k: Index, accumulators: ir.Memory) -> None:
        p, codes, pieces, quad = self.problem, self._codes, self._run // _SIDE, b.thread % 32 // ROW_TEAM
        right = b.registers("right", OPERAND, self._bands * pieces)
        for band in b.unrolled("band", self._bands):
            row = minimum(tile.row * self.rows + band * _SIDE + quad % self.rows, p.m - 1)
            for piece in b.unrolled("piece", pieces):
                along = k + piece * _SIDE + lane_index(_SIDE)
                x = p.a.read(Lowering(b, _SIDE), p.a.point(tile.batch, row, along), None, below(along, p.k))
                b.assign(right[band * pieces + piece], ptx_ampere.AS_WORDS(ir.splat(x, _SIDE), returns=OPERAND))
        for j in b.unrolled("j", self.columns // 16):
            lowering, words, factors = Lowering(b, widen=RUN_WORDS), [], []
            for half in range(2):
                line = minimum(self._column(tile, team, j * 16 + half * _SIDE + quad), p.n - 1)
                points = [codes.point(tile.batch, line, k + 2 * word) for word in range(RUN_WORDS)]
                words.append(lowering.values(codes.access, points))
                factors.append([lowering.values(each, points[:1], each.dtype)[0] for each in codes.factors])
            for piece in b.unrolled("piece", pieces):
                for first in (0, 2):
                    pairs = [(words[half][first + n], piece, factors[half]) for n in range(2) for half in range(2)]
                    left = b.let("left", decoded_square(b, codes, pairs))
                    for band in b.unrolled("band", self._bands):
                        x_words = (ir.lane(right[band * pieces + piece], first + n) for n in range(2))
                        sums = accumulators.pointer((j * self._bands + band) * 4)
                        b.emit(ptx_ampere.narrow_mma(codes.dtype)(sums, left, *x_words))

    def _reduced(self, b: Builder, team: Index, member: Index, accumulators: ir.Memory) -> BlockReduction:
        pitch, warps = self.columns * self.teams, self.tile_k // ROW_TEAM
        reduction = BlockReduction(b, "add", ir.Literal(0), self.rows * pitch, warps, gap=32, dealt=True)
        for i in b.unrolled("i", accumulators.size):
            row = i // 4 % self._bands * _SIDE + b.thread % ROW_TEAM * 2 + i % 2
            column = i // 4 // self._bands * 16 + i // 2 % 2 * _SIDE + b.thread % 32 // ROW_TEAM
            with b.when(below(row, self.rows)):
                warp = b.thread % self._team // 32 if warps > 1 else as_index(0)
                reduction.offer(row * pitch + team * self.columns + column, warp, accumulators[i])
        return reduction
