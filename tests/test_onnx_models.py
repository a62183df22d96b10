"""Whole ONNX models: what is fused, what they give against ONNX Runtime, and what is said of bad ones."""

import json
import shlex
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pyopencl as cl
import pyopencl.array
import pytest
from helpers import CPU, assert_right, cpu_info, normal, record_of, space_of
from onnx_models import MODELS, Model, by_onnx_runtime, by_the_definitions, resnet, segmenter

import autotune
from autotune.cli import main
from autotune.execute.slots import assign_slots
from autotune.logs.files import write_log
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import read_model
from autotune.networks.patterns.logged import logged_apart
from autotune.networks.tasks import model_tasks

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
TARGETS = [CPU, pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("opencl:gpu", marks=pytest.mark.gpu)]


def check(model, target=CPU, **options):
    network = autotune.load_model(model, target, **options)
    inputs = [normal(*port.shape, seed=position) for position, port in enumerate(network.inputs)]
    results = network(*(x.astype(port.dtype) for x, port in zip(inputs, network.inputs, strict=True)))
    for got, want in zip(results, by_onnx_runtime(model, *inputs), strict=True):
        assert_right(got, want, got.dtype.name)
    return network


def epilogues(model, **options):
    counts = model_tasks(model, **options).counts
    return [(t.bias, t.act, t.residual, t.post) for t in counts.elements() if t.op in ("conv2d", "dense")]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("make", MODELS)
def test_untuned(make, target):
    check(make(), target)


@pytest.mark.parametrize("target", TARGETS)
def test_in_float16(target):
    network = check(resnet(), target, dtype="fp16")
    assert {task.dtype for task in network.tasks} == {"float16"}


