"""ONNX models whose sizes vary, against ONNX Runtime at both ends of their ranges and between."""

import itertools
import random
import shlex

import numpy as np
import onnx
import pytest
from helpers import CPU, assert_right, normal
from onnx import TensorProto, numpy_helper
from onnx_models import Model, by_onnx_runtime, resnet, segmenter

import autotune
from autotune import WorkloadError
from autotune.cli import main
from autotune.networks.fusion import fuse
from autotune.networks.onnx import read_model
from autotune.networks.reference import outputs_of
from autotune.networks.tasks import model_tasks
from autotune.networks.views import View
from autotune.spec.sizes import between, bound, factor_of, highest, lowest, variables

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
TARGETS = [CPU, pytest.param("cuda", marks=pytest.mark.gpu)]
FLOAT, INT64, END = TensorProto.FLOAT, TensorProto.INT64, 2**63 - 1


def points(ranges):
    """Every corner, and two places within."""
    values = [range(lowest(size), highest(size) + 1, factor_of(size)) for size in ranges.values()]
    inner = ([own[len(own) * part // 3] for own in values] for part in (1, 2))
    chosen = [*itertools.product(*((own[0], own[-1]) for own in values)), *map(tuple, inner)]
    return [dict(zip(ranges, each, strict=True)) for each in dict.fromkeys(chosen)]


def compare(model, shapes, run, dtype="float32"):
    for sizes in points(variables(*itertools.chain(*shapes))):
        inputs = [normal(*(bound(n, sizes) for n in shape), seed=seed) for seed, shape in enumerate(shapes)]
        results = run([x.astype(dtype) for x in inputs], sizes)
        for got, want in zip(results, by_onnx_runtime(model, *inputs), strict=True):
            assert got.shape == want.shape
            assert_right(got, want, dtype)


def check_definitions(model, shapes, dtype=None):
    reading = read_model(model, shapes, dtype)
    reading.require_complete()
    fuse(graph := reading.graph)
    own = [value.shape for value in graph.inputs.values()]
    compare(model, own, lambda inputs, sizes: outputs_of(graph, inputs, sizes), dtype or "float32")


def dynamic(model, *axes):
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, axes, strict=False):
        if name:
            dim.dim_param = name
    return model


def length(m, axis, x="x"):
    return m.Gather(m.Shape(x), axis)


def shape(m, *lengths):
    return m.Concat(*(m.Unsqueeze(n, [0]) if isinstance(n, str) else [n] for n in lengths), axis=0)


def as_float(m, x):
    return m.Cast(x, to=FLOAT)


def encoder():
    """A class token, learned positions, attention with a mask, and a mean that divides by the length."""
    m = Model(x=("batch", "seq", 8), mask=("batch", "seq"))
    batch, seq = length(m, 0), length(m, 1)
    x = m.Add("x", m.Slice(m.rng.normal(size=(1, 40, 8)), [0], shape(m, seq), [1]))
    y = m.LayerNormalization(x, *m.rng.normal(size=(2, 8)))
    q, k, v = (m.Reshape(m.MatMul(y, m.rng.normal(size=(8, 8)) / 3), shape(m, batch, seq, -1, 4)) for _ in range(3))
    scores = m.MatMul(m.Transpose(q, perm=[0, 2, 1, 3]), m.Transpose(k, perm=[0, 2, 3, 1]))
    scores = m.Add(m.Div(scores, m.Sqrt(as_float(m, length(m, 3, q)))), m.Unsqueeze("mask", [1, 2]))
    y = m.MatMul(m.Softmax(scores), m.Transpose(v, perm=[0, 2, 1, 3]))
    y = m.MatMul(m.Reshape(m.Transpose(y, perm=[0, 2, 1, 3]), [0, -1, 8]), m.rng.normal(size=(8, 8)) / 3)
    y = m.Concat(m.Expand(m.rng.normal(size=(1, 1, 8)), shape(m, batch, 1, 1)), m.Add(x, y), axis=1)
    return m.finish(y, m.Div(m.ReduceSum(y, [1], keepdims=0), as_float(m, seq)))


def unet():
    m = Model(x=("n", 4, "h", "w"))
    skip = m.Relu(m.conv("x", 4, 4, 3))
    y = m.conv(m.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]), 4, 8, 3)
    return m.finish(m.conv(m.Concat(m.Resize(y, "", [1.0, 1.0, 2.0, 2.0]), skip, axis=1), 12, 2))


