"""Leaf intrinsics from sm_80 on: `cp.async`, `ldmatrix` and `mma.sync`.

NVIDIA's OpenCL compiler takes inline PTX too, so each is defined in both dialects.
"""

from functools import cache
from string import Template

from autotune.codegen.ir import Intrinsic
from autotune.codegen.targets.ptx import INLINE, MATRIX_TYPES, asm, matrix_types

_CUDA = {
    "inline": INLINE,
    "warp_asm": "asm",
    "shared": "",
    "global": "",
    "words": "u32x4",
    "float_pair": "f32x2",
    "int_pair": "i32x2",
    "shared_offset": "(unsigned)__cvta_generic_to_shared",
    "as_float": "__uint_as_float",
    "as_word": "__float_as_uint",
}
_OPENCL = {
    "inline": "static inline __attribute__((always_inline))",
    "warp_asm": "asm volatile",  # or it might move into a branch that only part of a warp takes
    "shared": "__local ",
    "global": "__global ",
    "words": "uint4",
    "float_pair": "float2",
    "int_pair": "int2",
    "shared_offset": "(unsigned)(size_t)",
    "as_float": "as_float",
    "as_word": "as_uint",
}


def _function(name: str, parameters: str, *body: str, returns: str = "void") -> Intrinsic:
    lines = "".join(f"  {line}\n" for line in body)
    text = Template(f"$inline {returns} {name}({parameters}) {{\n{lines}}}")
    return Intrinsic(name, text.substitute(_CUDA), text.substitute(_OPENCL))


COMMIT_COPIES = _function("commit_copies", "void", asm("cp.async.commit_group;"))


@cache
def copy_async(nbytes: int) -> Intrinsic:
    """Where `valid` is false, it reads nothing and writes zeros."""
    text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], {nbytes}, %2;"
    inputs = f'"r"($shared_offset(to)), "l"(from), "r"(valid ? {nbytes} : 0)'
    return _function(
        f"copy_{nbytes}_bytes", "${shared}void* to, ${global}const void* from, bool valid", asm(text, inputs)
    )


@cache
def await_copies(pending: int) -> Intrinsic:
    return _function(f"await_copies_but_{pending}", "void", asm(f"cp.async.wait_group {pending};"))


@cache
def load_matrices(transposes: bool) -> Intrinsic:
    """Four squares of 8, whose lines each eight lanes point to."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
    return _function(
        "load_transposed" if transposes else "load_matrices",
        "$words* to, ${shared}const void* row",
        "unsigned s0, s1, s2, s3;",
        asm(text, '"r"($shared_offset(row))', ", ".join(f'"=r"(s{i})' for i in range(4))),
        " ".join(f"to->s{i} = s{i};" for i in range(4)),
    )


AS_WORDS = Intrinsic(
    "as_words",
    f"template <class T> {INLINE} u32x4 as_words(T a) {{ return {{a.s0, a.s1, a.s2, a.s3}}; }}",
    "#define as_words as_uint4",
)

# Cut short, not rounded: that is one instruction, and cannot make a finite number infinite.
SPLIT_INTO_TF32 = _function(
    "split_into_tf32",
    "$words* high, $words* low, $words whole",
    *(f"high->s{i} = whole.s{i} & 0xffffe000u;" for i in range(4)),
    *(f"low->s{i} = $as_word($as_float(whole.s{i}) - $as_float(high->s{i}));" for i in range(4)),
)


@cache
def mma(dtype: str) -> Intrinsic:
    """16x16 accumulators over 32 bytes of k. Pair `i` of `acc` is rows `i % 2 * 8` on, columns `i / 2 * 8` on."""
    sums, types = matrix_types(dtype)
    text = f"mma.sync.aligned.m16n8{types.replace('.', '.row.col.', 1)}.{sums.kind}"
    text += " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    lanes = [f"acc[{i // 2}].s{i % 2}" for i in range(8)]
    body = [f"{sums.scalar} c[] = {{{', '.join(lanes)}}};"]
    for half in range(2):
        outputs = ", ".join(f'"+{sums.constraint}"(c[{4 * half + i}])' for i in range(4))
        inputs = ", ".join([*(f'"r"(a.s{i})' for i in range(4)), f'"r"(b.s{half})', f'"r"(b.s{half + 2})'])
        body.append(f'$warp_asm("{text}"\n      : {outputs}\n      : {inputs});')
    body += [f"{lane} = c[{i}];" for i, lane in enumerate(lanes)]
    return _function("mma_16x16", f"${sums.scalar}_pair* acc, $words a, $words b", *body)


@cache
def narrow_mma(dtype: str) -> Intrinsic:
    """16x8 accumulators over 16 of k, in the order that `wgmma` has them."""
    kind = MATRIX_TYPES[dtype]
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    text += " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    outputs = ", ".join(f'"+f"(acc[{i}])' for i in range(4))
    inputs = ", ".join(f'"r"({each})' for each in ("a.s0", "a.s1", "a.s2", "a.s3", "b0", "b1"))
    body = f'$warp_asm("{text}"\n      : {outputs}\n      : {inputs});'
    return _function("mma_16x8", "float* acc, $words a, unsigned b0, unsigned b1", body)


def _merged(word: str, mask: int, bits: int) -> str:
    """`both = word & mask | bits`, which the compiler would do in two steps."""
    operands = f'"r"({word}), "r"({mask:#010x}u), "r"({bits:#010x}u)'
    return f'unsigned both; asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(both) : {operands});'


def _fma_both(dtype: str, factor: str, term: str) -> str:
    text = f"fma.rn.{MATRIX_TYPES[dtype]}x2 %0, %1, %2, %3;"
    return f'asm("{text}" : "=r"(both) : "r"(both), "r"({factor} * 0x10001u), "r"({term} * 0x10001u));'


_TURNED = "word << by | word >> (-by & 31)"
_FACTORS = ", unsigned short scale, unsigned short shift"
SIGNED_FIELD = _function(
    "signed_field",
    "unsigned word, int position",
    "const int by = (4 * position + 16) & 31;",
    _merged(_TURNED, 0x80700000, 0x00080000),
    "return $as_float(both);",
    returns="float",
)


@cache
def decode_pair(dtype: str, centre: int, has_factors: bool) -> Intrinsic:
    """The four-bit codes at `pair` of each half of a word, less `centre`, as two 16-bit floats.

    Set into the mantissa of a power of two, a code adds itself to that.
    """
    one, power = {"float16": (0x3C00, 0x6400), "bfloat16": (0x3F80, 0x4300)}[dtype]
    return _function(
        "decode_pair",
        "unsigned word, int pair" + _FACTORS * has_factors,
        _merged("word >> 4 * pair", 0x000F000F, power * 0x10001),
        _fma_both(dtype, hex(one), hex(0x8000 | power + centre)),
        *[_fma_both(dtype, "scale", "shift")] * has_factors,
        "return both;",
        returns="unsigned",
    )


@cache
def decode_signed_pair(dtype: str) -> Intrinsic:
    """Likewise, of signs and sizes. The bit below a size is its half."""
    return _function(
        "decode_signed_pair",
        "unsigned word, int pair" + _FACTORS,
        "const int by = 4 * pair;",
        _merged(_TURNED, 0x80708070, 0x00080008),
        _fma_both(dtype, "scale", "shift"),
        "return both;",
        returns="unsigned",
    )
