"""Dense layers that share an input become one, with their gate and their norm."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from cuda_emulator import COMPILER, emulated_failures
from helpers import CPU, H100, assert_right, cpu_info, normal, record_of, space_of
from joins import logged
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_models import Model, by_onnx_runtime
from test_patterns import checked_tasks

import autotune
from autotune import NotTunedError, Task, WorkloadError
from autotune.execute import workspace
from autotune.execute.kernels import enqueue
from autotune.logs.files import write_log
from autotune.networks.fusion import fuse
from autotune.networks.joining import IF_MEASURED
from autotune.networks.lowering import lower
from autotune.networks.norm_joins import NORM
from autotune.networks.onnx import read_model
from autotune.networks.patterns.logged import logged_apart
from autotune.networks.reference import outputs_of
from autotune.search.problems import RangeProblems

pytestmark = pytest.mark.filterwarnings("error:a region has no program", "ignore::autotune.AutotuneWarning")


def layer(m, x, n, bias=False):
    y = m.MatMul(x, m.rng.normal(size=(16, n)) / 4)
    return m.Add(y, m.rng.normal(size=n)) if bias else y


def rms(m, x):
    root = m.Sqrt(m.Add(m.ReduceMean(m.Mul(x, x), axes=[-1]), 0.25))
    return m.Mul(m.Div(x, root), m.rng.uniform(0.5, 1.5, 16))


def gated(m, x, bias=False, is_gate_first=True):
    first, second = layer(m, x, 24, bias), layer(m, x, 24, bias)
    gate, up = (first, second) if is_gate_first else (second, first)
    return m.Mul(m.Mul(gate, m.Sigmoid(gate)), up)


def side_by_side(m, x):
    first, second, third = (layer(m, x, n, True) for n in (16, 8, 8))
    return m.Sub(first, m.Concat(m.Sin(second), m.Cos(third), axis=-1))


def layers_of(make, rows=6, **ranges):
    m = Model(x=(1, rows, 16))
    outputs = make(m, "x")
    tasks = checked_tasks(m.finish(*[outputs] if isinstance(outputs, str) else outputs), **ranges)
    return [
        str(task).removeprefix("dense:").replace("k=16,weight=constant", "") for task in tasks if task.op == "dense"
    ]


@pytest.mark.parametrize(
    ("make", "rows", "layers"),
    [
        (side_by_side, 6, ["m=6,n=32,,bias=true"]),
        (gated, 6, ["m=6,n=24,,gate=silu"]),
        (lambda m, x: gated(m, x, True, False), 6, ["m=6,n=24,,bias=true,gate=silu"]),
        (lambda m, x: gated(m, rms(m, x)), 2, ["m=2,n=24,,gate=silu,norm=rms,eps=0.25"]),
        (lambda m, x: side_by_side(m, rms(m, x)), 1, ["m=1,n=32,,bias=true,norm=rms,eps=0.25"]),
        (lambda m, x: gated(m, rms(m, x)), 6, ["m=6,n=24,,gate=silu"]),
        (lambda m, x: [y := rms(m, x), layer(m, y, 8)], 1, ["m=1,n=8,"]),  # the norm is needed anyway
        (lambda m, x: m.Add(y := rms(m, x), layer(m, y, 16)), 2, ["m=2,n=16,,residual=add"]),
        (lambda m, x: [layer(m, x, 8), layer(m, x, 8)], 6, ["m=6,n=8,"] * 2),  # slices would have to be copied out
        (
            lambda m, x: [m.Mul(m.Relu(layer(m, x, 8)), y := layer(m, x, 8)), y],
            6,
            ["m=6,n=8,", "m=6,n=8,,act=relu,residual=mul"],
        ),
    ],
)
def test_what_is_joined(make, rows, layers):
    assert layers_of(make, rows) == layers


def coded(m, x, n, dtype=np.int8):
    codes = m.rng.integers(0, 100, (16, n)).astype(dtype)
    return m.MatMul(x, m.DequantizeLinear(codes, m.rng.uniform(0.001, 0.004, n), np.full(n, 9, dtype), axis=1))


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda m, x: m.Mul(m.Relu(coded(m, y := rms(m, x), 8)), coded(m, y, 8)), [(8, "relu", "rms")]),
        (lambda m, x: m.Sub(coded(m, x, 8), m.Sin(coded(m, x, 8))), [(16, None, None)]),
        (lambda m, x: m.Sub(m.Sin(coded(m, x, 8, np.uint8)), m.Sin(coded(m, x, 8))), [(8, None, None)] * 2),
    ],
)
def test_weights_that_are_codes_of_one_type_are_joined(make, layers):
    m, x = Model(x=(2, 16)), normal(2, 16)
    model = m.finish(make(m, "x"))
    net = autotune.load_model(model, CPU)
    assert [(task.n, task.gate, task.norm) for task in net.tasks if task.op == "dense"] == layers
    assert_right(net(x)[0], ReferenceEvaluator(helper.make_model(model.graph)).run(None, {"x": x})[0])


def layer_norm(m, x):
    return m.LayerNormalization(x, m.rng.uniform(0.5, 1.5, 16), m.rng.normal(size=16), epsilon=0.25)


def post_norm(m, x, between=lambda y: y):
    y = layer_norm(m, m.Add(x, 3.0))
    return m.Add(layer(m, between(m.Relu(layer(m, y, 16, True))), 16), y)


FOLDED = "norm=layer,eps=0.25,gain=constant"


@pytest.mark.parametrize(
    ("make", "dtype", "layers"),
    [
        (lambda m, x: side_by_side(m, layer_norm(m, x)), "float16", [f"bias=true,{FOLDED}"]),
        (lambda m, x: gated(m, rms(m, x)), "bfloat16", ["gate=silu,norm=rms,eps=0.25,gain=constant"]),
        (post_norm, "float16", [f"bias=true,act=relu,{FOLDED},moments=true", "residual=add,residual_norm=true"]),
        (post_norm, "float32", ["bias=true,act=relu", "residual=add"]),
        (lambda m, x: m.Add(y := layer_norm(m, x), layer(m, y, 16)), "float16", ["residual=add"]),
        (lambda m, x: m.Add(layer(m, y := layer_norm(m, x), 16), m.Sin(y)), "float16", ["residual=add"]),
        (lambda m, x: layer(m, m.Add(layer_norm(m, x), layer(m, x, 16)), 8), "float16", ["residual=add", ""]),
    ],
)
def test_a_norm_folds_into_the_weights_where_that_is_asked_for(make, dtype, layers):
    m, x = Model(x=(2, 3, 16)), normal(2, 3, 16, dtype=dtype)
    model = m.finish(make(m, "x"))
    matches = fuse(usual := read_model(model, dtype=dtype).graph)
    assert not any(step.task.values.get("norm") for step in lower(usual).steps)
    fuse(graph := read_model(model, dtype=dtype).graph, apart=[each for each in matches if each[0] in IF_MEASURED])
    found = [str(step.task) for step in lower(graph).steps if step.task.op == "dense"]
    assert [each.partition("weight=constant")[2].lstrip(",") for each in found] == layers
    assert_right(outputs_of(graph, [x])[0], by_onnx_runtime(model, x.astype(np.float32))[0], dtype)


def test_a_range_is_joined():
    ranges = {"sizes": {"rows": 5}, "shapes": {"x": (1, "1..9", 16)}}
    assert layers_of(side_by_side, "rows", **ranges) == ["m=1..9,n=32,,bias=true"]


def tasks_apart(model, choose):
    fuse(graph := read_model(model).graph, apart=choose(read_model(model).graph))
    return [step.task for step in lower(graph).steps]


def chosen_by_a_log(model, folder, seconds):
    with autotune.apply_best(logged(seconds, folder / f"{len(list(folder.iterdir()))}.log")):
        return tasks_apart(model, lambda graph: logged_apart(graph, True, cpu_info()))


def test_the_logs_choose_between_the_whole_and_its_parts(tmp_path):
    m = Model(x=(6, 16))
    model = m.finish(gated(m, "x"))
    chosen = partial(chosen_by_a_log, model, tmp_path)
    [whole], parts = tasks_apart(model, lambda _: ()), tasks_apart(model, fuse)
    each = dict.fromkeys(parts, 1.0)
    assert [chosen(each), chosen(each | {whole: 2.1}), chosen(each | {whole: 1.9})] == [parts, parts, [whole]]
    assert chosen({parts[0]: 1.0}) == [whole]


def test_a_gate_that_lost_only_beside_its_norm_is_kept(tmp_path):
    m = Model(x=(1, 16))
    model = m.finish(gated(m, rms(m, "x")))
    [whole], halves = tasks_apart(model, lambda _: ()), tasks_apart(model, fuse)[-2:]
    norm, gate = tasks_apart(model, lambda graph: [each for each in fuse(graph) if each[0] == NORM])
    seconds = {whole: 10.7, norm: 1.1, gate: 7.1} | dict.fromkeys(halves, 4.6)
    assert chosen_by_a_log(model, tmp_path, seconds) == [norm, gate]


@pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
@pytest.mark.parametrize(
    ("keys", "core", "fixed"),
    [
        ("m=70,n=72,k=200,dtype=float16,bias=true,gate=silu", "wgmma", {"store": "tma", "multicast": "b"}),
        ("m=37,n=35,k=520,dtype=bfloat16,bias=true,gate=relu", "wgmma", {"split_k": 2}),
        ("m=37,n=35,k=520,dtype=float16,bias=true,gate=gelu", "mma", {"split_k": 2}),
        (f"m=150,n=72,k=200,dtype=float16,weight=constant,{FOLDED},moments=true", "wgmma", {"tile_m": 128}),
        (
            "m=600,n=72,k=24,dtype=bfloat16,weight=constant,gate=silu,norm=rms,gain=constant",
            "wgmma",
            {"turns": True, "tile_m": 128},
        ),
        ("m=150,n=72,k=64,dtype=float16,residual=add,residual_norm=true", "wgmma", {"tile_m": 128, "group_rows": 128}),
        (f"m=70,n=72,k=200,dtype=float16,weight=constant,{FOLDED},moments=true", "mma", {"tile_n": 64, "warp_n": 32}),
        ("m=9,n=35,k=40,gate=sigmoid", "simt", {}),
        (
            "m=3,n=35,k=136,dtype=float16,weight=constant,gate=silu,norm=layer,gain=constant,moments=true",
            "small_batch",
            {},
        ),
        ("m=2,n=35,k=200,dtype=float16,weight_dtype=uint4,group=64,bias=true,gate=silu,norm=rms", "small_batch", {}),
        ("m=9,n=24,k=256,dtype=bfloat16,weight_dtype=int8,gate=silu,norm=layer,moments=true", "decoding_wgmma", {}),
        ("m=3,n=35,k=133,bias=true,gate=silu,norm=rms,eps=0.5", "small_batch", {"rows": 2}),
    ],
)
def test_a_gpus_cores_are_right(keys, core, fixed):
    space = space_of(f"dense:{keys}", replace(H100, compute_units=4), f"dense.{core}", **fixed)
    assert emulated_failures([space.default]) == []


def test_the_workload_is_what_its_keys_say():
    x, w, bias, gain = normal(2, 40), normal(38, 40, scale=0.2), normal(38), normal(40)
    y = (x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * gain) @ w.T + bias
    kernel = autotune.build("dense:m=2,n=19,k=40,bias=true,gate=relu,norm=rms,eps=0.5", CPU)
    np.testing.assert_allclose(kernel(x, w, bias, gain), np.maximum(y[:, :19], 0) * y[:, 19:], atol=1e-4)
    for keys, message in (
        ("gate=relu,act=relu", "whole epilogue"),
        ("norm=rms,weight_dtype=int8,input_dtype=int8", "one float type"),
    ):
        with pytest.raises(WorkloadError, match=message):
            Task.parse(f"dense:m=1,n=1,k=1,{keys}")


@pytest.mark.parametrize(("means", "first"), [([0, 40, 0, 3], (1, 1)), ([0] * 4, (1e3, 100)), ([0] * 4, (1e4, 0))])
def test_a_folded_norm_holds_with_large_means_or_gains(means, first):
    x = (normal(4, 256) * np.c_[[1, 1, 1e-3, 0]] + np.c_[means]).astype(np.float16)
    w, gain, shift = (normal(*shape, dtype="float16", seed=at) for at, shape in enumerate([(8, 256), (256,), (256,)]))
    w *= 0.002
    gain[0], w[:, 0] = first  # whose product may be no float16, or which may dwarf the other gains
    x[:, 0] = means
    centred = x - x.astype(float).mean(1, keepdims=True)
    want = (centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * gain + shift) @ w.T.astype(float)
    workload = "dense:m=4,n=8,k=256,dtype=float16,weight=constant,norm=layer,gain=constant"
    assert space_of(workload, cpu_info()).default.schedule.name == "dense.small_batch"
    for got, own in zip(autotune.build(workload, CPU)(x, w, gain, shift), want, strict=True):
        assert_right(got, own, "float16")


def test_a_layer_norm_of_a_short_row_stays_a_kernel():
    space = space_of(f"dense:m=14,n=2,k=1,dtype=float16,weight=constant,{FOLDED}", cpu_info())
    assert space.schedules and all(each.name.startswith("sketch") for each in space.schedules)


def test_a_ranges_problems_hold_both_results():
    task = Task.parse(f"dense:m=1..80,n=240,k=16,dtype=float16,weight=constant,{FOLDED},moments=true")
    assert len(RangeProblems(task, 0).at(task.pointed({"m": 50})).expected) == 4 * 50 * (240 + 2)


def test_frozen_layers_are_joined_in_place_unless_a_log_has_only_the_parts(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = torch.nn.Linear(16, 24), torch.nn.Linear(16, 24)

        def forward(self, x):
            return self.gate(x).relu() * self.up(x)

    def run(fast):
        with torch.no_grad(), autotune.collect() as tasks:
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        return tasks

    torch.compiler.reset()
    model, x = Gated(), torch.randn(2, 5, 16)
    fast = torch.compile(model, backend="autotune", options={"freeze": True, "fallback": False, "target": CPU})
    joined = run(fast)
    assert [task.gate for task in joined] == ["relu"]
    from autotune.networks.torch.weights import _stacks

    [(parts, whole)] = _stacks.items()
    assert whole._array.data_ptr() == parts[0]._array.data_ptr()
    layers = [f"dense:m=10,n=24,k=16,weight=constant,bias=true{keys}" for keys in ("", ",act=relu,residual=mul")]
    assert [set(map(str, rivals())) for rivals in joined.counts.rivals] == [{str(joined[0]), *layers}]
    records = [record_of(each, space_of(each, cpu_info()).default) for each in layers]
    write_log(tmp_path / "parts.log", records)
    with autotune.apply_best(tmp_path / "parts.log", strict=True):
        assert list(map(str, run(fast))) == layers
    write_log(tmp_path / "one.log", records[:1])
    with autotune.apply_best(tmp_path / "one.log", strict=True), pytest.raises(NotTunedError, match="gate=relu"):
        run(fast)


def test_a_frozen_norm_is_folded_once_where_the_logs_call_for_it(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")

    class PostNorm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = torch.nn.LayerNorm(16), torch.nn.Linear(16, 24), torch.nn.Linear(24, 16)

        def forward(self, x):
            y = self.norm(x)
            return self.down(self.up(y).relu()) + y

    def run():
        with torch.no_grad(), autotune.collect() as tasks:
            assert_right(fast(x).numpy(), want, "float16")
        return tasks

    torch.compiler.reset()
    model, x = PostNorm().half(), (torch.randn(2, 5, 16) + 3).half()
    torch.nn.init.normal_(model.norm.weight), torch.nn.init.normal_(model.norm.bias)
    want = copy.deepcopy(model).double()(x.double()).detach().numpy()
    fast = torch.compile(model, backend="autotune", options={"freeze": True, "fallback": False, "target": CPU})
    usual = run()
    joined = [task for task in usual.counts.rivals[0]() if task not in usual]
    assert [(task.moments, task.residual_norm) for task in joined] == [(True, False), (False, True)]
    configs = (space_of(str(task), cpu_info(), "dense.small_batch").default for task in joined)
    write_log(tmp_path / "my.log", list(map(record_of, map(str, joined), configs)))
    launched = []
    monkeypatch.setattr(workspace, "enqueue", lambda own, *rest: launched.append(len(own)) or enqueue(own, *rest))
    with autotune.apply_best(tmp_path / "my.log", strict=True):
        assert run() == joined and launched == [2]


def test_a_cache_that_shifts_is_not_overwritten_while_it_is_read():
    torch = pytest.importorskip("torch")

    def function(cache, positions):
        return cache.index_copy_(0, positions, cache[:3] + 1)

    torch.compiler.reset()
    cache, positions = torch.arange(20.0).view(5, 4), torch.tensor([1, 2, 3])
    want = function(cache.clone(), positions)
    torch.compile(function, backend="autotune", options={"fallback": False, "target": CPU})(cache, positions)
    assert cache.equal(want)