def resized_segmenter():
    m = Model(x=("n", 8, "h", "w"))
    y = m.conv(m.Pad("x", [0, 0, 0, 0, 0, 0, 1, 1]), 8, 8, 3, stride=2, group=8, pads=[0] * 4)
    y = m.Mul(m.HardSigmoid(m.conv(m.ReduceMean(y, axes=[2, 3]), 8, 8)), y)
    y = m.Concat(y, m.Resize(m.GlobalAveragePool(y), "", "", m.Shape(y), mode="linear"), axis=1)
    sizes = m.Concat(m.Shape(y, end=1), [3], m.Shape("x", start=2), axis=0)
    return m.finish(m.Resize(m.conv(y, 16, 3), "", "", sizes, mode="linear"))


MODELS = {
    "resnet": (lambda: dynamic(resnet(), "n", "", "h", "w"), {"image": ("1..5", 3, "3..20", "3..17")}),
    "segmenter": (resized_segmenter, {"x": ("1..3", 8, "2..13", "2..10")}),
    "encoder": (encoder, {"x": ("1..3", "1..37", 8)}),
    "unet": (unet, {"x": (1, 4, "2..12/2", "4..16/4")}),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_models_by_their_definitions(name, dtype):
    make, shapes = MODELS[name]
    check_definitions(make(), shapes, dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["resnet", "segmenter", "encoder"])
def test_models_run_at_every_size_without_compiling(name, target, monkeypatch):
    make, shapes = MODELS[name]
    network = autotune.load_model(model := make(), target, shapes)
    [device] = network._executors
    monkeypatch.setattr(type(device), "compile", None)
    for _ in range(4 if target == "cuda" else 1):  # the last ones replay graphs
        compare(model, [port.shape for port in network.inputs], lambda inputs, _: network(*inputs))


def expanded(m):
    """As PyTorch exports `expand(batch, -1, -1, -1)`."""
    wanted = shape(m, length(m, 0), -1, -1, -1)
    ones = m.ConstantOfShape(m.Shape(wanted), value=numpy_helper.from_array(np.ones(1, np.int64)))
    return m.Expand(m.rng.normal(size=(1, 4, 1, 1)), m.Where(m.Equal(wanted, m.Mul(ones, -1)), ones, wanted))


def to_a_multiple(m, mode):
    more = m.Mod(m.Sub(2, m.Mod(length(m, 2), 2)), 2)
    return m.Pad("x", shape(m, 0, 0, 0, 0, 0, 0, more, 0), mode=mode)


def resized(m, sides, **settings):
    return m.Resize("x", "", "", m.Concat(m.Shape("x", end=2), sides, axis=0), **settings)


def halved(m, rounding):
    return m.Cast(rounding(m.Div(as_float(m, m.Shape("x", start=2)), 2.0)), to=INT64)


NODES = {
    "flatten": lambda m: m.Flatten(m.Relu("x"), axis=2),
    "reshape across a transpose": lambda m: m.Reshape(m.Transpose("x", perm=[0, 2, 1, 3]), [0, -1, 2]),
    "reshape by a product": lambda m: m.Reshape("x", m.Concat(m.ReduceProd(m.Shape("x", end=3)), [-1], axis=0)),
    "size": lambda m: m.Div("x", as_float(m, m.Size("x"))),
    "quotient": lambda m: m.Mul("x", m.Div(as_float(m, length(m, 2)), as_float(m, length(m, 3)))),
    "root": lambda m: m.Mul("x", m.Pow(m.CastLike(length(m, 2), "x"), -0.5)),
    "a shape as an output": lambda m: as_float(m, m.Shape("x")),
    "expand": expanded,
    "fill": lambda m: m.Concat("x", m.ConstantOfShape(m.Shape("x")), axis=2),
    "slice from the end": lambda m: m.Slice("x", [-2, 1], [END, -1], [2, 3]),
    "slice beyond the end": lambda m: m.Slice("x", [0], [5], [2]),
    "slice with steps": lambda m: m.Slice("x", [1, 0], [END, END], [2, 3], [2, 3]),
    "flip": lambda m: m.Add("x", m.Slice(m.Relu("x"), [-1], [-END], [2], [-1])),
    "flip of the channels": lambda m: m.Relu(m.Slice("x", [-1], [-END], [1], [-1])),
    "halves": lambda m: m.Concat(*reversed(m.Split("x", axis=3, outputs=2)), axis=3),
    "split by a size": lambda m: m.Split("x", shape(m, m.Sub(length(m, 2), 1), 1), axis=2, outputs=2)[1],
    "last": lambda m: m.Sub(m.Gather("x", -1, axis=2), m.Gather("x", m.Div(length(m, 2), 2), axis=2)),
    "both ends": lambda m: m.Gather("x", [-1, 0], axis=2),
    "crop to fit": lambda m: m.Add("x", m.Slice(m.Concat("x", "x", axis=2), [0], shape(m, length(m, 2)), [2])),
    "depth to space": lambda m: m.DepthToSpace("x", blocksize=2),
    "squeeze": lambda m: m.Squeeze(m.ReduceMax("x", axes=[2]), [2]),
    "pad and crop": lambda m: m.Pad("x", [0, 0, 2, -1, 0, 0, -1, 1], 1.5),
    **{f"pad {mode}": lambda m, mode=mode: to_a_multiple(m, mode) for mode in ("constant", "reflect", "edge")},
    "same": lambda m: m.conv("x", 4, 2, 3, stride=2, pads=None, auto_pad="SAME_UPPER"),
    "pool": lambda m: m.AveragePool("x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    "pool that may start beyond": lambda m: m.MaxPool("x", kernel_shape=[1, 2], strides=[2, 3], ceil_mode=1),
    "norm": lambda m: m.InstanceNormalization("x", *m.rng.normal(size=(2, 4))),
    "gram": lambda m: m.MatMul(m.Flatten("x"), m.Transpose(m.Flatten("x"))),
    "weights for each channel": lambda m: m.MatMul(m.rng.normal(size=(3, 4)), m.Reshape("x", [0, 4, -1])),
    "scales": lambda m: m.Resize("x", "", [1.0, 1.0, 1.5, 0.5], mode="linear"),
    "floor": lambda m: resized(m, halved(m, m.Floor), mode="linear", coordinate_transformation_mode="align_corners"),
    "ceil": lambda m: resized(m, halved(m, m.Ceil), mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
    "to fixed sides": lambda m: resized(m, [8, 4], coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
}
IMAGES = {"x": ("1..3", 4, "2..9", "4..10/2")}


def of_images(node):
    m = Model(x=("n", 4, "h", "w"))
    return m.finish(node(m))


@pytest.mark.parametrize("name", NODES)
def test_nodes(name):
    check_definitions(of_images(NODES[name]), IMAGES)


@pytest.mark.gpu
def test_nodes_on_cuda():
    m = Model(x=("n", 4, "h", "w"))
    network = autotune.load_model(model := m.finish(*(node(m) for node in NODES.values())), "cuda", IMAGES)
    compare(model, [network.inputs[0].shape], lambda inputs, _: network(*inputs))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda m: m.Reshape("x", [-1, 16]), r"Reshape node 'reshape0_0'.*reshape \(n, 4, h, .*h is 2\.\.9"),
        (lambda m: m.Add("x", m.Transpose("x", perm=[0, 1, 3, 2])), "Add node 'add1_0'.*do not broadcast"),
        (lambda m: m.Slice("x", [2], [END], [2]), r"Slice whose result .* is empty at some sizes \(node 'slice0_0'"),
        (lambda m: m.Gather("x", 2, axis=2), r"Gather node 'gather0_0'.*do not fit a length of 2\.\.9"),
        (lambda m: m.Squeeze("x"), "Squeeze of whichever axes are one"),
        (lambda m: m.Resize("x", "", as_float(m, m.Shape("x"))), "Resize with scales computed from sizes that vary"),
        (lambda m: m.Resize("x", "", [1.0, 1.0, 1.25, 1.0]), "Resize by scales that leave the least sizes"),
        (lambda m: m.conv("x", 4, 2, 3, pads=[0] * 4), "Conv node 'conv0_0'.*spans 3x3, more than the 2x4 input"),
        (lambda m: m.conv("x", 4, 2, 3, 2, pads=None, auto_pad="SAME_LOWER"), "Conv with SAME_LOWER and strides"),
        (lambda m: as_float(m, m.Range(2, length(m, 2), 1)), r"Range whose result .* is empty at some sizes"),
        (
            lambda m: resized(m, m.Cast(m.Mul(as_float(m, m.Shape("x", start=2)), 0.7), to=INT64)),
            "Resize with sizes computed while",  # ten times 0.7 is below 7, unless it is rounded to float32
        ),
    ],
)
def test_what_a_range_cannot_do_is_named(node, message):
    with pytest.raises(WorkloadError, match=message):
        autotune.load_model(of_images(node), CPU, IMAGES)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": ("4..1", 3, 8)}, "bad range '4..1' for axis 0 of x: the range is reversed: write 1..4"),
        ({"x": ("0..4", 3, 8)}, "at least 1"),
        ({"x": ("1..", 3, 8)}, "both its ends"),
        ({"x": (1, 3, "1..8")}, "the model fixes the shape of x"),
        ({"x": "1..4x3x8"}, "must be whole numbers, or ranges"),
        ({"x": ("1..4", 3, 8), "mask": ("1..8", 3)}, r"axis 'batch' cannot be both 1\.\.4 and 1\.\.8"),
        ({"x": (1, "1..64", 8)}, "Add node.*do not broadcast"),  # more than it has positions for
    ],
)
def test_bad_ranges(shapes, message):
    with pytest.raises(WorkloadError, match=message):
        autotune.load_model(encoder(), CPU, shapes)


