"""Leaf intrinsics in PTX, for every CUDA device. Those of later generations are in `ptx_ampere` and `ptx_hopper`."""

from functools import cache
from typing import NamedTuple

from autotune.codegen.ir import Intrinsic
from autotune.spec.dtypes import DTYPES, SIZES

INLINE = "__device__ __forceinline__"
MATRIX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}
MATRIX_TYPES |= {"int8": "s8", "uint8": "u8", "float8_e4m3fn": "e4m3"}


class Sums(NamedTuple):
    """How PTX and C spell accumulators."""

    kind: str
    scalar: str
    constraint: str


SUMS = {"float32": Sums("f32", "float", "f"), "int32": Sums("s32", "int", "r")}


def matrix_types(dtype: str) -> tuple[Sums, str]:
    """For a left operand of that type: the accumulators, and an instruction's `k32.s32.u8.s8`."""
    sums, right = SUMS[DTYPES[dtype].accumulator], "int8" if dtype == "uint8" else dtype
    return sums, f"k{32 // SIZES[dtype]}.{sums.kind}.{MATRIX_TYPES[dtype]}.{MATRIX_TYPES[right]}"


def function(name: str, parameters: str, *body: str, returns: str = "void", generic: bool = False) -> Intrinsic:
    """With `generic`, `T` and `U` in the signature are template parameters."""
    used = [
        letter for letter in "TU" if letter in f"{returns} {parameters}".replace("*", " ").replace("&", " ").split()
    ]
    prefix = f"template <{', '.join(f'class {letter}' for letter in used)}> " if generic else ""
    lines = "".join(f"  {line}\n" for line in body)
    return Intrinsic(name, f"{prefix}{INLINE} {returns} {name}({parameters}) {{\n{lines}}}")


def asm(text: str, inputs: str = "", outputs: str = "") -> str:
    """A statement that keeps its place among other such statements and memory accesses."""
    return f'asm volatile("{text}" : {outputs} : {inputs} : "memory");'


def shared(pointer: str) -> str:
    """The operand for a pointer into shared memory."""
    return f'"r"((unsigned)__cvta_generic_to_shared({pointer}))'


@cache
def widen(dtype: str) -> Intrinsic:
    if dtype == "bfloat16":
        return function(
            "bf16_to_f32", "unsigned short a", "return __uint_as_float((unsigned)a << 16);", returns="float"
        )
    convert = 'float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a)); return r;'
    return function("f16_to_f32", "unsigned short a", convert, returns="float")


@cache
def narrow_pair(dtype: str, is_native: bool) -> Intrinsic:
    """Two floats rounded to nearest into one word. One instruction does it from sm_80 on."""
    kind = MATRIX_TYPES[dtype]
    if is_native or dtype == "float16":
        separately = "{ .reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h}; }"
        text = f"cvt.rn.{kind}x2.f32 %0, %1, %2;" if is_native else separately
        body = [f'unsigned r; asm("{text}" : "=r"(r) : "f"(high), "f"(low)); return r;']
    else:
        rounded = "{0} != {0} ? 0x7fffu : (__float_as_uint({0}) + 0x7fffu + (__float_as_uint({0}) >> 16 & 1)) >> 16"
        body = [f"unsigned {half}_bits = {rounded.format(half)};" for half in ("low", "high")]
        body.append("return low_bits | high_bits << 16;")
    return function(f"pair_to_{kind}", "float low, float high", *body, returns="unsigned")


@cache
def from_float8(dtype: str) -> Intrinsic:
    """From sm_89 on, like `to_float8`."""
    kind = dtype.removeprefix("float8_").removesuffix("fn")
    text = f"{{ .reg .b32 p; .reg .b16 l, h; cvt.rn.f16x2.{kind}x2 p, %1; mov.b32 {{l, h}}, p; cvt.f32.f16 %0, l; }}"
    body = f'float r; asm("{text}" : "=f"(r) : "h"(a)); return r;'
    return function(f"{kind}_to_f32", "unsigned short a", body, returns="float")


@cache
def to_float8(dtype: str) -> Intrinsic:
    kind = dtype.removeprefix("float8_").removesuffix("fn")
    body = f'unsigned short r; asm("cvt.rn.satfinite.{kind}x2.f32 %0, %1, %1;" : "=h"(r) : "f"(a)); return r & 0xff;'
    return function(f"f32_to_{kind}", "float a", body, returns="unsigned char")


@cache
def to_byte(dtype: str) -> Intrinsic:
    """Towards zero. It saturates, and a NaN gives zero."""
    body = f'int r; asm("cvt.rzi.{MATRIX_TYPES[dtype]}.f32 %0, %1;" : "=r"(r) : "f"(a)); return r;'
    return function(f"f32_to_{MATRIX_TYPES[dtype]}", "float a", body, returns="unsigned char")


@cache
def to_byte_pair(dtype: str) -> Intrinsic:
    """Likewise, below the two bytes of `rest`. From sm_80 on it is one instruction, and a faster one."""
    wholes = ".reg .b32 l, h; cvt.rzi.s32.f32 l, %1; cvt.rzi.s32.f32 h, %2;"
    text = f"{{ {wholes} cvt.pack.sat.{MATRIX_TYPES[dtype]}.s32.b32 %0, h, l, %3; }}"
    body = f'unsigned r; asm("{text}" : "=r"(r) : "f"(low), "f"(high), "r"(rest)); return r;'
    return function(f"pair_to_{MATRIX_TYPES[dtype]}", "float low, float high, unsigned rest", body, returns="unsigned")


@cache
def extremum(op: str, is_native: bool) -> Intrinsic:
    """ "maximum" or "minimum", keeping a NaN as NumPy does."""
    if is_native:
        body = f'float r; asm("{op[:3]}.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;'
    else:
        body = f"return a {'>' if op == 'maximum' else '<'} b || a != a ? a : b;"
    return function(op, "float a, float b", body, returns="float")


@cache
def from_lane_across(dtype: str) -> Intrinsic:
    kind = {"float32": "float", "int32": "int", "int64": "long long"}[dtype]
    name = "from_lane_across" if dtype == "float32" else f"{dtype}_from_lane_across"
    return function(name, f"{kind} value, int gap", "return __shfl_xor_sync(~0u, value, gap);", returns=kind)


FMA_HALF2 = function(
    "fma_half2",
    "unsigned a, unsigned b, unsigned c",
    'unsigned r; asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r;',
    returns="unsigned",
)
NEAREST_TF32 = function(
    "nearest_tf32",
    "float a",
    'unsigned r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(a)); return __uint_as_float(r & 0xffffe000u);',
    returns="float",
)
RECIPROCAL = function(
    "reciprocal", "float a", 'float r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a)); return r;', returns="float"
)
QUOTIENT = function(
    "quotient",
    "float a, float b",
    'float r; asm("div.rn.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;',
    returns="float",
)
EXP2 = function(
    "power_of_two",
    "float a",
    'float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a)); return r;',
    returns="float",
)
# Squaring makes the subnormal results, in fewer instructions than __expf takes for them.
EXP = function(
    "exponential",
    "float a",
    'float root; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(a * 0.7213475204f)); return root * root;',
    returns="float",
)
# A NaN counts too, since it may hide another value of its thread.
ANY_BELOW_ONE = function("any_below_one", "float a", "return __any_sync(~0u, !(a >= 1.0f));", returns="int")
AWAIT_KERNEL_AHEAD = function("await_kernel_ahead", "", asm("griddepcontrol.wait;"))
RELEASE_NEXT_KERNEL = function("release_next_kernel", "", asm("griddepcontrol.launch_dependents;"))
