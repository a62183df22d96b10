"""Small quantized models against ONNX Runtime, and the workloads that they come to."""

import logging
import tracemalloc
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import CPU, assert_right, cpu_info, normal, record_of, space_of
from onnx import helper
from onnx_models import Model, attention, by_the_definitions, detector, segmenter
from onnxruntime import quantization

import autotune
from autotune import WorkloadError
from autotune.logs.files import write_log
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import read_model
from autotune.networks.patterns.logged import logged_apart

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")

MICROSOFT = {"domain": "com.microsoft"}
U8, I8 = np.uint8, np.int8


def finished(m, *outputs, dtype="float32"):
    model = m.finish(*outputs)
    model.ir_version = 10
    model.opset_import[1].CopyFrom(helper.make_opsetid("com.microsoft", 1))
    for each in model.graph.output:
        each.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


def expected(model, *inputs):
    """Unfused, since its fused eight-bit kernels saturate on some CPUs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = onnxruntime.GraphOptimizationLevel(0), 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})


def steps_of(model, shapes=None, dtype=None):
    (reading := read_model(model, shapes, dtype)).require_complete()
    fuse(reading.graph)
    return lower(reading.graph)


def checked(model, *inputs):
    """Its workloads, if they give what ONNX Runtime does."""
    for got, want in zip(by_the_definitions(model, inputs), expected(model, *inputs), strict=True):
        assert got.dtype == want.dtype
        assert_right(got, want) if want.dtype.kind == "f" else np.testing.assert_array_equal(got, want)
    return [str(step.task) for step in steps_of(model).steps]


def ops_in(workloads):
    return [each.partition(":")[0] for each in workloads]


def codes(dtype, *shape, bits=7):
    """Seven bits cannot saturate the pairs of products that ONNX Runtime sums in 16."""
    low = 0 if "uint" in np.dtype(dtype).name else -(1 << bits - 1)
    return np.random.default_rng(1).integers(low, low + (1 << bits), shape).astype(dtype)


def scales(*shape):
    return np.random.default_rng(2).uniform(0.005, 0.02, shape).astype(np.float32)


def rounded(m, x, scale=0.031, zero=U8(120)):  # noqa: B008
    return m.DequantizeLinear(m.QuantizeLinear(x, scale, zero), scale, zero)


def quantized(model, folder, inputs=None, **options):
    """By ONNX Runtime's tools: static where there are inputs to calibrate on."""

    class Calibration(quantization.CalibrationDataReader):
        left = iter([{model.graph.input[0].name: inputs}])

        def get_next(self):
            return next(self.left, None)

    del model.opset_import[1:]
    onnx.save(model, folder / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        if inputs is None:
            quantization.quantize_dynamic(folder / "float.onnx", folder / "codes.onnx", reduce_range=True, **options)
        else:
            paths = folder / "float.onnx", folder / "codes.onnx"
            quantization.quantize_static(*paths, Calibration(), reduce_range=True, **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(folder / "codes.onnx")


def resnet(batch=2):
    m = Model(image=(batch, 3, 8, 8))
    x = m.MaxPool(m.Relu(m.conv("image", 3, 8, 3)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        x = m.Relu(m.Add(m.conv(m.Relu(m.conv(x, 8, 8, 3)), 8, 8, 3), x))
    return m.finish(m.Gemm(m.Flatten(m.GlobalAveragePool(x)), m.rng.normal(size=(5, 8)), np.ones(5), transB=1))


def encoder(shape=(2, 5, 16)):
    m = Model(x=shape)
    y = m.Gelu(m.Add(m.MatMul("x", m.rng.normal(size=(16, 24)) / 4), m.rng.normal(size=24)))
    m.opset = 20
    return m.finish(m.Add(m.Add(m.MatMul(y, m.rng.normal(size=(24, 16)) / 5), m.rng.normal(size=16)), "x"))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("per_channel", "dtype", "symmetric"), [(False, "QUInt8", False), (True, "QInt8", False), (True, "QInt8", True)]
)
def test_a_resnet_runs_on_codes(tmp_path, form, per_channel, dtype, symmetric):
    """With symmetric codes, each ReLU stays, between conversions of its own."""
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[dtype]}
    options["extra_options"], image = {"ActivationSymmetric": symmetric}, normal(2, 3, 8, 8)
    workloads = checked(quantized(resnet(), tmp_path, image, per_channel=per_channel, **options), image)
    assert ops_in(workloads) == ["net.compute", "conv2d", "net.compute", *["conv2d"] * 4, "net.compute", "dense"]
    assert all(f"dtype={dtype[1:].lower()}" in each for each in workloads[:-1])
    assert workloads[3:5] == workloads[5:7] and f"qdq={dtype[1:].lower()},bias=true,residual=add" in workloads[4]


def test_the_parts_run_where_only_they_are_logged(tmp_path):
    model, device = quantized(resnet(), tmp_path, normal(2, 3, 8, 8)), cpu_info()
    matches = fuse(read_model(model).graph)
    fuse(parts := read_model(model).graph, apart=matches)
    tasks = [step.task for step in lower(parts).steps]
    assert len(tasks) == 12 and not any("qdq" in str(task) for task in tasks)
    write_log(
        tmp_path / "parts.log", [record_of(task, space_of(task, device).default) for task in set(map(str, tasks))]
    )
    with autotune.apply_best(tmp_path / "parts.log"):
        assert logged_apart(read_model(model).graph, True, device) == set(matches)
    assert fuse(read_model(model).graph, residuals=False) == matches[1:]


def layer(m, x, dtype=U8):
    w = m.DequantizeLinear(codes(I8, 8, 8), scales(8) / 3, axis=1)
    return rounded(m, m.Add(m.MatMul(x, w), normal(8)), 0.0173, dtype(101))


AFTER_CODES = {
    "activation": (lambda m, x, y: rounded(m, m.Sigmoid(y), 0.004), "qdq=uint8,bias=true,post=sigmoid", 3),
    "other codes": (lambda m, x, y: rounded(m, y, 0.0537913, I8(3)), "out_zero=true,qdq=uint8,bias=true", 3),
    "floats": (lambda m, x, y: m.Relu(m.Mul("x", y)), "qdq=uint8,bias=true,residual=mul,post=relu", 2),
    "softmax": (lambda m, x, y: m.Softmax(y), "x_zero=true,qdq=uint8,bias=true", 3),
    "two layers": (lambda m, x, y: rounded(m, m.Add(y, layer(m, x)), 0.0537913), "qdq=uint8,bias=true,residual=add", 4),
    "a residual to decode": (lambda m, x, y: m.Add(x, y), None, 3),
    "a residual of other codes": (lambda m, x, y: rounded(m, m.Add(x, y), 0.0537913, I8(3)), None, 3),
    "a second reader": (lambda m, x, y: m.Sub(rounded(m, m.Add(x, y), 0.0537913), y), None, 3),
    "a mean": (lambda m, x, y: m.ReduceMean(y), None, 3),
}


@pytest.mark.parametrize("name", AFTER_CODES)
def test_a_product_decodes_its_own_codes_where_that_saves_a_kernel(name):
    (rest, keys, steps), m = AFTER_CODES[name], Model(x=(40, 8))
    x = rounded(m, "x")
    workloads = checked(finished(m, rest(m, x, layer(m, x))), normal(40, 8))
    assert len(workloads) == steps
    assert [each.endswith(keys) for each in workloads if "qdq" in each] == [True] * bool(keys)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("make", [segmenter, detector, attention])
def test_other_models_keep_their_roundings(tmp_path, make, form):
    x = normal(*(each.dim_value for each in make().graph.input[0].type.tensor_type.shape.dim))
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    # Interpolating between codes lands on ties.
    excluded = [node.name for node in make().graph.node if node.op_type == "Resize" and make is segmenter]
    workloads = checked(quantized(make(), tmp_path, x, nodes_to_exclude=excluded, **options), x)
    assert any("weight_dtype=int8" in each for each in workloads)


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
def test_dynamic_scales_join_the_product(tmp_path, weights):
    model = quantized(encoder(), tmp_path, weight_type=quantization.QuantType[weights], per_channel=True)
    first, second = (each for each in checked(model, normal(2, 5, 16)) if not each.startswith("net.compute"))
    assert "input_dtype=uint8" in first and first.endswith("x_scale=one,x_zero=true,bias=true,act=gelu")
    assert second.endswith("bias=true,residual=add")
    assert len(steps_of(model).steps) == 8


def test_dynamic_convolutions(tmp_path):
    model = quantized(resnet(), tmp_path, weight_type=quantization.QuantType.QUInt8)
    assert Counter(ops_in(checked(model, normal(2, 3, 8, 8))))["conv2d"] == 5


@pytest.mark.parametrize("target", [CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ranges_in_float16_on_a_device(tmp_path, target):
    """The sums are beyond float16, and the scales below it."""
    m = Model(x=("n", 600))
    x, scale, zero = m.DynamicQuantizeLinear("x", outputs=3)
    sums = m.Cast(m.MatMulInteger(x, np.abs(codes(I8, 600, 8)), zero), to=onnx.TensorProto.FLOAT)
    model = finished(m, m.Mul(sums, m.Mul(scale, scales(8) / 1000)))
    network = autotune.load_model(model, target, {"x": ("1..4", 600)}, "float16")
    for rows in (1, 3):
        x = (normal(rows, 600, scale=0.1) + 0.2).astype(np.float16)
        assert_right(network(x)[0], expected(model, x.astype(np.float32))[0], "float16")


@pytest.mark.parametrize("target", [CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_codes_on_a_device(target):
    m = Model(x=("n", 4, 5, 5))
    x = rounded(m, "x")
    y = rounded(m, m.Conv(x, m.DequantizeLinear(codes(I8, 4, 4, 3, 3), scales(4), axis=0), pads=[1] * 4), 0.073)
    y = m.AveragePool(rounded(m, m.Relu(m.Add(x, y)), 0.0517, U8(0)), kernel_shape=[3, 3], pads=[1] * 4)
    model, x = finished(m, m.QuantizeLinear(y, 0.04173, U8(3)), dtype="uint8"), normal(2, 4, 5, 5)
    network = autotune.load_model(model, target, {"x": ("1..3", 4, 5, 5)})
    assert ops_in(map(str, network.tasks)) == ["net.compute", "conv2d", "net.compute"]
    np.testing.assert_array_equal(network(x)[0], expected(model, x)[0])


def test_whole_sums_are_exact():
    """They are beyond the whole numbers of float32."""
    m, w = Model(x=(2, 2001)), 255 - codes(U8, 2001, 3, bits=2)
    model, x = (
        finished(m, m.MatMulInteger(m.QuantizeLinear("x", 1.0), w, U8(1)), dtype="int32"),
        np.full((2, 2001), 254),
    )
    [got] = autotune.load_model(model, CPU)(x.astype(np.float32))
    np.testing.assert_array_equal(got, (x - 1) @ w)
    assert (got != got.astype(np.float32)).any()


def test_whole_convolutions_in_groups():
    m = Model(x=(2, 4, 5, 6))
    window = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
    y = m.ConvInteger(m.QuantizeLinear("x", 0.03, U8(99)), codes(U8, 6, 2, 3, 2), U8(99), U8(50), **window)
    checked(finished(m, y, dtype="int32"), normal(2, 4, 5, 6))


@pytest.mark.parametrize(
    ("dtype", "block", "zeros", "keys"),
    [
        (I8, 0, None, "weight_dtype=int8"),
        (U8, 0, 128, "weight_dtype=int8"),
        (U8, 0, 60, "weight_dtype=uint8,zeros=true"),
        (ml_dtypes.int4, 16, 0, "weight_dtype=int4,group=16"),
        (ml_dtypes.uint4, 16, 5, "weight_dtype=uint4,group=16"),
        (ml_dtypes.uint4, 16, None, "weight_dtype=uint4,group=16,zeros=false"),
        (ml_dtypes.float8_e4m3fn, 0, None, "weight_dtype=float8_e4m3fn"),
        (np.int16, 0, 7, "weight=constant"),
    ],
)
def test_weights_stay_codes(dtype, block, zeros, keys):
    m, scale = Model(21, x=(3, 41)), scales(6, 3) if block else scales(6)
    zero = [] if zeros is None else [np.full(scale.shape, zeros, dtype)]
    w = m.DequantizeLinear(codes(dtype, 6, 41, bits=4), scale, *zero, axis=int(bool(block)), block_size=block)
    y = m.Relu(m.Mul(m.Add(m.MatMul("x", m.Transpose(w)), scales(6) * 50), np.arange(6) - 2.5))
    assert checked(finished(m, y), normal(3, 41)) == [f"dense:m=3,n=6,k=41,{keys},bias=true,act=relu"]


def test_scales_along_the_sum_or_in_split_axes_are_decoded():
    m = Model(21, x=(3, 12))
    along_k = m.DequantizeLinear(codes(I8, 12, 12), scales(12), axis=0)
    split = m.Reshape(m.DequantizeLinear(codes(I8, 8, 9), scales(8), axis=0), [12, 6])
    workloads = checked(finished(m, m.MatMul(m.MatMul("x", along_k), split)), normal(3, 12))
    assert all(each.endswith("weight=constant") for each in workloads)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_a_residual_of_codes_joins_the_product(dtype):
    m = Model(x=(2, 4, 5, 5))
    x, w = rounded(m, "x", zero=dtype(9)), m.DequantizeLinear(codes(I8, 4, 4, 3, 3), scales(4), axis=0)
    y = m.Relu(m.Add(m.Conv(m.Pad(x, [0, 0, 1, 1] * 2), w), x))
    workloads = checked(finished(m, rounded(m, y, 0.057, dtype(0))), normal(2, 4, 5, 5))
    assert len(workloads) == 3 and workloads[1].endswith("x_zero=true,out_zero=true,residual=add,post=relu")


def test_weights_that_are_quantized_at_load_time_and_a_scale_for_each_row():
    m, rows = Model(13, x=(3, 8)), scales(3)
    x = m.DequantizeLinear(m.QuantizeLinear("x", rows, axis=0), rows, axis=0)
    y = m.Gemm(x, rounded(m, normal(5, 8), 0.03, I8(0)), normal(5), transB=1)
    [_, product] = checked(finished(m, y), normal(3, 8))
    assert product == "dense:m=3,n=5,k=8,input_dtype=uint8,weight_dtype=int8,bias=true"


def test_a_layer_in_float8():
    m, zero = Model(21, x=(2, 32)), np.zeros((), ml_dtypes.float8_e4m3fn)
    y = m.MatMul(rounded(m, "x", 0.01, zero), m.DequantizeLinear(codes(zero.dtype, 32, 8, bits=4), 0.1, zero))
    [_, product] = checked(finished(m, rounded(m, y, 0.1, zero)), normal(2, 32))
    assert (
        product == f"dense:m=2,n=8,k=32,input_dtype={zero.dtype},weight_dtype={zero.dtype},x_scale=one,qdq={zero.dtype}"
    )


def test_a_scale_with_no_reciprocal_stays_out_of_the_epilogue():
    m = Model(x=(3, 8))
    y = m.MatMul("x", m.DequantizeLinear(codes(I8, 8, 4), 2.0**-40))
    model = finished(m, m.QuantizeLinear(y, 2.0**-130, U8(100)), dtype="uint8")
    assert ops_in(checked(model, np.eye(3, 8, dtype=np.float32) * np.float32(2.0**-90))) == ["dense", "net.compute"]


def test_a_requantization_is_kept():
    m = Model(x=(3, 4, 5))
    y = rounded(m, m.Transpose(rounded(m, rounded(m, "x", 0.5), 0.31)), 0.31, U8(121))
    assert len(checked(finished(m, y), normal(3, 4, 5))) == 1


@pytest.mark.parametrize(("dtype", "scale"), [(np.int16, 5e-5), (np.uint16, 1e-4), (ml_dtypes.int4, 0.2)])
def test_codes_of_other_widths_saturate(dtype, scale):
    m = Model(21, x=(4, 10))
    assert len(checked(finished(m, rounded(m, "x", scale, np.array(3, dtype))), normal(4, 10))) == 1


def test_four_bits_come_in_and_go_out():
    m, zero = Model(21, x=(5,)), np.array(-1, ml_dtypes.int4)
    model = finished(m, m.QuantizeLinear(m.DequantizeLinear("x", 2.0, zero), 1.0, zero), dtype=ml_dtypes.int4)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT4
    [got] = autotune.load_model(model, CPU)(np.array([-8, -2, 0, 2, 7], ml_dtypes.int4))
    assert got.dtype == ml_dtypes.int4 and got.tolist() == [-8, -3, 1, 5, 7]


def test_a_table_stays_codes():
    m = Model(x=(3,))
    table = m.DequantizeLinear(codes(U8, 500, 16), scales(500), codes(U8, 500), axis=0)
    model = finished(m, m.Gather(table, m.Cast("x", to=onnx.TensorProto.INT64)))
    assert len(checked(model, np.float32([0, 499, 7]))) == 1
    assert max(data().nbytes for data in steps_of(model).constants.values()) == 500 * 16


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [(ml_dtypes.int4, 4), (ml_dtypes.uint4, 4), (U8, 2), (U8, 4), (U8, 8)])
def test_a_table_in_blocks(dtype, bits, has_zeros):
    m, in_byte, own = Model(21, x=(3,)), 8 // bits if dtype is U8 else 1, 8 if dtype is U8 else 4
    table, zeros = (codes(dtype, 50, -(-length // in_byte), bits=own) for length in (40, 3))
    settings = {"bits": bits, "block_size": 16, **MICROSOFT}
    from_data, fixed = (
        m.GatherBlockQuantized(table, indices, scales(50, 3), *[zeros] * has_zeros, **settings)
        for indices in (m.Cast("x", to=onnx.TensorProto.INT64), [[4, -1, 4]])
    )
    model = finished(m, m.Add(from_data, fixed))
    checked(model, np.float32([0, 49, -7]))
    assert max(data().nbytes for data in steps_of(model).constants.values()) == 50 * 40


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolated_codes_round_and_saturate(mode):
    def resized(dtype):
        m = Model(x=(1, 2, 4, 5))
        x = m.Cast("x", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return finished(m, m.Resize(x, "", "", [1, 2, 7, 9], mode=mode), dtype=dtype)

    x = codes(U8, 1, 2, 4, 5, bits=8).astype(np.float32)
    [got], [want] = by_the_definitions(resized("uint8"), [x]), expected(resized("float32"), x)
    assert got.dtype == U8 and np.abs(got - want.clip(0, 255)).max() < 0.501


def n_bits(bits=4, zeros=None, k=40, n=6, g_idx="", **changed):
    m, count = Model(x=(2, 3, k)), -(-k // 16)
    given = {"packed": codes(U8, n * -(-count * bits // 8), bits=8), "float": scales(n, count) * 500, None: ""}
    inputs = codes(U8, n, count, 2 * bits, bits=8), scales(n * count), given[zeros], g_idx, normal(n)
    return finished(
        m, m.MatMulNBits("x", *inputs, **{"K": k, "N": n, "bits": bits, "block_size": 16} | changed, **MICROSOFT)
    )


@pytest.mark.parametrize(
    ("bits", "zeros", "dtype"),
    [(4, None, "int4"), (4, "packed", "uint4"), (4, "float", "uint4"), (8, None, "int8"), (8, "packed", "uint8")],
)
def test_matmul_n_bits(bits, zeros, dtype):
    [workload] = checked(n_bits(bits, zeros), normal(2, 3, 40))
    assert workload.startswith(f"dense:m=6,n=6,k=40,weight_dtype={dtype},group=16") and workload.endswith("bias=true")


def test_a_trivial_g_idx_changes_nothing():
    x, model = normal(2, 3, 40), n_bits(g_idx=np.arange(40, dtype=np.int32) // 16)
    assert_right(by_the_definitions(model, [x])[0], expected(n_bits(), x)[0])


def test_reading_holds_no_weight(tmp_path):
    m, w = Model(21, x=(1, 1024)), codes(ml_dtypes.int4, 1024, 1024, bits=4)
    y = m.MatMul("x", m.DequantizeLinear(w, scales(8, 1024), axis=0, block_size=128))
    onnx.save(model := finished(m, y), path := tmp_path / "m.onnx")
    steps_of(path)
    tracemalloc.start()
    steps, peak = steps_of(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.size / 2 and sum(data().nbytes for data in steps.constants.values()) == w.size / 2 + 4 * 8 * 1024
    assert_right(by_the_definitions(path, [normal(1, 1024)])[0], expected(model, normal(1, 1024))[0])


X, OUT = (0.031, U8(120)), (0.0473, U8(100))
W = (codes(I8, 6, 5), scales(5), np.zeros(5, I8))
CONTRIBUTED = {
    "channels last": lambda m, x: m.QLinearAveragePool(x, *X, *OUT, kernel_shape=[3], channels_last=1, **MICROSOFT),
    "concat": lambda m, x: m.QLinearConcat(*X, x, *X, x, *OUT, axis=1, **MICROSOFT),
    "constant term": lambda m, x: m.QLinearAdd(codes(U8, 6), *OUT, x, *X, 0.0617, **MICROSOFT),
    "leaky": lambda m, x: m.QLinearLeakyRelu(x, *X, *OUT, alpha=0.3, **MICROSOFT),
    "softmax": lambda m, x: m.QLinearSoftmax(x, *X, 1 / 256, U8(0), axis=1, opset=13, **MICROSOFT),
    "where": lambda m, x: m.QLinearWhere(np.arange(6) < 2, x, *X, x, 0.01, U8(3), *OUT, **MICROSOFT),
    "two variables": lambda m, x: m.QLinearMatMul(x, *X, m.Transpose(x, perm=[0, 2, 1]), *X, 0.11, U8(99)),
    "gemm": lambda m, x: m.QGemm(
        m.Reshape(x, [6, 8]), *X, *W, np.int32([[900]] * 8), *OUT, transA=1, alpha=0.5, **MICROSOFT
    ),
    "to float": lambda m, x: m.MatMulIntegerToFloat(x, W[0], X[0], W[1], X[1], W[2], normal(5), **MICROSOFT),
    "dynamic": lambda m, x: m.DynamicQuantizeMatMul("x", *W, normal(5), **MICROSOFT),
}


@pytest.mark.parametrize("name", CONTRIBUTED)
def test_operators_on_codes(name):
    m = Model(x=(2, 4, 6))
    y = CONTRIBUTED[name](m, m.QuantizeLinear("x", *X))
    assert checked(finished(m, y, dtype="float32" if name in ("to float", "dynamic") else "uint8"), normal(2, 4, 6))


def test_what_is_left_is_refused_in_one_message():
    m = Model(21, x=(2, 3, 40))
    fp8 = m.QuantizeLinear("x", 1.0, np.zeros((), ml_dtypes.float8_e4m3fn), saturate=0)
    model = finished(m, m.DequantizeLinear(fp8, 1.0), m.QAttention("x", **MICROSOFT))
    with pytest.raises(WorkloadError, match=r"e4m3fn without saturation .*; com.microsoft.QAttention \(node"):
        steps_of(model)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"g_idx": np.arange(40, dtype=np.int32) % 3}, "MatMulNBits with a g_idx that reorders rows"),
        ({"bits": 3}, "with 3 bits"),
        ({"N": 7}, r"weights of shape \(6, 3, 8\) do not hold 7 rows of 24"),
        ({"block_size": 0}, "block_size=0"),
    ],
)
def test_bad_blocks_are_refused(changed, message):
    with pytest.raises(WorkloadError, match=message):
        steps_of(n_bits(**changed))


def test_a_scale_that_does_not_fit_is_refused():
    m = Model(x=(2, 6))
    with pytest.raises(WorkloadError, match=r"shape \(5,\) does not fit \(6, 6\)"):
        steps_of(finished(m, m.MatMul("x", m.DequantizeLinear(codes(I8, 6, 6), scales(5)))))
