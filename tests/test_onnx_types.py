"""Models with whole numbers and truth values, against ONNX Runtime."""

import shlex

import numpy as np
import onnx
import pytest
from helpers import CPU, normal
from onnx_models import by_onnx_runtime, by_the_definitions, parsed

import autotune
from autotune.cli.sources import parse_shapes
from autotune.networks.onnx import read_model
from autotune.networks.tasks import model_tasks

MASK = """(int64[batch, total] mask, float[batch, length] x, float[batch, past] cache) => (float[a, b, c] y) {
    kept = Concat <axis = 1> (cache)
    all = Concat <axis = 1> (kept, x)
    shape = Shape(all)
    count = Gather(shape, one)
    keys = Range(zero, count, one)
    size = Shape <start = 1> (cache)
    start = Squeeze(size, first)
    queries = Range(start, count, one)
    rows = Unsqueeze(queries, second)
    causal = LessOrEqual(keys, rows)
    truths = Cast <to = 9> (mask)
    padding = Unsqueeze(truths, second)
    seen = And(causal, padding)
    y = Where(seen, nothing, hidden)
}"""
NUMBERS = {"zero": 0, "one": 1, "first": [0], "second": [1], "nothing": np.float32(0), "hidden": np.float32(-1e9)}


def assert_same(model, *inputs, results=None):
    for got, want in zip(results or by_the_definitions(model, inputs), by_onnx_runtime(model, *inputs), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)  # NumPy 1.26 has no `strict`
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)


@pytest.mark.parametrize(("past", "lengths"), [("1..9", (1, 6)), (0, (0,))])
def test_a_decoders_mask_is_one_kernel_at_any_length(past, lengths, tmp_path):
    onnx.save(model := parsed(17, MASK, **NUMBERS), path := tmp_path / "mask.onnx")
    shapes = {"x": (2, "1..5"), "cache": (2, past), "mask": (2, "past+length")}
    with pytest.warns(autotune.AutotuneWarning) as warned:
        network = autotune.load_model(path, CPU, shapes)
    assert [task.op for task in network.tasks] == ["net.compute"]
    options = [word for word in shlex.split(str(warned[0].message).partition("tune them:")[2]) if "=" in word]
    assert list(model_tasks(path, parse_shapes(options)).counts) == network.tasks
    for length in lengths:
        inputs = np.arange(2 * length + 6).reshape(2, -1) % 3, normal(2, 3), np.zeros((2, length), np.float32)
        assert_same(model, *inputs, results=network(*inputs))


def test_a_sum_of_unknown_axes_is_refused():
    with pytest.raises(autotune.WorkloadError, match=r"'pst\+1' in the shape of mask is no sum of .*batch, length"):
        read_model(parsed(17, MASK, **NUMBERS), {"x": (2, 3), "mask": (2, "pst+1")})


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_a_tensor_that_reads_nothing_is_written_in_every_call():
    model = parsed(17, "(float[3, 3] x) => (float[3, 3] y) { y = EyeLike(x) }")
    np.testing.assert_array_equal(autotune.load_model(model, CPU)(normal(3, 3))[0], np.eye(3))


def test_a_mask_that_hides_a_whole_row_stays_finite_in_float16():
    text = "(bool[2, 3] m, float[2, 3] x) => (float[2, 3] y) { s = Where(m, x, hidden) y = Softmax(s) }"
    model, mask, x = parsed(17, text, **NUMBERS), np.array([[0, 0, 0], [1, 0, 1]], bool), normal(2, 3)
    [got] = by_the_definitions(model, [mask, x.astype(np.float16)], "float16")
    np.testing.assert_allclose(got, by_onnx_runtime(model, mask, x)[0], atol=2e-3)


def test_angles_of_far_positions_survive_float16():
    text = "(int64[2, 1] at) => (float[2, 3] y) { f = Cast <to = 1> (at) a = MatMul(f, rates) y = Cos(a) }"
    at, rates = np.array([[4097], [30001]]), np.float32([[1, 0.3, 0.01]])
    [got] = by_the_definitions(parsed(17, text, rates=rates), [at], "float16")
    np.testing.assert_allclose(got, np.cos(at * rates), atol=2e-3)