def test_views_move_elements_as_numpy_does():
    rng, a, b = random.Random(0), between("a", 1, 3), between("b", 2, 6, 2)
    for _ in range(150):
        view = View(0, "", (a, 6, b), (6 * b, b, 1))
        steps = []
        for _ in range(3):
            order = rng.sample(range(len(view.shape)), len(view.shape))
            slices = tuple(
                rng.choice([slice(None), slice(-1, None), slice(None, 2), slice(None, None, rng.choice([-1, 2]))])
                for _ in order
            )
            cut = rng.randint(0, len(order))
            steps += [
                rng.choice(
                    [
                        lambda x, order=order: x.transpose(order),
                        lambda x, slices=slices: x[slices],
                        lambda x, cut=cut: x.reshape((*x.shape[:cut], -1)),
                    ]
                )
            ]
            view = view.rearranged(steps[-1]) or (steps.pop() and view)
        for sizes in points({"a": a, "b": b}):
            want = np.arange(sizes["a"] * 6 * sizes["b"]).reshape(sizes["a"], 6, sizes["b"])
            for step in steps:
                want = step(want)
            lengths, strides = ([bound(n, sizes) for n in own] for own in (view.shape, view.strides))
            assert np.array_equal(bound(view.offset, sizes) + np.tensordot(strides, np.indices(lengths), 1), want)


