"""`autotune.quantized` in `ops.dense` and `ops.conv2d`, against NumPy."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pyopencl.array
import pytest
from helpers import CPU, assert_right, normal, numpy_conv, numpy_dense
from quantized_cases import FLOAT8, codes, weight

import autotune
from autotune import Task, WorkloadError, ops
from autotune.runtime.targets import open_device, resolve

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


@pytest.mark.parametrize(
    ("dtype", "x_dtype", "group", "zeros"),
    [
        ("uint4", "bfloat16", 32, True),
        ("int4", "float32", 20, False),
        ("uint8", "float16", None, True),
        (FLOAT8, "float32", 16, False),
    ],
)
def test_a_weight_is_decoded(dtype, x_dtype, group, zeros):
    (w, decoded), x, bias = (
        weight(dtype, 19, 75, group=group, zeros=zeros),
        normal(2, 3, 75, dtype=x_dtype),
        normal(19, dtype=x_dtype),
    )
    y = ops.dense(x, w, bias, target=CPU)
    assert y.dtype == x.dtype
    assert_right(y, numpy_dense(x, decoded) + bias.astype(np.float64), x_dtype)


def test_whole_numbers_sum_exactly():
    """In float32, the ones would be lost beside the large terms that then cancel."""
    x = np.repeat(np.int8([[127, 1, -127]]), 3000, 1)
    values = np.repeat(np.int8([[127, 1, 127]]), 3000, 1)
    assert ops.dense(x, autotune.quantized(values, [1.0]), target=CPU).tolist() == [[3000.0]]


def test_a_zero_point_leaves_the_padding_zero_and_the_epilogue_quantizes():
    (w, decoded), x, residual = weight("int8", 6, 3, 3, 5), codes("uint8", 2, 5, 4, 5), codes("uint8", 2, 5, 4, 6)
    scaling = {"x_scale": 0.02, "x_zero": 100, "residual_scale": 0.01, "residual_zero": 7, "out_scale": 0.03}
    y = ops.conv2d(x, w, pad=1, residual=residual, post="relu", out_zero=9, **scaling, target=CPU)
    want = np.maximum(numpy_conv((x - 100.0) * 0.02, decoded, pad=(1,) * 4) + (residual - 7.0) * 0.01, 0) / 0.03 + 9
    assert y.dtype == np.uint8
    assert np.abs(y - want.clip(0, 255)).max() < 0.5001


def test_codes_round_to_even_and_saturate():
    x = np.float32([[0.5], [1.5], [2.5], [-2.5], [127.5], [-1e30], [np.inf], [np.nan]])
    y = ops.dense(x, np.ones((1, 1), "float32"), out_dtype="int8", out_scale=1, target=CPU)
    assert y.ravel().tolist() == [0, 2, 2, -2, 127, -128, 127, 0]


@pytest.mark.parametrize(("scale", "x"), [(1e-40, [0, 1e-30, -1]), (5e-39, [0, 2e-38, -1]), (3e38, [0, 3e38, -2e38])])
def test_scales_at_the_ends_of_float32(scale, x):
    x, scaling = np.float32(x)[:, None], {"out_dtype": "uint8", "out_scale": np.float32([scale]), "out_zero": 9}
    y = ops.dense(x, np.ones((1, 1), "float32"), **scaling, target=CPU)
    np.testing.assert_array_equal(y, (np.rint(x / np.float64(scale)) + 9).clip(0, 255))


def test_the_calls_make_the_listed_workloads():
    listed = (Path(__file__).parents[1] / "benchmarks/workloads/quantized.txt").read_text().splitlines()
    assert all(str(Task.parse(line)) == line for line in listed if not line.startswith("#"))
    (w4, _), (w8, decoded) = weight("uint4", 8, 256, group=128, zeros=True), weight(FLOAT8, 8, 256)
    x8, scales = codes(FLOAT8, 3, 256), np.float32([0.01, 0.02, 0.03])
    with autotune.collect() as tasks:
        ops.dense(normal(3, 256, dtype="bfloat16"), w4, target=CPU)
        y = ops.dense(x8, w8, x_scale=scales, out_dtype="bfloat16", target=CPU)
    assert list(map(str, tasks)) == [
        "dense:m=3,n=8,k=256,dtype=bfloat16,weight_dtype=uint4,group=128",
        f"dense:m=3,n=8,k=256,dtype=bfloat16,input_dtype={FLOAT8},weight_dtype={FLOAT8}",
    ]
    assert_right(y, numpy_dense(x8, decoded) * scales[:, None], "bfloat16")


def test_a_range_takes_one_packed_weight_and_the_device_keeps_no_other():
    (w, decoded), queue = weight("uint4", 32, 128, group=32, zeros=True), open_device(resolve(CPU)).stream
    kernel = autotune.build("dense:m=1..40,n=32,k=128,weight_dtype=uint4,group=32", CPU)
    for m in (1, 7, 40):
        x = normal(m, 128)
        assert_right(kernel(pyopencl.array.to_device(queue, x), w).get(), numpy_dense(x, decoded))
    gc.collect()
    [layout] = w._parts[0]._layouts.values()
    assert sum(store.nbytes for store in layout.stores) == w.nbytes + 4 * 32  # and a factor for each row
    assert not any(part._stores for part in w._parts)
    assert_right(kernel(x=x, w=pickle.loads(pickle.dumps(w))), numpy_dense(x, decoded))
    with pytest.raises(WorkloadError, match="does not take <int4 weight"):
        kernel(x, weight("int4", 32, 128, group=32)[0])


@pytest.mark.parametrize(
    ("workload", "x", "w"),
    [
        ("dense:m=3,n=6,k=20", (3, 20), (6, 19)),
        ("conv2d:n=1,h=3,w=4,ci=5,co=6,kernel=1x4", (1, 3, 4, 5), (6, 4, 1, 5)),
    ],
)
def test_four_bit_rows_of_another_shape_are_refused_though_their_bytes_fit(workload, x, w):
    w = autotune.quantized(np.ones(w, "int8"), np.ones((6, 1, 1, 1)[: len(w)]), dtype="int4")
    with pytest.raises(WorkloadError, match="takes a weight whose rows have shape"):
        autotune.build(f"{workload},weight_dtype=int4", CPU)(normal(*x), w)


VALUES, SCALES = np.ones((4, 10), "uint8"), np.ones(4, "float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((VALUES * 16, SCALES, None, "uint4"), r"values\[0, 0\] is 16, which is not a value of uint4"),
        ((VALUES * 200, SCALES, None, "int8"), "200, which is not a value of int8"),
        ((-VALUES.astype(int), SCALES, None, "uint8"), "-1, which is not a value of uint8"),
        ((VALUES * 0.5, SCALES, None, "int4"), "0.5, which is not a value of int4"),
        ((VALUES * 17, SCALES, None, FLOAT8), "17, which is not a value of float8"),
        ((VALUES * np.nan, SCALES, None, FLOAT8), "nan, which is not a value"),
        ((VALUES.astype("int32"), SCALES), "values are int32, so give their dtype"),
        ((VALUES, SCALES, None, "int3"), "bad dtype 'int3'"),
        (([[1, 2], [3]], 1.0), "values is no array"),
        ((VALUES[0], SCALES), r"must be w\[n, k\]"),
        ((VALUES, np.ones((2, 4))), r"\(4,\) or \(4, groups\) is needed: transpose it"),
        ((VALUES, np.ones((4, 3))), "do not divide k=10"),
        ((VALUES, np.ones((4, 2)), None, None, 4), "k=10 has 3 groups of 4, but scales has 2"),
        ((VALUES, np.ones((4, 2)), np.ones((4, 5))), "zeros has 5 groups"),
        ((VALUES, SCALES, None, None, 0), "positive whole number"),
        ((VALUES, SCALES * np.inf), "scales must be finite"),
        ((VALUES, SCALES, SCALES, FLOAT8), "has no zeros"),
        ((VALUES.reshape(4, 1, 1, 10), np.ones((4, 2))), "a scale for each of its 4 output channels"),
    ],
)
def test_a_bad_weight_is_refused(arguments, message):
    with pytest.raises(WorkloadError, match=message):
        autotune.quantized(*arguments)


@pytest.mark.parametrize(
    ("x_dtype", "keywords", "message"),
    [
        ("int8", {"x_scale": np.ones(3, "float32")}, r"x_scale has shape \(3,\), but one number or \(2,\)"),
        ("int8", {"x_scale": np.ones(2)}, "x_scale is float64"),
        ("int8", {"x_scale": np.ones(2, "float32"), "x_zero": 3}, "both"),
        ("int8", {"x_zero": 128}, "128, which is not a value of int8"),
        ("int8", {"out_dtype": "int8"}, "needs out_scale"),
        ("int8", {"out_scale": 0.0}, "finite and not zero"),
        ("int8", {"x_scale": 1e-50}, "finite and not zero"),
        ("int8", {"out_scale": 1e-40}, "whose reciprocal overflows"),
        ("int8", {"out_dtype": "int32"}, "bad dtype"),
        ("int8", {"w": np.ones((4, 10), "int8"), "x_scale": 1.0}, "made by autotune.quantized"),
        ("float32", {"x_scale": 1.0}, "x has no such codes"),
        ("float16", {"bias": SCALES}, "bias is float32, but with these arrays it must be float16"),
        ("int32", {}, "x is int32"),
    ],
)
def test_a_bad_call_is_refused(x_dtype, keywords, message):
    with pytest.raises(WorkloadError, match=message):
        ops.dense(
            np.ones((2, 10), x_dtype), **{"w": autotune.quantized(VALUES, SCALES, dtype="int8")} | keywords, target=CPU
        )


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("dense:m=1,n=1,k=8,group=4", "group needs a weight_dtype"),
        ("dense:m=1,n=1,k=8,input_dtype=int8", "needs a quantized weight"),
        (f"dense:m=1,n=1,k=8,weight_dtype={FLOAT8},zeros=true", "whole numbers"),
        ("dense:m=1,n=1,k=8,weight_dtype=int8,precision=tf32", "one float type"),
        ("conv2d:n=1,h=1,w=1,ci=8,co=1,kernel=1,weight_dtype=int8,group=4", "each output channel"),
        ("batch_matmul:b=1,m=1,n=1,k=8,weight_dtype=int8", "no key 'weight_dtype'"),
    ],
)
def test_a_bad_workload_is_refused(workload, message):
    with pytest.raises(WorkloadError, match=message):
        Task.parse(workload)