def test_an_index_out_of_range_reads_zero_through_inlining():
    text = "(int64[3] at, int64[2] x) => (int64[3] y) { more = Add(x, one) y = Gather(more, at) }"
    [got] = by_the_definitions(parsed(17, text, **NUMBERS), [np.array([-1, 2, -3]), np.array([5, 7])])
    assert got.tolist() == [8, 0, 0]


@pytest.mark.parametrize(
    "body",
    [
        "f = Cast <to = 1> (image) y = Div(f, hidden)",
        "t = Transpose(image) r = Reshape(t, flat) e = Equal(r, byte) y = Cast <to = 1> (e)",
        "f = Cast <to = 1> (image) v, i = TopK(f, two) y = Cast <to = 1> (i)",
        'f = Cast <to = 1> (image) y = Einsum <equation = "ij,kj,kl->li"> (f, f, f)',
        """n = Size(image) c = Greater(n, one) y = If(c) <then_branch = a () => (float p) { p = Cast <to = 1> (image) },
        else_branch = b () => (float q) { w = NonZero(image) q = Cast <to = 1> (w) }>""",
    ],
)
def test_a_uint8_image(body):
    constants = NUMBERS | {"flat": [-1], "two": [2], "byte": np.uint8(200)}
    model = parsed(19, f"(uint8[2, 3] image) => (float y) {{ {body} }}", **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_same(model, np.uint8([[200, 3, 200], [0, 255, 7]]))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_bitwise_operators(dtype):
    signature = f"({dtype}[40] x, {dtype}[40] y) => ({dtype}[40] a, {dtype}[40] b, {dtype}[40] c)"
    model = parsed(18, f"{signature} {{ a = BitwiseAnd(x, y)  b = BitwiseOr(x, k)  c = BitwiseXor(x, y) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(k := np.array(-6).astype(dtype), "k"))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, y = np.random.default_rng(0).integers(low, high, (2, 40), dtype, endpoint=True)
    x[:3], y[:3] = (low, low, high), (low, high, high)
    np.testing.assert_array_equal(by_the_definitions(model, [x, y]), [x & y, x | k, x ^ y])


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_the_remainder_of_floats_is_exact():
    body = "a = Mod <fmod = 1> (x, y)  b = Mod(x, y)"
    model = parsed(17, f"(float[6] x, float[6] y) => (float[6] a, float[6] b) {{ {body} }}")
    x, y = np.float32([[-4.3, 7.2, 1e20, 5, -6, 2], [2.1, -3.4, 0.7, np.inf, 3, 8]])
    np.testing.assert_array_equal(autotune.load_model(model, CPU)(x, y), [np.fmod(x, y), np.mod(x, y)])


def test_isinf_and_cumsum_as_torchscript_exports_them():
    body = "wide = Cast <to = 11> (x)  far = IsInf(wide)  sums = CumSum(steps, first)  y = Where(far, sums, x)"
    model = parsed(17, f"(float[3] x) => (float[3] y) {{ {body} }}", steps=np.float32([1, 2, 4]), first=[0])
    assert_same(model, np.float32([np.inf, 3e38, -np.inf]))


def test_every_operator_that_is_left_is_named():
    steps = ("NonZero", "Relu", "Det", "Unique", "DFT", "Bernoulli", "StringNormalizer")
    body = " ".join(f"v{n + 1} = {op}(v{n})" for n, op in enumerate(steps))
    model = parsed(17, f"(float[3] v0) => (float[n] v7) {{ {body} }}")
    with pytest.raises(autotune.WorkloadError) as error:
        read_model(model).require_complete()
    named = "; ".join(f"{op} (node number {n})" for n, op in enumerate(steps) if op != "Relu")
    assert str(error.value).endswith(f"not supported: {named}")
