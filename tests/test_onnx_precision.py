"""What float16 would lose stays in float32, and what it holds stays as it is."""

import platform

import numpy as np
import pytest
from exact_activations import EVERY_SIZE, EXACT, assert_exact
from helpers import CPU, normal
from onnx_models import MODELS, Model, by_onnx_runtime, by_the_definitions, parsed

import autotune
from autotune.networks.tasks import model_tasks

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
TARGETS = [CPU, pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_close(got, want):
    assert (got.shape, got.dtype) == (want.shape, np.float16)
    np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=3e-3 * np.abs(want).max(), equal_nan=False)


def halves(*shape, scale=1):
    return (normal(*shape) * scale).astype(np.float16)


@pytest.mark.parametrize("target", TARGETS)
def test_a_norm_keeps_its_float32_casts(target):
    text = """(float16[4,64] x) => (float16[4,64] y) { a = Cast<to=1>(x)  s = Mul(a, a)
        m = ReduceMean<axes=[-1]>(s)  r = Sqrt(m)  q = Div(a, r)  y = Cast<to=10>(q) }"""
    model, x = parsed(13, text), halves(4, 64, scale=400)
    assert_close(*autotune.load_model(model, target, dtype="float16")(x), *by_onnx_runtime(model, x))


def test_a_small_factor_does_not_fold_into_float16_weights():
    w, factor, x = halves(32, 16, scale=0.01), np.float16(1e-4), halves(4, 32, scale=5000)
    model = parsed(13, "(float16[4,32] x) => (float16[4,16] y) { a = MatMul(x, w)  y = Mul(a, s) }", w=w, s=factor)
    assert_close(*by_the_definitions(model, [x]), x.astype(float) @ w.astype(float) * float(factor))
    assert {task.dtype for task in model_tasks(model).counts} == {"float16"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_mask_of_minus_1e9_survives(target):
    m, x = Model(x=(3, 4)), np.float16([[0, 0, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]])
    model = m.finish(m.Softmax(m.Mul("x", np.full(4, -1e9))))
    assert_close(*autotune.load_model(model, target, dtype="float16")(x), *by_onnx_runtime(model, x.astype("f4")))


def layer_norm(m, epsilon=1e-12):
    centred = m.Sub("x", m.ReduceMean("x", axes=[-1]))
    return m.Div(centred, m.Sqrt(m.Add(m.ReduceMean(m.Pow(centred, 2.0), axes=[-1]), epsilon)))


def rms_norm(m):
    return m.Mul("x", m.Reciprocal(m.Sqrt(m.Add(m.ReduceMean(m.Mul("x", "x"), axes=[-1]), m.CastLike(1e-12, "x")))))


def batch_norm(m, x, mean, variance):
    return m.BatchNormalization(x, np.ones(8), np.zeros(8), mean * np.ones(8), variance * np.ones(8), epsilon=1e-20)


def distance(m):
    difference = m.Sub(m.conv("x", 8, 8), m.conv("x", 8, 8))
    return m.Sqrt(m.ReduceSum(m.Mul(difference, difference), [1]))


WEIGHTS, ROWS = normal(8, 8, 1, 1) / 3, np.float32([0, -1e9, 0, 0]).reshape(4, 1)
AT_RISK = {  # and the size of the input
    "large squares": (layer_norm, 400),
    "small squares": (layer_norm, 1e-4),
    "an epsilon": (rms_norm, 1e-6),
    "squares of a difference": (distance, 400),
    "pooled squares": (lambda m: m.Sqrt(m.AveragePool(m.Mul("x", "x"), kernel_shape=[2, 2])), 400),
    "a clipped length": (lambda m: m.Div(y := m.Relu("x"), m.Clip(m.ReduceL2(y, axes=[-1]), 1e-12)), 1),
    "exponentials": (lambda m: m.Log(m.ReduceSum(m.Exp("x"), [1])), 10),
    "a long sum": (lambda m: m.Div(m.ReduceSum(m.Abs("x")), 128.0), 1000),
    "a row that is all masked": (lambda m: m.Softmax(m.Add("x", ROWS)), 1),
    "a mask as a residual": (lambda m: m.Softmax(m.Add(m.MatMul("x", "x"), m.Mul(m.Abs("x"), -1e9))), 1),
    "squares of bounded values": (lambda m: m.Sqrt(m.ReduceSum(m.Pow(m.Tanh("x"), 2.0), [1])), 1e-4),
    "a mask as a bias": (lambda m: m.Softmax(m.Add(m.conv("x", 8, 8), -1e9), axis=1), 1),
    "a mask as padding": (lambda m: m.Mul(m.Pad("x", [0, 0, 0, 1] * 2, -1e9), 1e-9), 1),
    "a mean far from zero": (lambda m: batch_norm(m, m.Add(m.Mul("x", 0.0), 1001.0), 1000, 3), 1),
    "a small variance": (lambda m: batch_norm(m, "x", 0, 1e-12), 1e-4),
    "a large variance, folded": (lambda m: batch_norm(m, m.Conv("x", WEIGHTS * 100), 0, 1e16), 1e4),
    "a small variance, folded": (lambda m: batch_norm(m, m.Conv("x", WEIGHTS), 0, 1e-12), 1e-4),
    "a large factor": (lambda m: m.Mul(m.Conv("x", WEIGHTS), 1e6), 1e-3),
    "small weights": (lambda m: m.Conv("x", WEIGHTS * 1e-7), 1e4),
}


@pytest.mark.parametrize("case", AT_RISK)
def test_what_is_out_of_range_stays_in_float32(case):
    (make, scale), m = AT_RISK[case], Model(x=(1, 8, 4, 4))
    model, x = m.finish(make(m)), halves(1, 8, 4, 4, scale=scale)
    assert_close(*by_the_definitions(model, [x], "float16"), *by_onnx_runtime(model, x.astype("f4")))


def test_a_norm_of_float16_constants():
    text = "(float16[8] x) => (float16[8] y) { s = Mul(w, w)  t = ReduceSum(s)  r = Sqrt(t)  y = Mul(x, r) }"
    w, x = halves(8, scale=400), halves(8)
    assert_close(*by_the_definitions(parsed(13, text, w=w), [x]), x * np.linalg.norm(w.astype(float)))


def switched_off_channels():
    m = Model(x=(1, 8, 4, 4))
    return m.finish(m.BatchNormalization(m.conv("x", 8, 8), np.geomspace(1e-9, 1, 8), *np.ones((3, 8))))


def ordinary_masks():
    m = Model(x=(4, 4), kept=(1, 4))
    causal, padding = np.triu(np.full((4, 4), -1e9), 1), m.Mul(m.Sub(1.0, "kept"), -1e4)
    return m.finish(m.Softmax(m.Add("x", causal)), m.Softmax(m.Add("x", padding)))


@pytest.mark.parametrize("make", [*MODELS, switched_off_channels, ordinary_masks])
def test_ordinary_models_have_the_same_workloads_in_float16(make):
    half, single = (model_tasks(make(), dtype=dtype).counts for dtype in ("float16", "float32"))
    assert [str(task).replace(",dtype=float16", "").replace("/float16:", "/float32:") for task in half] == list(
        map(str, single)
    )
    assert {task.dtype for task in half} == {"float16"}


ACTIVATIONS = [
    *((op.lower(), op, {}) for op in ("Relu", "Sigmoid", "HardSwish", "Gelu", "Softplus", "Mish", "Tanh", "Erf")),
    *(("elu", "Elu", {}), ("elu", "Celu", {}), ("selu", "Selu", {}), ("silu", "Swish", {}), ("leaky", "LeakyRelu", {})),
    ("gelu_tanh", "Gelu", {"approximate": "tanh"}),
]


@pytest.mark.parametrize("target", TARGETS)
def test_activations_from_the_smallest_floats_to_the_largest(target):
    """Each on its own, and on a constant."""
    m = Model(24, x=EVERY_SIZE.shape)
    results = [getattr(m, op)(given, **settings) for _, op, settings in ACTIVATIONS for given in ("x", EVERY_SIZE)]
    got = autotune.load_model(m.finish(m.Concat(*results, axis=0)), target)(EVERY_SIZE)[0]
    for (name, _, _), both in zip(ACTIVATIONS, got.reshape(len(ACTIVATIONS), 2, -1), strict=True):
        for each in both:
            assert_exact(name, each)


SPELLED_OUT = {
    "gelu": lambda m, y: m.Mul(m.Mul(y, m.Add(m.Erf(m.Div(y, 2**0.5)), 1.0)), 0.5),
    "silu": lambda m, y: m.Mul(y, m.Sigmoid(y)),
    "hardswish": lambda m, y: m.Div(m.Mul(y, m.Clip(m.Add(y, 3.0), 0.0, 6.0)), 6.0),
}


def _inner(m, y):
    return m.Mul(m.Add(y, m.Mul(m.Pow(y, 3.0), 0.044715)), (2 / np.pi) ** 0.5)


ON_THEIR_OWN = [
    ("gelu", lambda m, y: m.Mul(m.Mul(y, 0.5), m.Add(m.Erf(m.Div(y, 2**0.5)), 1.0))),
    ("gelu", lambda m, y: m.Mul(m.Mul(y, 0.5), m.Sub(1.0, m.Erf(m.Div(y, -(2**0.5)))))),
    ("gelu", lambda m, y: m.Mul(y, m.Add(0.5, m.Mul(m.Erf(m.Div(y, 2**0.5)), 0.5)))),
    ("gelu_tanh", lambda m, y: m.Mul(m.Mul(y, 0.5), m.Add(1.0, m.Tanh(_inner(m, y))))),
    ("sigmoid", lambda m, y: m.Mul(m.Sub(m.Tanh(m.Mul(y, -0.5)), 1.0), -0.5)),
]


@pytest.mark.parametrize("target", TARGETS)
def test_one_plus_erf_or_tanh_keeps_its_digits_away_from_a_product(target):
    m = Model(x=EVERY_SIZE.shape)
    net = autotune.load_model(m.finish(*(spell(m, "x") for _, spell in ON_THEIR_OWN)), target)
    for (name, _), got in zip(ON_THEIR_OWN, net(EVERY_SIZE), strict=True):
        assert_exact(name, got)


@pytest.mark.parametrize("target", TARGETS)
def test_an_epilogue_is_exact_where_its_spelling_would_cancel_or_overflow(target):
    m = Model(x=(EVERY_SIZE.size, 1))
    net = autotune.load_model(m.finish(*(f(m, m.MatMul("x", np.ones((1, 1)))) for f in SPELLED_OUT.values())), target)
    for name, got in zip(SPELLED_OUT, net(EVERY_SIZE[:, None]), strict=True):
        assert_exact(name, got)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs keep their subnormals")
def test_a_cpu_flushes_a_subnormal_tail_only_between_products():
    x, one, large = np.array([[-13.5], [-12.5], [1]], "float32"), np.ones((1, 1)), np.full((1, 1), 2.0**100)
    m = Model(20, x=x.shape)
    hidden, shown, added = (m.Gelu(m.MatMul("x", one)) for _ in range(3))
    model = m.finish(m.MatMul(hidden, large), m.MatMul(shown, large), m.Add(m.MatMul("x", 0 * one), added), shown)
    flushed, kept, residual, tail = autotune.load_model(model, CPU)(x)
    want = EXACT["gelu"](x.astype(float))
    assert 0 < -want[0] < np.finfo("float32").tiny and flushed[0] == 0
    for got in (kept / 2.0**100, residual, tail):  # which also shows that the threads' mode was put back
        np.testing.assert_allclose(got, want, rtol=1e-3)
    np.testing.assert_allclose(flushed[1:] / 2.0**100, want[1:], rtol=1e-4)
