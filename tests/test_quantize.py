"""`ops.quantize` against NumPy, and the rows stage that also writes statistics."""

import numpy as np
import pytest
from cuda_emulator import COMPILER, emulated_failures
from helpers import CPU, H100, cpu_info, failures, normal, random_configs, space_of
from quantized_cases import FLOAT8, weight

import autotune
from autotune import WorkloadError, ops
from autotune.operators.quantization import LIMITS
from autotune.schedule.sketch.derive import sketches
from autotune.spec.dtypes import numpy_dtype

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")

LAYER_NORM = "quantize:m=5,k=203,input_dtype=float16,norm=layer,weight=true,bias=true"


def assert_nearest(codes, scales, want):
    """Half a step: that of an eight-bit float is an eighth of its value."""
    exact = want / np.asarray(scales, np.float64)[..., None]
    step = np.maximum(np.abs(exact) / 8, 2.0**-9) if codes.dtype.name == FLOAT8 else 1
    assert (np.abs(codes.astype(np.float64) - exact) <= 0.5001 * step).all()


@pytest.mark.parametrize(("dtype", "source", "norm"), [("int8", "bfloat16", "layer"), (FLOAT8, "float32", "rms")])
def test_each_row_fills_the_codes_after_its_norm(dtype, source, norm):
    x, gain, bias = (normal(*shape, dtype=source, seed=n) for n, shape in enumerate([(2, 3, 20), (20,), (20,)]))
    codes, scales = ops.quantize(x, dtype, norm=norm, weight=gain, bias=bias, eps=0.1, target=CPU)
    x, gain, bias = (each.astype(np.float64) for each in (x, gain, bias))
    x -= x.mean(-1, keepdims=True) * (norm == "layer")
    want = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gain + bias
    assert (codes.dtype, scales.dtype) == (numpy_dtype(dtype), np.float32)
    np.testing.assert_allclose(scales, np.abs(want).max(-1) / LIMITS[dtype][1], rtol=1e-5)
    assert_nearest(codes, scales, want)


@pytest.mark.parametrize("dtype", ["int8", FLOAT8])
def test_zeros_stay_zeros_and_what_is_not_finite_reaches_the_product(dtype):
    x = normal(6, 16)
    x[0], x[1], x[2, 15], x[3, 0], x[4, 7] = 0, 1e-44, np.nan, np.inf, -np.inf
    codes, scales = ops.quantize(x, dtype, target=CPU)
    y = ops.dense(codes, weight(dtype, 8, 16)[0], x_scale=scales, target=CPU)
    assert not codes[0].astype(float).any()
    assert not y[0].any()
    assert np.isfinite(y).sum(1).tolist() == [8, 8, 0, 0, 0, 8]
    assert_nearest(codes[5], scales[5], x[5])


def test_a_fixed_scale_rounds_to_even_saturates_and_is_returned():
    x, scale = np.float32([0.25, 0.75, -1.25, -60, 100]), np.float32([0.5])
    for given, zero in ((0.5, 100), (scale, np.uint8([100]))):
        codes, returned = ops.quantize(x, "uint8", given, zero, target=CPU)
        assert codes.tolist() == [100, 102, 98, 0, 255]
        assert returned is given


@pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
@pytest.mark.parametrize("keys", ["", ",zero=true"])
def test_cuda_divides_exactly_before_it_rounds(keys):
    """By an approximate division, ONNX's own example of -2.5 at a scale of 5 / 255 gets the wrong code."""
    default = space_of(f"quantize:m=4,k=64,dtype=int8,scale=fixed{keys}", H100).default
    assert "div.rn.f32" in default.plan.program().run[0].source and emulated_failures([default]) == []


