"""Decoding: a quantized weight's codes lie side by side in words, and become numbers only in registers.

A code is unsigned, and stands for `(code - centre) * scale + shift`, with those two factors for each group along k.

On a GPU, each four words hold a run of k in the order that tensor cores want: word `t` has the pairs at `2 * t`,
`2 * t + 8` and so on, the firsts of the pairs in its low half and the seconds in its high half. So `ldmatrix` hands
every thread its own elements, and one mask takes out a pair.

Four-bit codes with 16-bit factors are `signed` instead: a sign and a size, of their distance from 7.5. Turned to its
place and masked, such a pair is two subnormal floats, so one multiply-add finishes it. The factors undo its unit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.lowering import Lowering, Point
from autotune.codegen.targets import fields, ptx_ampere
from autotune.codegen.tiles.atoms import OPERAND
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import Axis, Expr, Tensor, as_expr, call
from autotune.operators.quantization import FLOAT8, bits_of
from autotune.spec.index import ALWAYS, Guard, Index, below

RUN_WORDS = 4
SLICE = 16  # of k, in one tensor-core instruction
SIGNED_CENTRE = 7.5
SIGNED_UNITS = {"float16": 2.0**-20, "bfloat16": 2.0**-129}  # what one step of a signed code comes out as
LARGEST_POWERS = {"float16": 2.0**15, "bfloat16": 2.0**126}


def per_word(code_type: str) -> int:
    return 32 // bits_of(code_type)


@dataclass(frozen=True, eq=False, kw_only=True)
class Coded(Operand):
    """Its access is to the word that holds an element."""

    code_type: str
    decoded_type: str
    centre: float
    position: Expr  # of the element in its word
    factors: tuple[Expr, ...]  # its scale and its shift, or none
    factor_tensor: Tensor | None
    group: int
    is_signed: bool = False

    @property
    def dtype(self) -> str:
        return self.decoded_type

    @property
    def bytes_per_element(self) -> float:
        return bits_of(self.code_type) / 8

    @cached_property
    def run(self) -> int:
        return self.panel or 8

    @cached_property
    def words(self) -> Operand:
        """Of the GPU's layout."""
        return _whole(self.tensor)

    @cached_property
    def factor_lines(self) -> Operand | None:
        """Likewise. A line is a group, and holds both factors of each of the weight's lines."""
        return _whole(self.factor_tensor) if self.factor_tensor else None

    @property
    def suits_tensor_cores(self) -> bool:
        """Whether a `FragmentDecoder` can take it."""
        return self.size == 2 and (not self.factors or self.group % SLICE == 0)

    @property
    def stays_in_halves(self) -> bool:
        """Whether that decodes pairs in 16-bit arithmetic."""
        is_narrow = not self.factor_tensor or self.factor_tensor.dtype == self.dtype
        return is_narrow and bits_of(self.code_type) == 4

    @property
    def square_cycles(self) -> float:
        """That it takes a compute unit for one square."""
        return 5.5 if self.is_signed else 7 if self.stays_in_halves else 16 if self.code_type == FLOAT8 else 10

    def read(self, lowering: Lowering, point: Point, dtype: str | None = None, guard: Guard = ALWAYS) -> ir.Value:
        """The guard is not needed: beyond k there are finite numbers, which meet the other operand's zeros."""
        lowering = lowering if self.panel else lowering.widened(RUN_WORDS)
        word, position = (lowering.values(each, [point])[0] for each in (self.access, self.position))
        factors = [lowering.values(each, [point], "float32")[0] for each in self.factors]
        return ir.cast(self.decoded(lowering.builder, word, position, factors), dtype or self.dtype)

    def decoded(self, b: Builder, word: ir.Value, position: ir.Value, factors: list[ir.Value]) -> ir.Value:
        """In float32. A field is a code plus a power of two, which the shift takes off again."""
        if self.is_signed:
            scale, shift = factors
            if self.dtype != "bfloat16":
                scale = ir.apply("mul", scale, ir.Literal(SIGNED_UNITS[self.dtype] / SIGNED_UNITS["bfloat16"]))
            return b.let("decoded", ir.apply("fma", fields.signed_field(word, position), scale, shift))
        value, bias = fields.field(b.device, self.code_type, word, position)
        bias_value = ir.Literal(-bias - self.centre)
        if not factors:
            return b.let("decoded", ir.apply("add", value, bias_value) if bias else value)
        scale, shift = factors
        return b.let("decoded", ir.apply("fma", value, scale, ir.apply("fma", bias_value, scale, shift)))