def test_a_task_has_the_bounds_and_the_factor_of_what_stands_there():
    tasks = set(map(str, model_tasks(encoder(), {"x": ("1..32", "8..40/8", 8)}).counts))
    assert {
        "dense:m=8..1280/8,n=24,k=8,weight=constant",
        "attention:b=1..32,heads=2,q=8..40/8,kv=8..40/8,d=4,mask=float32,mask_axes=bk",
    } <= tasks
    assert model_tasks(dynamic(segmenter(), "n"), {"": ("1..1", 8, 12, 10)}) == model_tasks(segmenter())


def test_tasks_are_found_after_a_node_that_is_passed_over():
    counts, passed_over = model_tasks(of_images(lambda m: m.conv(m.Bernoulli("x"), 4, 2)), IMAGES)
    assert list(passed_over) == ["Bernoulli"]
    assert "conv2d:n=1..3,h=2..9,w=4..10/2,ci=4,co=2,kernel=1,weight=constant,bias=true" in map(str, counts)


def test_the_commands_then_calls(tmp_path, capsys):
    m = Model(x=("batch", 6), y=("batch", 6))
    onnx.save(model := m.finish(m.Sub("x", "y")), path := tmp_path / "net.onnx")
    with pytest.warns(autotune.AutotuneWarning, match=r"--shape x=1\.\.4x6") as warned:
        autotune.load_model(path, CPU, {"x": ("1..4", 6)})
    tune, *source = shlex.split(str(warned[0].message).partition("To tune them: autotune")[2])
    log = str(tmp_path / "net.log")
    assert main([tune, *source, "--trials", "3", "--log", log]) == 0
    assert main(["bench", *source, "--log", log, "--whole"]) == 0
    assert "batch=4" in capsys.readouterr().out
    with autotune.apply_best(log, strict=True):
        network = autotune.load_model(path, CPU, {"y": ("1..4", 6)})
    compare(model, [port.shape for port in network.inputs], lambda inputs, _: network(*inputs))
    for rows, message in (
        ((5, 5), r"axis 0 of x has length 5, outside the range 1\.\.4 of the model"),
        ((0, 0), "has length 0, outside the range"),
        ((2, 3), "axis 0 of y has length 3, but axis 0 of x has length 2, and both are batch"),
    ):
        with pytest.raises(WorkloadError, match=message):
            network(*(np.zeros((count, 6), "float32") for count in rows))