def test_new_numbers_of_rows_share_a_range(monkeypatch):
    for m in range(1, 5):
        ops.quantize(normal(m, 8), target=CPU)
    monkeypatch.delattr("autotune.ops.families.executor_for")  # so nothing can be compiled
    for shape in ((77, 8), (8,), (0, 3, 8)):
        codes, scales = ops.quantize(x := normal(*shape), target=CPU)
        assert (codes.shape, scales.shape) == (shape, shape[:-1])
        assert_nearest(codes, scales, x)


@pytest.mark.parametrize(
    "keys", ["m=1,k=1", "m=1,k=65536,norm=rms", "m=1..9,k=7", "m=1,k=65536,scale=fixed,norm=layer"]
)
def test_it_is_always_one_kernel(keys):
    assert {len(each.plan.stages) for each in random_configs(f"quantize:{keys}", H100, None, 8)} == {1}


@pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
def test_its_cuda_kernel_is_right_with_several_warps_to_a_row():
    space = space_of(f"{LAYER_NORM},dtype={FLOAT8}", H100, team=64, threads=128, vector=2, held=True)
    assert emulated_failures([space.default]) == []


@autotune.workload
def softmax_and_its_sum(b: int, m: int, k: int):
    x, c = autotune.tensor("x", (b, m, k)), autotune.axis(k)
    peak = autotune.compute((b, m), lambda i, j: autotune.max(x[i, j, c], c), name="peak")
    total = autotune.compute((b, m), lambda i, j: autotune.sum(autotune.exp(x[i, j, c] - peak[i, j]), c), name="total")
    y = autotune.compute((b, m, k), lambda i, j, n: autotune.exp(x[i, j, n] - peak[i, j]) / total[i, j], name="y")
    return y, autotune.compute((m, b), lambda j, i: peak[i, j] + autotune.log(total[i, j]), name="lse")


def test_a_definition_gains_one_kernel_for_its_statistics_after_its_other_sketches():
    task = softmax_and_its_sum(2, 3, 70)
    *earlier, last = (each.name for each in sketches(task, H100))
    assert last == "sketch.rows.fused"
    assert len(earlier) > 1
    assert not any("fused" in name for name in earlier)


def test_the_check_passes_right_statistics_and_not_wrong_ones():
    right = space_of(softmax_and_its_sum(2, 3, 70), cpu_info(), "fused", vector=2).default
    wrong = space_of("quantize:m=2,k=8,norm=rms,eps=0.001", cpu_info()).default
    wrong.plan.definition = autotune.Task.parse("quantize:m=2,k=8,norm=rms").definition
    [failure] = failures([right, wrong], CPU)
    assert failure.startswith("quantize")
    assert "wrong_result" in failure


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x": np.ones((2, 4))}, "x is float64"),
        ({"x": np.ones((2, 0), "float32")}, "with elements in its rows"),
        ({"x": None}, "must be an array"),
        ({"dtype": "int4"}, "bad dtype"),
        ({"dtype": "uint8"}, "needs a fixed scale"),
        ({"zero": 1}, "zero needs a fixed scale"),
        ({"scale": 0.0}, "finite and not zero"),
        ({"scale": 1.0, "zero": 128}, "not a value of int8"),
        ({"scale": 1.0, "zero": 0, "dtype": FLOAT8}, "zero needs a dtype of int8"),
        ({"scale": np.ones(2, "float32")}, "one number is needed"),
        ({"scale": np.ones(1)}, "scale is float64"),
        ({"weight": np.ones(4, "float32")}, "weight needs a norm"),
        ({"norm": "batch"}, "for norm"),
        ({"norm": ["rms"]}, "neither a number nor a string"),
        ({"norm": "rms", "eps": -1}, "must not be negative"),
        ({"norm": "rms", "weight": np.ones(3, "float32")}, r"weight has shape \(3,\)"),
        ({"norm": "layer", "bias": np.ones(4, "float16")}, "cast them to one type"),
    ],
)
def test_a_bad_call_is_refused(keywords, message):
    with pytest.raises(WorkloadError, match=message):
        ops.quantize(**{"x": np.ones((2, 4), "float32")} | keywords, target=CPU)
