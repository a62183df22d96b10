"""The wgmma product with a quantized weight. Only its left operand can come from registers, so the weight is that.

The tile's rows are then the weight's lines, and its columns the rows of x, of which there may be as few as eight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.wgmma import Wgmma
from autotune.codegen.kernels.gemm.wgmma_operands import Place, Step, Streamed
from autotune.codegen.profile import register_limit
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles import tma, wgmma
from autotune.codegen.tiles.atoms import K_BYTES, OPERAND
from autotune.codegen.tiles.codes import SLICE, Coded, FragmentDecoder, per_word
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.scheduler import Tile
from autotune.codegen.tiles.specialized import GROUP
from autotune.codegen.tiles.swizzled import PERIOD, SwizzledTile, box_bytes
from autotune.spec.index import Index, as_index, below
from autotune.spec.integers import ceil_div, round_up


@dataclass(frozen=True)
class DecodingWgmma(Wgmma):
    kernel_name = "contraction_decoding_wgmma"

    by_warps: bool = False  # `mma.sync` in place of `wgmma`, which takes as long for 8 columns as for 64

    @property
    def codes(self) -> Coded:
        assert isinstance(self.problem.a, Coded)
        return self.problem.a

    @property
    def fetched_a(self) -> Operand:
        return self.codes.words

    @property
    def boxes_per_tap(self) -> int:
        """In whole steps: beyond k, TMA reads zeros."""
        return round_up(super().boxes_per_tap, self.boxes)

    @property
    def step_words(self) -> int:
        return self.boxes * self.box_k // per_word(self.codes.code_type)

    @property
    def step_groups(self) -> int:
        return ceil_div(self.boxes * self.box_k, self.codes.group)

    @cached_property
    def factor_bytes(self) -> int:
        """Of a step."""
        factors = self.codes.factor_lines
        return self.step_groups * 2 * self.tile_m * factors.size if factors else 0

    @property
    def word_bytes(self) -> int:
        """Likewise."""
        return box_bytes(self.tile_m, 4 * self.step_words)

    @property
    def a_bytes(self) -> int:
        return round_up(self.stages * (self.word_bytes + self.factor_bytes), PERIOD)

    @property
    def loaded_rows(self) -> int:
        return self.tile_m

    def _load_costs(self) -> tuple[float, float]:
        return self.steps * (self.word_bytes + self.factor_bytes), super()._load_costs()[1]

    def _instruction_cycles(self) -> float:
        if self.by_warps:
            return max(self.tile_n, 3 * self.codes.square_cycles) * (1.2 if self.groups == 1 else 1)
        return max(self.tile_n / 2, 6 * self.codes.square_cycles) * (1.2 if self.groups == 1 else 1)

    @property
    def needed_registers(self) -> int:
        return super().needed_registers + self.group_rows // 64 * 36

    @property
    def _borrows_registers(self) -> bool:
        """From a whole group of producers."""
        return self.groups > 1 and self.needed_registers > register_limit(super().threads)

    @property
    def threads(self) -> int:
        return (self.groups + 1) * GROUP if self._borrows_registers else super().threads

    @property
    def registers(self) -> int:
        return register_limit(self.threads) if self._borrows_registers else self.needed_registers

    def left_operand(self, b: Builder, rank: Index) -> Streamed:
        return _Decoded(b, self)


class _Decoded(Streamed):
    """A stage has one box of words, and one of their factors."""

    def __init__(self, b: Builder, s: DecodingWgmma) -> None:
        self._b, self._s, self._shape = b, s, s
        self._tile = SwizzledTile(b, "word_tiles", "int32", (s.stages, s.tile_m, s.step_words), 0)
        self._view = _view(s.codes.words)
        self.maps = [self._view.parameter(b, s.step_words, s.tile_m, is_operand=True)]
        if factors := s.codes.factor_lines:
            count = s.stages * s.factor_bytes // factors.size
            self._factors = b.shared("factor_tiles", factors.dtype, count, s.stages * s.word_bytes)
            self.maps.append(_view(factors).parameter(b, 2 * s.tile_m, s.step_groups, False, swizzles=False))

    def arriving_bytes(self, step: Step) -> Index:
        return as_index(self._shape.word_bytes + self._shape.factor_bytes)

    def _factor(self, step: Step, group: Index, line: Index) -> ir.Pointer:
        s = self._shape
        return self._factors.pointer(((step.slot.stage * s.step_groups + group) * s.tile_m + line) * 2)

    def fetch(self, tile: Tile, step: Step, box: Index, at: Place, full: ir.Pointer | None) -> None:
        b, s, zero, line = self._b, self._shape, as_index(0), tile.row * self._s.tile_m

        def copy(view: tma.View, parameter: ir.Pointer, inner: Index, row: Index, target: ir.Pointer) -> None:
            action, rest = ("load", (target, full)) if full else ("prefetch", ())
            b.emit(view.copy(action, parameter, [inner, row, zero, tile.batch], *rest))

        with b.when(below(box, 1)):
            word = at.channel // per_word(s.codes.code_type)
            copy(self._view, self.maps[0], word, line, self._tile.line(step.slot.stage, zero))
            if factors := s.codes.factor_lines:
                copy(
                    _view(factors), self.maps[1], line * 2, at.channel // s.codes.group, self._factor(step, zero, zero)
                )

    def multiply(self, accumulators: RegisterTile, step: Step, first_row: Index, right: Streamed) -> None:
        """Each piece is decoded while the tensor cores read the one before from its registers.

        A piece is a box, or half of a lone one: the next step decodes into the same registers.
        """
        b, s, tile = self._b, self._shape, self._tile
        squares, pieces, per_box = s.group_rows // 64, max(2, s.boxes), s.swizzle // K_BYTES
        decoder, slices = FragmentDecoder(b, s.codes, squares), s.boxes * per_box // pieces

        def words_at(first: Index, line: Index, word: Index) -> ir.Pointer:
            return tile.memory.pointer(tile.offset(step.slot.stage, first + line, word))

        def factors_at(first: Index, group: Index, line: Index) -> ir.Pointer:
            return self._factor(step, group, first + line)

        for piece in b.unrolled("piece", pieces):
            if not s.by_warps:
                wgmma.await_previous(b)  # which frees the registers of the piece before last
            left = b.registers("left", OPERAND, squares * slices)
            for i in b.unrolled("i", squares):
                first = first_row + i * 64 + b.thread // 32 % 4 * 16
                for part in b.unrolled("part", slices):
                    places = partial(words_at, first), partial(factors_at, first)
                    b.assign(left[i * slices + part], decoder.fragment(i, piece * slices + part, *places))
            box, skipped = piece * slices // per_box, piece * slices % per_box
            if s.by_warps:
                self._multiply_by_warps(accumulators, left, partial(right.element, step, box), skipped)
            else:
                lines = right.lines(step, box, as_index(0))
                wgmma.start_from_registers(accumulators, s.swizzle, left, lambda _: lines, skipped)  # noqa: B023

    def _multiply_by_warps(
        self, accumulators: RegisterTile, left: ir.Memory, right: Callable[[Index, Index], ir.Pointer], skipped: Index
    ) -> None:
        """One `ldmatrix` brings two slices of eight columns."""
        b, s, lane = self._b, self._shape, self._b.thread % 32
        squares, bands = s.group_rows // 64, s.tile_n // 8
        slices, multiply = left.size // squares, ptx_ampere.narrow_mma(s.codes.dtype)
        for both in b.unrolled("both", slices // 2):
            for band in b.unrolled("band", bands):
                loaded = b.registers("right", OPERAND, 1)
                source = right(band * 8 + lane % 8, (skipped + both * 2) * SLICE + lane // 8 * 8)
                b.emit(ptx_ampere.load_matrices(False)(loaded.pointer(), source))
                for part in range(2):
                    for i in b.unrolled("i", squares):
                        sums = accumulators.memory.pointer((i * bands + band) * 4)
                        words = (ir.lane(loaded[0], 2 * part + n) for n in range(2))
                        b.emit(multiply(sums, left[i * slices + both * 2 + part], *words))


def _view(operand: Operand) -> tma.View:
    view = tma.operand_view(operand)
    assert view is not None
    return view