def test_the_commands_then_the_tuned_model(tmp_path, capsys):
    m = Model(image=("batch", 4, 6, 6))
    model = m.finish(m.GlobalMaxPool(m.Relu(m.conv("image", 4, 8, 3))))
    (folder := tmp_path / "my models").mkdir()
    onnx.save(model, path := folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    with pytest.warns(autotune.AutotuneWarning, match="3 of the model's 3 workloads") as warned:
        untuned = autotune.load_model(path, CPU, {"image": (2, 4, 6, 6)})
    [warning], log = warned, str(tmp_path / "net.log")
    command = shlex.split(str(warning.message).partition("To tune them: autotune")[2])
    assert main([*command, "--trials", "2", "--log", log]) == 0
    with autotune.apply_best(log, strict=True):
        tuned = autotune.load_model(path, CPU, {"image": (2, 4, 6, 6)})
    x = normal(2, 4, 6, 6)
    for network in (untuned, tuned):
        assert_right(network(image=x)[0], *by_onnx_runtime(onnx.load(path), x))
    with autotune.apply_best(log, strict=True), pytest.warns(autotune.AutotuneWarning, match="loaded before"):
        untuned(x)
    capsys.readouterr()
    assert main(["tasks", str(path), "--shape", "2,4,6,6"]) == 0
    assert capsys.readouterr().out.split() == list(map(str, tuned.tasks))
    assert main(["bench", *command[1:], "--log", log, "--whole", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    assert row["peer"] == "onnxruntime" and row["ratio"] == row["peer_seconds"] / row["tuned"]

    (folder / "net.data").unlink()
    with pytest.raises(autotune.WorkloadError, match=r"external weights.*net\.data"):
        autotune.load_model(path, CPU, {"image": (2, 4, 6, 6)})


def test_tasks_are_fused_counted_and_constant():
    counts = model_tasks(resnet()).counts
    assert [(task.op, count) for task, count in counts.items()] == [
        *[("contiguous", 1), ("conv2d", 1), ("net.pool", 1), ("conv2d", 2), ("conv2d", 2)],
        *[("net.reduce", 1), ("dense", 1), ("net.reduce", 1)],
    ]
    assert all(task.weight == "constant" for task in counts if task.op in ("conv2d", "dense"))
    assert epilogues(resnet())[3] == (True, None, "add", "relu")
    assert epilogues(resnet(), residual_fusion=False)[3] == (True, None, None, None)


def test_a_stored_log_keeps_the_workloads_that_it_names(tmp_path):
    lines, found = Path(__file__).with_name("onnx_workloads.txt").read_text().splitlines(), []
    workloads = {line.split()[2] for line in lines}
    write_log(tmp_path / "old.log", [record_of(each, space_of(each, cpu_info()).default) for each in workloads])
    for make in MODELS:
        with autotune.apply_best(tmp_path / "old.log"):
            fuse(graph := read_model(make()).graph, apart=logged_apart(graph, True, cpu_info()))
        found += (f"{make.__name__} {n} {task}" for task, n in Counter(s.task for s in lower(graph).steps).items())
    assert found == lines


ON_CONSTANTS = {
    "batch norm": lambda m, x: m.norm(x, 3),
    "softmax": lambda m, x: m.Softmax(x, axis=1),
    "log softmax": lambda m, x: m.LogSoftmax(x, axis=-2),
    "backward slice": lambda m, x: m.Slice(x, [-9], [-20], [3], [-1]),
    "max pool": lambda m, x: m.MaxPool(x, kernel_shape=[2, 2], strides=[2, 1], auto_pad="SAME_LOWER"),
    "average pool": lambda m, x: m.AveragePool(
        x, kernel_shape=[2, 2], strides=[2, 1], pads=[1, 1, 0, 1], ceil_mode=1, count_include_pad=1
    ),
    "resize": lambda m, x: m.Resize(
        x, np.zeros(0), [1, 1, 0.7, 0.7], mode="linear", coordinate_transformation_mode="align_corners"
    ),
}


@pytest.mark.parametrize("opset", [11, 13, 19])
@pytest.mark.parametrize("case", ON_CONSTANTS)
def test_an_operator_means_the_same_on_a_constant(case, opset):
    m, x = Model(opset, x=(1,)), normal(1)
    model = m.finish(m.Add("x", ON_CONSTANTS[case](m, normal(2, 3, 4, 5))))
    assert_right(by_the_definitions(model, [x])[0], by_onnx_runtime(model, x)[0])


def test_an_early_hardmax_of_a_constant_is_refused():
    m = Model(11, x=(1,))
    with pytest.raises(autotune.WorkloadError, match="Hardmax before opset 13"):
        autotune.load_model(m.finish(m.Add("x", m.Hardmax(normal(2, 3, 4)))), CPU)


def test_activations_are_permuted_only_at_the_two_ends():
    ops = [task.op for task in model_tasks(segmenter()).counts.elements()]
    assert [position for position, op in enumerate(ops) if op == "contiguous"] == [0, len(ops) - 2]
    assert "net.pad" not in ops


SPELLINGS = [
    ("hardswish", lambda m, y: m.HardSwish(y)),
    ("hardswish", lambda m, y: m.Div(m.Mul(y, m.Clip(m.Add(y, 3.0), 0.0, 6.0)), 6.0)),
    ("relu6", lambda m, y: m.Min(m.Relu(y), 6.0)),
    ("silu", lambda m, y: m.Mul(m.Sigmoid(y), y)),
    ("gelu", lambda m, y: m.Mul(m.Mul(y, 0.5), m.Add(m.Erf(m.Div(y, 2**0.5)), 1.0))),
    ("relu", lambda m, y: m.Clip(y, 0.0, 1e4)),  # and the clip stays
    (None, lambda m, y: m.Mul(y, m.Sigmoid(m.Mul(y, 1.702)))),
    (None, lambda m, y: m.LeakyRelu(y, alpha=1e-3)),
]


@pytest.mark.parametrize(("name", "spell"), SPELLINGS)
def test_an_activation_is_known_by_its_values(name, spell):
    m = Model(x=(1, 4, 1, 1))
    counts = model_tasks(m.finish(spell(m, m.conv("x", 4, 4)))).counts
    assert next(iter(counts)).act == name
    assert (len(counts) == 1) == (name not in (None, "relu"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "guarded",
    [
        lambda m, y: m.Add(m.Relu(y), 1e-9),
        lambda m, y: m.Clip(y, 1e-12),
        lambda m, y: m.Clip(m.Sigmoid(y), 1e-7),
        lambda m, y: m.Clip(m.Sigmoid(y), "", 1 - 1e-6),
    ],
)
def test_a_small_epsilon_is_not_taken_for_rounding(guarded, dtype):
    m = Model(x=(1, 4, 1, 1))
    _, rest = model_tasks(m.finish(m.Log(guarded(m, m.conv("x", 4, 4)))), dtype=dtype).counts
    assert rest.formula != "a/log"


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.Pow("x", np.full((1,) * 5, 2.0)),
        lambda m: m.Concat(m.Relu(m.Reshape(m.Slice("x", [1], [1], [1]), [1, 0, 2, 2])), "x", axis=1),
        lambda m: m.MaxPool("x", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        lambda m: m.AveragePool("x", kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    ],
    ids=["an exponent of higher rank", "an empty part", "a maximum's window overhangs", "a mean's window overhangs"],
)
def test_awkward_nodes(make):
    m, x = Model(x=(1, 3, 2, 2)), normal(1, 3, 2, 2)
    model = m.finish(make(m))
    assert_right(*by_the_definitions(model, [x]), *by_onnx_runtime(model, x))


def test_a_length_in_float16_does_not_overflow():
    m = Model(x=(1, 2))
    [length] = autotune.load_model(m.finish(m.ReduceL2("x")), CPU, dtype="float16")(np.float16([[300, 400]]))
    assert length.tolist() == [[500]]


def test_tasks_are_found_around_whatever_cannot_be_lowered():
    m = Model(x=(1, 4, 2, 2))
    deep, padded = m.Reshape("x", [1] * 5 + [2] * 4), m.Pad(m.RandomNormalLike("x"), [0, 0, 1, 1] * 2, mode="edge")
    model = m.finish(m.Transpose(deep), m.conv(padded, 4, 4), m.SequenceLength("boxes"))
    model.graph.input.append(onnx.helper.make_tensor_sequence_value_info("boxes", onnx.TensorProto.FLOAT, None))
    counts, passed_over = model_tasks(model)
    assert [task.h for task in counts if task.op == "conv2d"] == [4]
    assert {"Reshape with more than 8 axes", "RandomNormalLike", "SequenceLength"} <= set(passed_over)


def test_what_may_not_be_fused_is_not():
    m = Model(x=(2, 4, 4, 4), gate=(2, 4, 1, 1))
    broadcast = m.Add(m.conv("x", 4, 4), "gate")
    shared = m.conv(broadcast, 4, 4)
    kept = m.conv(m.Mul(m.Add(shared, "x"), shared), 4, 4)
    across = m.Mul(m.conv(m.Relu(kept), 4, 4), np.arange(4.0))  # along the width, not the channels
    model = m.finish(kept, across, "x", kept, m.Sub(1.0, m.conv("x", 4, 4)))
    assert set(epilogues(model)) == {(True, None, None, None)}
    check(model)


def test_a_long_chain_with_many_operands_and_many_parts():
    m = Model(x=(3, 20))
    y, columns = "x", m.Split("x", axis=1, outputs=20)
    for column in columns[:9]:
        y = m.Add(m.Mul(y, 0.5), column)
    check(m.finish(y, m.Concat(*[y, "x"] * 9, axis=0), m.Slice(y, [-2], [-99], [1], [-3])))


def test_buffers_are_reused():
    steps = [{"a": 64}, {"a": 64, "b": 32}, {"b": 32, "c": 48, "scratch": 8}, {"c": 48, "d": 40}]
    sizes, slot = assign_slots(steps)
    assert all(len({slot[name] for name in step}) == len(step) for step in steps)
    assert sizes == [64, 40, 8]
    m, x = Model(x=(1, 8, 8, 8)), "x"
    for _ in range(12):
        x = m.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    assert check(m.finish(x)).activation_bytes == 2 * 8 * 8 * 8 * 4


def test_arrays_of_other_kinds_threads_and_collect():
    network, x = autotune.load_model(resnet(), CPU), normal(2, 3, 16, 16)
    with autotune.collect() as tasks:
        [want] = network(x)
    assert tasks.counts == network.tasks.counts
    device = autotune.runtime.opencl.all_devices()[autotune.runtime.targets.resolve(CPU).number]
    [got] = network(cl.array.to_device(cl.CommandQueue(cl.Context([device])), x))
    assert np.array_equal(got.get(), want)
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(network, [x, -x, np.asfortranarray(x)] * 3))
    assert all(np.array_equal(got, want) != (position % 3 == 1) for position, [got] in enumerate(results))


def test_an_unsupported_operator_is_named_and_the_tasks_around_it_are_listed(tmp_path, capsys):
    m = Model(x=(1, 4, 6, 6))
    y = m.conv(m.Bernoulli(m.conv("x", 4, 8)), 8, 2)
    model = m.finish(m.Relu(m.Secret(y, domain="elsewhere")))
    with pytest.raises(
        autotune.WorkloadError, match=r"Bernoulli \(node 'bern.*; elsewhere.Secret \(node 'secret3_0'\)$"
    ):
        autotune.load_model(model, CPU)
    onnx.save(model, tmp_path / "odd.ONNX")
    assert main(["tasks", str(tmp_path / "odd.ONNX")]) == 0
    out, err = capsys.readouterr()
    assert "ci=4,co=8" in out and "ci=8,co=2" in out
    assert "passed over Bernoulli: node 'bernoulli1_0'" in err and "passed over Relu of unknown shape" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "image has a dynamic shape.*--shape image=1x3x16x16"),
        (["--shape", "imag=1x3x16x16"], "no input 'imag': did you mean 'image'"),
        (["--shape", "image=1x4x16x16"], "fixes the shape of image"),
        (["--shape", "image=0x3x16x16"], "--shape takes"),
        (["--shape", "1x3x16x16", "--dtype", "int8"], "bad dtype 'int8'"),
    ],
)
def test_bad_options(tmp_path, capsys, options, message):
    onnx.save(resnet("batch"), tmp_path / "net.onnx")
    assert main(["tasks", str(tmp_path / "net.onnx"), *options]) == 2
    with pytest.raises(ValueError, match=message):
        raise ValueError(capsys.readouterr().err)


