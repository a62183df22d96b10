"""A node is read by its own opset's rules, while the model runs and on constants alike, or else it is refused."""

import numpy as np
import pytest
from helpers import assert_right, normal
from onnx_models import Model, by_onnx_runtime, by_the_definitions

import autotune

X = normal(1, 3, 2, 3)
SLOPES, STATISTICS = np.float32([0.1, 0.5, 0.9]), np.ones((4, 3))
on_both = pytest.mark.parametrize("given", ["x", X], ids=["running", "constant"])


def result(opset, make, given):
    m = Model(opset, x=X.shape)
    model = m.finish(make(m, given))
    return model, by_the_definitions(model, [X])[0]


AS_ONNX_RUNTIME = {
    "unordered axes": (11, lambda m, x: m.Unsqueeze(x, axes=[2, 0])),
    "negative axes": (11, lambda m, x: m.Squeeze(m.Unsqueeze(x, axes=[-1, -3]), axes=[-1, 0])),
    "a scalar axis to add": (13, lambda m, x: m.Unsqueeze(x, 0)),
    "a length that float32 rounds down": (13, lambda m, x: m.Resize(x, "", [1, 1, 1, 1.99999], mode="linear")),
    "a scale that changes no length": (13, lambda m, x: m.Resize(x, "", [1, 1, 1, 1.3], mode="linear")),
    "fewer indices than elements": (13, lambda m, x: m.GatherElements(x, np.int64([[[[-1, 0]]]]), axis=-1)),
    "a global pool of sequences": (13, lambda m, x: m.GlobalMaxPool(m.Reshape(x, [1, 3, 6]))),
}


@on_both
@pytest.mark.parametrize("case", AS_ONNX_RUNTIME)
def test_as_onnx_runtime(case, given):
    model, got = result(*AS_ONNX_RUNTIME[case], given)
    assert_right(got, by_onnx_runtime(model, X)[0])


BY_HAND = {  # ONNX Runtime starts at opset 7
    "a slope for each channel": (6, lambda m, x: m.PRelu(x, SLOPES), np.maximum(X, X * SLOPES[:, None, None])),
    "broadcasting from an axis": (6, lambda m, x: m.Sub(x, SLOPES, broadcast=1, axis=1), X - SLOPES[:, None, None]),
    "a shape as an attribute": (1, lambda m, x: m.Reshape(x, shape=[0, -1]), X.reshape(1, -1)),
    "dropout in a test": (6, lambda m, x: m.Dropout(x, is_test=1), X),
    "a scalar axis to reduce": (13, lambda m, x: m.ReduceSum(x, 0), X),
}


@on_both
@pytest.mark.parametrize("case", BY_HAND)
def test_by_hand(case, given):
    opset, make, want = BY_HAND[case]
    assert_right(result(opset, make, given)[1], want)


REFUSED = [
    (9, lambda m, x: m.BatchNormalization(x, *STATISTICS, outputs=5)[0], "in training mode"),
    (6, lambda m, x: m.BatchNormalization(x, *STATISTICS), "in training mode"),
    (6, lambda m, x: m.Dropout(x), "in training mode"),
    (13, lambda m, x: m.Dropout(x, 0.5, True), "in training mode"),
    (1, lambda m, x: m.Upsample(x, height_scale=2.0, width_scale=2.0), "of opset 1"),
    (
        13,
        lambda m, x: m.Resize(x, np.full(8, 0.5), np.ones(4), coordinate_transformation_mode="tf_crop_and_resize"),
        "with tf_crop_and_resize",
    ),
]


@on_both
@pytest.mark.parametrize(("opset", "make", "message"), REFUSED)
def test_refused(opset, make, message, given):
    with pytest.raises(autotune.WorkloadError, match=f"not supported.*{message}"):
        result(opset, make, given)


@pytest.mark.parametrize("opset", [10, 13])
def test_dequantizing_a_constant(opset):
    codes = np.int8([-99, 0, 7])
    _, got = result(opset, lambda m, x: m.Mul(x, m.DequantizeLinear(codes, 0.02)), "x")
    assert_right(got, X * codes * 0.02)


def test_an_output_that_is_left_out_shifts_no_other():
    m = Model(14, x=X.shape)
    _, state, _ = m.LSTM(normal(2, 1, 2), normal(1, 12, 2), normal(1, 12, 3), hidden_size=3, outputs=3)
    m.nodes[-1].output[0] = ""
    model = m.finish(m.Add("x", state))
    assert_right(*by_the_definitions(model, [X]), *by_onnx_runtime(model, X))


def test_an_operator_that_only_folds_is_refused_by_name():
    with pytest.raises(autotune.WorkloadError, match="not supported: DFT "):
        result(17, lambda m, x: m.DFT(x), "x")


@pytest.mark.parametrize(("opset", "axis"), [(17, 1), (20, 2)])
def test_the_dft_of_a_constant_takes_its_opsets_axis(opset, axis):
    signal = normal(2, 5, 4, 1)
    want = np.fft.fft(signal, axis=axis)
    assert_right(result(opset, lambda m, x: m.DFT(x), signal)[1], np.concatenate([want.real, want.imag], -1))


@pytest.mark.parametrize("spread", [0, 1])
def test_normalising_a_constant_far_from_zero(spread):
    x = np.tile(X, (1, 1, 3, 3)) * spread + np.float32(1000.1)
    centred = x - x.mean((0, 2, 3), float, keepdims=True)
    want = centred / (centred.std((0, 2, 3), keepdims=True) + 1e-9)
    np.testing.assert_allclose(result(13, lambda m, x: m.MeanVarianceNormalization(x), x)[1], want, atol=1e-5)


def test_a_constants_groups_are_not_normalised_by_the_evaluator():
    """Its formula subtracts squares, and would cancel far from zero."""
    x, slopes = X + np.float32(1000), np.reshape(SLOPES, (3, 1, 1))
    centred = x - x.mean((2, 3), float, keepdims=True)
    want = centred / np.sqrt(centred.var((2, 3), keepdims=True) + 1e-5) * slopes + slopes
    assert_right(result(21, lambda m, x: m.GroupNormalization(x, SLOPES, SLOPES, num_groups=3), x)[1], want)
