"""Leaf intrinsics in PTX, for every CUDA device. Hopper's own are in `ptx_hopper`."""

from functools import cache

from autotune.codegen.ir import Intrinsic

INLINE = "__device__ __forceinline__"
MATRIX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}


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
def extremum(op: str, is_native: bool) -> Intrinsic:
    """ "maximum" or "minimum", keeping a NaN as NumPy does."""
    if is_native:
        body = f'float r; asm("{op[:3]}.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;'
    else:
        body = f"return a {'>' if op == 'maximum' else '<'} b || a != a ? a : b;"
    return function(op, "float a, float b", body, returns="float")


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
FROM_LANE_ACROSS = function(
    "from_lane_across", "float value, int gap", "return __shfl_xor_sync(~0u, value, gap);", returns="float"
)
AWAIT_KERNEL_AHEAD = function("await_kernel_ahead", "", asm("griddepcontrol.wait;"))
RELEASE_NEXT_KERNEL = function("release_next_kernel", "", asm("griddepcontrol.launch_dependents;"))
COMMIT_COPIES = function("commit_copies", "", asm("cp.async.commit_group;"))


@cache
def copy_async(nbytes: int) -> Intrinsic:
    """Where `valid` is false, it reads nothing and writes zeros."""
    text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], {nbytes}, %2;"
    inputs = f'{shared("to")}, "l"(from), "r"(valid ? {nbytes} : 0)'
    return function(f"copy_{nbytes}_bytes", "void* to, const void* from, bool valid", asm(text, inputs))


@cache
def await_copies(pending: int) -> Intrinsic:
    return function(f"await_copies_but_{pending}", "", asm(f"cp.async.wait_group {pending};"))


LOAD_MATRICES = function(
    "load_matrices",
    "T* to, const void* row",
    asm(
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];",
        shared("row"),
        ", ".join(f'"=r"(to->s{i})' for i in range(4)),
    ),
    generic=True,
)


@cache
def mma(dtype: str) -> Intrinsic:
    """16x16 sums over 32 bytes of depth. Pair `i` of `sums` is rows `i % 2 * 8` on, columns `i / 2 * 8` on."""
    kind, depth = MATRIX_TYPES[dtype], 8 if dtype == "float32" else 16
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"
    text += " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    body = []
    for half in range(2):
        outputs = ", ".join(f'"+f"(sums[{2 * half + i // 2}].s{i % 2})' for i in range(4))
        inputs = ", ".join([*(f'"r"(a.s{i})' for i in range(4)), f'"r"(b.s{half})', f'"r"(b.s{half + 2})'])
        body.append(f'asm("{text}"\n      : {outputs}\n      : {inputs});')
    return function("mma_16x16", "T* sums, U a, U b", *body, generic=True)