def _whole(tensor: Tensor) -> Operand:
    batch, line, k = map(Axis, tensor.shape)
    return Operand(tensor[batch, line, k], (batch,), (line,), (k,))


class FragmentDecoder:
    """Makes a warp's operands for tensor cores from tiles of codes and factors in shared memory.

    Each of its `count` squares of 16 lines is asked for a step's slices in order, from the first.
    """

    def __init__(self, b: Builder, codes: Coded, count: int) -> None:
        self._b, self._codes, self._lane = b, codes, b.thread % 32
        self._per_run = per_word(codes.code_type) * RUN_WORDS // SLICE  # slices
        self._words = b.registers("words", ir.Type("uint32"), 4 * count)
        factors = codes.factor_tensor
        self._factors = b.registers("factors", ir.Type(factors.dtype, 2), 2 * count) if factors else None

    def fragment(
        self,
        i: Index,
        part: Index,
        words_at: Callable[[Index, Index], ir.Pointer],
        factors_at: Callable[[Index, Index], ir.Pointer],
    ) -> ir.Value:
        """`words_at` takes a line of the square and a word of the step, and `factors_at` a group and a line."""
        b, lane, per_run = self._b, self._lane, self._per_run
        with b.when(below(part % (2 * per_run), 1)):
            loaded, source = b.registers("loaded", OPERAND, 1), words_at(lane % 16, (part // per_run + lane // 16) * 4)
            b.emit(ptx_ampere.load_matrices(False)(loaded.pointer(), source))
            for n in range(4):
                b.assign(self._words[i * 4 + n], ir.lane(loaded[0], n))
        if self._factors:
            per_group = self._codes.group // SLICE
            with b.when(below(part % per_group, 1)):
                for half in range(2):
                    memory, offset = factors_at(part // per_group, lane // 4 + 8 * half)
                    b.assign(self._factors[i * 2 + half], memory.vector(offset, 2))
        first_word, first_pair = i * 4 + part // per_run % 2 * 2, part % per_run * 2
        both = [[ir.lane(self._factors[i * 2 + half], n) for n in range(2)] if self._factors else [] for half in (0, 1)]
        pairs = [
            (self._words[first_word + half], first_pair + later, both[half]) for later in (0, 1) for half in (0, 1)
        ]
        return decoded_square(b, self._codes, pairs)


def signed_word(codes: Sequence[Expr]) -> Expr:
    """Of unsigned codes, by their positions."""
    word = as_expr(0)
    for position, code in enumerate(codes):
        sign, size = ((bit + position // 4 * 16 - position % 4 * 4) % 32 for bit in (15, 4))
        word += call(
            "where", code < 8, (7 - code) * 2**size + (2**sign if sign < 31 else -(2**31)), (code - 8) * 2**size
        )
    return word


def decoded_square(b: Builder, codes: Coded, pairs: Sequence[tuple[ir.Value, Index, list[ir.Value]]]) -> ir.Value:
    """An operand for tensor cores. Each of its four pairs comes as a word, its place in that, and any factors."""
    if codes.stays_in_halves:
        decode = ptx_ampere.decode_pair(codes.dtype, int(codes.centre), bool(codes.factors))
        decode = ptx_ampere.decode_signed_pair(codes.dtype) if codes.is_signed else decode
        words = (decode(word, at, *factors, returns=ir.Type("uint32")) for word, at, factors in pairs)
        return ir.join([b.let("pair", each) for each in words])
    values = []
    for word, at, factors in pairs:
        both = [ir.cast(each, "float32") for each in factors]
        for second in (0, per_word(codes.code_type) // 2):
            values.append(codes.decoded(b, word, ir.Count(at + second, ir.Type("int32")), both))
    return ptx_ampere.AS_WORDS(ir.cast(ir.join(values), codes.dtype), returns=OPERAND)


def centre_of(code_type: str, has_factors: bool) -> int:
    """A signed code is stored with half its range added. Shifts are smallest about the middle."""
    is_centred = code_type.startswith("int") or (has_factors and code_type != FLOAT8)
    return is_centred << bits_of(code_type) - 1