def test_bad_files_and_calls(tmp_path):
    whole, path = resnet().SerializeToString(), tmp_path / "net.onnx"
    for content, message in ((whole[:999], "cut short"), (b"", "cut short"), (b"version https://git-lfs.", "lfs pull")):
        path.write_bytes(content)
        with pytest.raises(autotune.WorkloadError, match=message):
            autotune.load_model(path, CPU)
    m = Model(x=(1, 4, 6, 6))
    with pytest.raises(autotune.WorkloadError, match=r"Conv node 'conv0_0' is not valid here: weights of shape"):
        autotune.load_model(m.finish(m.conv("x", 5, 8)), CPU)
    network, x = autotune.load_model(resnet(), CPU), normal(2, 3, 16, 16)
    for given, message in (
        ((), "takes image"),
        ((x[:1],), "shape"),
        ((x.astype(float),), "float64, but the model needs"),
    ):
        with pytest.raises(autotune.WorkloadError, match=message):
            network(*given)


@pytest.mark.gpu
def test_on_streams_and_in_a_callers_graph():
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    network, x = autotune.load_model(resnet(), "cuda"), normal(2, 3, 16, 16)
    wanted = [network(each)[0] for each in (x, -x)]
    assert np.array_equal(network(cupy.asarray(x))[0].get(), wanted[0])
    inputs, streams, results = (
        [torch.from_numpy(each).cuda() for each in (x, -x)],
        [torch.cuda.Stream() for _ in "ab"],
        [],
    )
    torch.cuda.synchronize()
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            results += network(inputs[turn % 2])
    torch.cuda.synchronize()
    assert all(np.array_equal(got.cpu(), wanted[turn % 2]) for turn, got in enumerate(results))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        [y] = network(inputs[0])
    del network
    inputs[0].neg_()
    graph.replay()
    assert np.array_equal(y.cpu(), wanted[1])
