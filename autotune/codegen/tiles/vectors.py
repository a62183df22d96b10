"""Work on a CPU's vectors that has to be inline, since PoCL calls its built-in functions."""

from collections.abc import Iterator
from functools import cache

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.spec.index import Index, as_index

_POWER_OF_TWO = (1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274)  # within 1e-7, up to a half
_LEAST_POWER = 100  # beyond it, products would be subnormal, which takes a CPU a hundred times as long
_PREFETCH_BYTES = 512  # ahead; the hardware's own prefetcher stops at every page

# Only where clang writes machine code itself: a driver that goes through SPIR may have no such function.
PREFETCH = ir.Intrinsic(
    "prefetch_ahead",
    opencl=f"""#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define prefetch_ahead(at) __builtin_prefetch((const void*)((size_t)(at) + {_PREFETCH_BYTES}))
#else
#define prefetch_ahead(at)
#endif""",
)


@cache
def _exp2(lanes: int) -> ir.Intrinsic:
    """Adding a large float rounds, and leaves the whole part where a shift makes it an exponent."""
    n = lanes if lanes > 1 else ""
    rounder, (*others, series) = (
        f"{3 << 22 | _LEAST_POWER}.0f",
        [f"{each * 2.0 ** (127 - _LEAST_POWER):.9e}f" for each in _POWER_OF_TWO],
    )
    for coefficient in reversed(others):
        series = f"({series} * rest + {coefficient})"
    return ir.Intrinsic(
        f"small_exp2_x{lanes}",
        opencl=f"""static inline float{n} small_exp2_x{lanes}(float{n} a) {{
  a = -{_LEAST_POWER}.0f > a ? (float{n})(-{_LEAST_POWER}.0f) : a;
  const float{n} whole = a + {rounder}, rest = a - (whole - {rounder});
  return {series} * as_float{n}(as_uint{n}(whole) << 23);
}}""",
    )


def small_exp2(value: ir.Value) -> ir.Value:
    """For powers up to 100. It gives zero from about -100 down, and keeps a NaN."""
    return _exp2(value.type.lanes)(value, returns=value.type)


@cache
def _to_whole(lanes: int) -> ir.Intrinsic:
    name, whole = f"to_whole_x{lanes}", f"int{lanes}"
    inline, called = (
        f"#define {name}(a) {each}" for each in (f"__builtin_convertvector(a, {whole})", f"convert_{whole}(a)")
    )
    return ir.Intrinsic(name, opencl=f"#if defined(__clang__)\n{inline}\n#else\n{called}\n#endif")


def to_whole(value: ir.Value) -> ir.Value:
    """Of floats that are whole numbers already."""
    lanes = value.type.lanes
    return _to_whole(lanes)(value, returns=ir.Type("int32", lanes)) if lanes > 1 else ir.cast(value, "int32")


def larger(new: ir.Value, old: ir.Value) -> ir.Value:
    """One instruction, which passes over a new NaN."""
    function = ir.Intrinsic("larger", opencl="#define larger(a, b) ((a) > (b) ? (a) : (b))")
    return function(new, old, returns=new.type)


def _unzipped(b: Builder, vectors: list[ir.Value]) -> list[list[ir.Value]]:
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    return [[b.let("shuffled", ir.apply(half, *pair)) for pair in pairs] for half in ("even", "odd")]


def transposed(b: Builder, square: list[ir.Value]) -> list[ir.Value]:
    for _ in range(len(square).bit_length() - 1):  # as many perfect shuffles make a transpose
        even, odd = _unzipped(b, square)
        square = even + odd
    return square


def line_sums(b: Builder, square: list[ir.Value]) -> ir.Value:
    """Each lane is the sum of one of the vectors."""
    while len(square) > 1:
        square = [b.let("folded", ir.apply("add", *pair)) for pair in zip(*_unzipped(b, square), strict=True)]
    return square[0]


def in_runs(b: Builder, name: str, count: int, run: int) -> Iterator[tuple[Index, int]]:
    """The start and the length of each: whole runs in a loop, and then what is left."""
    if count >= run:
        with b.loop(name, count // run, unroll=1) as number:
            yield number * run, run
    if count % run:
        yield as_index(count // run * run), count % run


def in_pieces(b: Builder, name: str, count: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """Likewise, but every length is a vector's."""
    for first, length in in_runs(b, name, count, lanes):
        for piece in (1 << bit for bit in reversed(range(length.bit_length())) if length >> bit & 1):
            yield first + length // (2 * piece) * 2 * piece, piece
