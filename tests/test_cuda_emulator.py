"""The emulator itself: single instructions against NumPy, and what it must refuse."""

import numpy as np
import pytest
from cuda_emulator import COMPILER, EmulationError, run_program

from autotune.spec.dtypes import numpy_dtype
from autotune.spec.program import Buffer, Launch, Program, TensorMap

pytestmark = pytest.mark.skipif(not COMPILER, reason="g++ is not installed")

TYPES = {"s8": "int8", "u8": "uint8", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
KERNEL = """struct __align__(64) TensorMap {{ unsigned long long words[16]; }};
extern "C" __global__ void kernel({parameters}, unsigned* out) {{
  extern __shared__ __align__(1024) char tiles[];
  const int thread = threadIdx.x, i = blockIdx.x * blockDim.x + thread, at = __cvta_generic_to_shared(tiles);
  {body}
}}"""


def run(body, words, threads=32, blocks=1, maps=(), **inputs):
    """Each input is an array of words, unless it has one of the `maps`. Returns as many `words` of `out`."""
    arguments = {name: name for name in inputs} | {each.buffer: each for each in maps}
    parameters = [f"const {'unsigned*' if each == name else 'TensorMap'} {name}" for name, each in arguments.items()]
    source = KERNEL.format(parameters=", ".join(parameters), body=body)
    buffers = (
        *(Buffer(name, each.nbytes, "input") for name, each in inputs.items()),
        Buffer("out", 4 * words, "output"),
    )
    launch = Launch("kernel", source, (*arguments.values(), "out"), (blocks,), (threads,), 4096)
    return run_program(Program(buffers, (), (launch,)), inputs)["out"].view(np.uint32)


def asm(text, outputs=(), inputs=()):
    """Operands are written as `=r d`."""
    sections = (", ".join('"{}"({})'.format(*each.split(" ", 1)) for each in own) for own in (outputs, inputs))
    return f'asm volatile("{text}" : {" : ".join(sections)});'


def small_numbers(kind, *shape):
    """Few enough bits that every sum is exact."""
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(kind, (-7, 8))
    return np.random.default_rng(shape).integers(low, high, shape).astype(numpy_dtype(TYPES[kind]))


def stores(sums, rows):
    """A thread's four accumulators, as the manual lays them out over 8 columns."""
    value = "d[j]" if sums == "s32" else "__float_as_uint(d[j])"
    row = f"{rows} + thread % 32 / 4 + j / 2 * 8"
    return f"for (int j = 0; j < 4; ++j) out[({row}) * 8 + thread % 4 * 2 + j % 2] = {value};"


def accumulators(sums):
    return f"{'int' if sums == 's32' else 'float'} d[4] = {{}};", [f"+{'rf'[sums == 'f32']} d[{j}]" for j in range(4)]


@pytest.mark.parametrize(("sums", "left", "right"), [("s32", "u8", "s8"), ("f32", "e4m3", "e5m2")])
def test_mma_of_8_bits(sums, left, right):
    a, b, (declaration, d) = small_numbers(left, 16, 32), small_numbers(right, 8, 32), accumulators(sums)
    text = f"mma.sync.aligned.m16n8k32.row.col.{sums}.{left}.{right}.{sums} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}},"
    words = [f"r {name}[i / 4 * 8 + i % 4 + {n}]" for name, own in (("a", (0, 64, 4, 68)), ("b", (0, 4))) for n in own]
    got = run(declaration + asm(f"{text} {{%8, %9}}, {{%0, %1, %2, %3}};", d, words) + stores(sums, 0), 128, a=a, b=b)
    assert (got.view(np.int32 if sums == "s32" else np.float32).reshape(16, 8) == a.astype(int) @ b.astype(int).T).all()


def wgmma(sums, left, right, a, b):
    """Of 64 x 32 and 8 x 32 elements. TMA lays a out with a swizzle, and b with none."""
    maps = [
        TensorMap("a", "float16", (16, 64), (32,), (16, 64), 32),
        TensorMap("b", "float16", (16, 8), (32,), (8, 8), 0),
    ]
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    load += " [%0+{}], [%{}, {{{}, 0}}], [%0+4088];"
    fetch = "mbarrier.init.shared.b64 [%0+4088], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0+4088], 2304;"
    fetch += load.format(0, 1, 0) + load.format(2048, 2, 0) + load.format(2176, 2, 8)
    product = f"wgmma.mma_async.sync.aligned.m64n8k32.{sums}.{left}.{right} {{%0, %1, %2, %3}}, %4, %5, 0"
    product += f"{', 1, 1' * (sums == 'f32')}; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    declaration, d = accumulators(sums)
    body = [
        f"if (thread == 0) {{ {asm(fetch, (), ['r at', 'l &a', 'l &b'])} }} __syncthreads(); {declaration}",
        asm("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%0+4088], 0; }", (), ["r at"]),
        asm(f"wgmma.fence.sync.aligned; {product}", d, ["l 0xc0000010ull << 32 | at / 16", "l 0x80080ull + at / 16"]),
        stores(sums, "thread / 32 * 16"),
    ]
    got = run("\n".join(body), 512, 128, maps=maps, a=a, b=b)
    return got.view(np.int32 if sums == "s32" else np.float32).reshape(64, 8)


@pytest.mark.parametrize(("sums", "left", "right"), [("s32", "s8", "u8"), ("f32", "e5m2", "e4m3")])
def test_wgmma_of_8_bits(sums, left, right):
    a, b = small_numbers(left, 64, 32), small_numbers(right, 8, 32)
    assert (wgmma(sums, left, right, a, b) == a.astype(int) @ b.astype(int).T).all()


def test_wgmma_of_8_bit_floats_keeps_13_bits_below_the_largest_term():
    a, b = np.ones((64, 32), numpy_dtype(TYPES["e5m2"])), np.ones((8, 32), numpy_dtype(TYPES["e4m3"]))
    a[:2, 0] = 2**13, 2**14
    assert wgmma("f32", "e5m2", "e4m3", a, b)[:3, 0].tolist() == [2**13 + 31, 2**14, 32]


def results(texts, **inputs):
    """Of each text, for each word of the inputs. `%0` is the result, and the inputs follow."""
    count, operands = inputs["a"].nbytes // 4, [f"r {name}[i]" for name in inputs]
    body = "\n".join(asm(text, [f"=r out[{at * count} + i]"], operands) for at, text in enumerate(texts))
    return run(body, count * len(texts), 32, count // 32, **inputs).reshape(len(texts), count)


@pytest.mark.parametrize(("kind", "dtype"), [("f16", "float16"), ("bf16", "bfloat16")])
def test_arithmetic_on_pairs_rounds_once(kind, dtype):
    a, b, c = np.random.default_rng(0).standard_normal((3, 1024)).astype(numpy_dtype(dtype))
    texts = [f"fma.rn.{kind}x2 %0, %1, %2, %3;", f"sub.{kind}x2 %0, %1, %2;", f"mul.{kind}x2 %0, %1, %2;"]
    x, y, z = (each.astype(float) for each in (a, b, c))
    assert (results(texts, a=a, b=b, c=c).view(a.dtype) == np.array([x * y + z, x - y, x * y]).astype(a.dtype)).all()


def test_logic_and_permutations():
    a, b, c = np.random.default_rng(0).integers(1 << 32, size=(3, 64), dtype=np.uint32)
    logic, permuted = results(["lop3.b32 %0, %1, %2, %3, 0xca;", "prmt.b32 %0, %1, %2, 0x9071;"], a=a, b=b, c=c)
    assert (logic == a & b | ~a & c).all()
    assert (permuted == a >> 8 & 0xFF | b >> 24 << 8 | (a & 0xFF) << 16 | (a >> 15 & 1) * 0xFF << 24).all()


def test_conversions_round_to_even_over_the_whole_range():
    """On floats of 12 significant bits, many of which are ties."""
    a = (np.arange(100 << 11, 146 << 11, 3, dtype=np.uint32)[: 981 * 32] << 12).view(np.float32)
    a[::2] *= -1
    narrow = "{{ .reg .b16 h; cvt.rn.satfinite.{0}x2.f32 h, %1, %1; cvt.rn.f16x2.{0}x2 %0, h; }}"
    texts = ["cvt.rn.f16x2.f32 %0, %1, %1;", "cvt.rn.bf16x2.f32 %0, %1, %1;", *map(narrow.format, ("e4m3", "e5m2"))]
    with np.errstate(over="ignore"):
        want = [a.astype(np.float16), a.astype(numpy_dtype("bfloat16"))]
    for kind, most in (("e4m3", 448), ("e5m2", 57344)):
        want.append(a.clip(-most, most).astype(numpy_dtype(TYPES[kind])).astype(np.float16))
    assert (results(texts, a=a) == np.array([each.view(np.uint16) for each in want], np.uint32) * 0x10001).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (asm("frobnicate.b32 %0;", ["=r out[i]"]), "unknown instruction frobnicate.b32"),
        (asm("prmt.b32 %0, %0;", ["+r out[i]"]), "does not take these operands"),
        (asm("wgmma.mma_async.sync.aligned.m64n8k16.s32.s8.s8 {%0}, 0, 0, 1;", ["+r out[i]"]), "no product"),
        ("out[i] = a[i + 1];", "at byte 128 of the 128 of a"),
        ("out[i - 1] = 0;", "a write out of bounds of out"),
        ("((unsigned*)a)[i] = 0;", "only to be read"),
        ("tiles[4096] = 0;", "of shared memory"),
        ("struct __align__(8) Pair { int x, y; }; *(Pair*)&out[1] = Pair{i, i};", "misaligned"),
        ("if (thread) __syncthreads(); else __any_sync(~0u, 1);", "deadlock"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_named(body, message):
    with pytest.raises(EmulationError, match=message):
        run(body, 32, a=np.zeros(32, np.uint32))
