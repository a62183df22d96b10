"""Transposed convolutions: the definition, its products, the function, and ONNX's windows in up to three dimensions."""

import itertools
import random
import re

import pytest
from helpers import CPU, H100, TRANSPOSED, assert_right, cpu_info, failures, normal, random_configs, space_of
from onnx_models import Model, by_onnx_runtime, by_the_definitions

from autotune import Task, WorkloadError, ops
from autotune.codegen.kernels.gemm.phases import exact_products, filled_products
from autotune.dispatch.neighbours import distance
from autotune.jobs.cpu_peers import onnx_result
from autotune.language.reference import evaluate, values_over
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import read_model
from autotune.runtime import nvrtc
from autotune.runtime.targets import describe, resolve
from autotune.schedule.space import Space

pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


@pytest.mark.parametrize("workload", TRANSPOSED)
def test_the_definition_is_onnx_runtimes(workload):
    task = Task.parse(workload)
    inputs = task.definition.random_inputs(0)
    want = onnx_result(task, inputs)
    assert_right(evaluate(task.definition.output, inputs).reshape(want.shape), want)


def test_the_phases_write_each_pixel_once_with_its_own_taps():
    for w, kernel, stride, dilation, before, extra in itertools.product(
        (1, 4), (1, 3, 4), (1, 2, 4), (1, 2, 3), (0, 3), (0, 2)
    ):
        length = (w - 1) * stride + (kernel - 1) * dilation + 1 - before + extra
        if length < 1:
            continue
        window = f"kernel=1x{kernel},stride=1x{stride},dilation={dilation},pad=0x{before}x0x0,output_pad=0x{extra}"
        task, written = Task.parse(f"conv2d_transpose:n=1,h=1,w={w},ci=1,co=1,{window}"), []
        for product in exact_products(task):
            axes, taps = (product.a.axes[2], product.b.axes[1]), product.a.k_axes[1]
            places = values_over(product.places[1][1], axes)
            if product.channels == 1:  # otherwise it has no taps
                sources = values_over(product.a.access.indices[2], (*axes, taps))
                reached = places[..., None] + before - sources * stride
                assert set(reached.ravel()) <= set(range(0, kernel * dilation, dilation)), task
            written += [place for place in places.ravel() if 0 <= place < length]
        assert sorted(written) == list(range(length)), task
        assert sum(p.n * p.k for p in exact_products(task) if p.channels == 1) == kernel


def test_only_a_kernel_that_the_stride_does_not_divide_takes_several_products():
    tasks = [Task.parse(TRANSPOSED[i]) for i in (0, 1, 5, 2)]
    assert [[product.taps for product in exact_products(task)] for task in tasks] == [[1], [4], [2], [4, 2, 2, 1]]
    assert [len(filled_products(task)) for task in tasks] == [0, 0, 0, 1]
    assert space_of(f"{tasks[-1]},dtype=float16", H100).default.schedule.name.startswith("conv2d_transpose_phases")


def test_a_range_is_right_on_the_cpu_core():
    task = Task.parse("conv2d_transpose:n=1..3,h=1,w=1..40,ci=6,co=10,kernel=1x3,stride=1x2,pad=0x1,groups=2,bias=true")
    point = task.pointed({"n": 2, "w": 7})
    candidates = Space(point, cpu_info(), ["conv2d_transpose_phases.cpu"]).sample(random.Random(0), 1)
    assert failures(candidates, CPU, point.timed.definition) == []


def test_the_rest_of_a_ragged_vector_does_not_crash_nvrtc():
    space = space_of("conv2d_transpose:n=3,h=14,w=20,ci=16,co=20,kernel=3,stride=2,pad=0x3,bias=true", H100)
    knobs = {"vector": 16, "lines": 1, "threads": 128, "shares.tile_m": 32, "shares.tile_n": 32, "shares.thread_m": 4}
    source = space.adapt("sketch.shares:simt+map", knobs).plan.program().run[-1].source
    assert "for (int part" in source and nvrtc.compile_with_log(source, H100.architecture)[0]


def test_wide_stores_are_whole_vectors():
    [candidate] = random_configs(
        f"{TRANSPOSED[1]},dtype=float16", H100, "conv2d_transpose_phases.wgmma", 1, store="wide"
    )
    assert set(re.findall(r"(\S*)\bout\[", candidate.plan.program().run[-1].source)) == {"*(f16x8*)&"}


@pytest.mark.gpu
def test_random_configs_are_right_on_a_gpu():
    device = describe(resolve("cuda"))
    cases = itertools.product(TRANSPOSED, (("dtype=float16", "wgmma"), ("precision=tf32", "wgmma"), ("", None)))
    candidates = [c for w, (kind, pattern) in cases for c in random_configs(f"{w},{kind}", device, pattern, 2)]
    large = "conv2d_transpose:n=8,h=30,w=27,ci=128,co=96,kernel=4,stride=2,pad=1,dtype=float16,bias=true,residual=add"
    for fixed in ({"persistent": True}, {"split_k": 2}, {"patches": True}, {"multicast": "a"}, {"spread_rows": True}):
        candidates += random_configs(large, device, "conv2d_transpose_phases.wgmma", 3, store="wide", **fixed)
    candidates += [c for w in TRANSPOSED for c in random_configs(f"{w},dtype=bfloat16", device, "mma", 1)]
    assert failures(candidates, "cuda") == []


def test_the_function():
    x, w, bias = normal(2, 4, 5, 6), normal(8, 4, 4, 6), normal(8)
    window = "kernel=4,stride=2,pad=1,output_pad=1x0"
    task = Task.parse(f"conv2d_transpose:n=2,h=4,w=5,ci=6,co=8,{window},bias=true,act=relu")
    want = onnx_result(task, {"x": x, "w": w, "bias": bias})
    assert_right(ops.conv2d_transpose(x, w, bias, 2, 1, [1, 0], act="relu", target=CPU), want)
    assert ops.conv2d_transpose(x[:0], w, stride=2, target=CPU).shape == (0, 10, 12, 8)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"pad": 4}, "leaves no output"), ({"pad": "same"}, "only for conv2d"), ({"groups": 2}, "conv2d_transpose needs")],
)
def test_a_bad_call_names_the_cause(settings, cause):
    with pytest.raises(WorkloadError, match=cause):
        ops.conv2d_transpose(normal(1, 3, 3, 4), normal(2, 2, 2, 4), target=CPU, **settings)


def test_it_is_nearest_to_the_product_that_it_runs():
    task = Task.parse("conv2d_transpose:n=2,h=8,w=8,ci=64,co=32,kernel=2,stride=2")
    assert distance(task, Task.parse("dense:m=128,n=128,k=64")) == 0


def transposed(*w, **attributes):
    bias = normal(w[1] * attributes.get("group", 1))
    return lambda m: m.ConvTranspose("x", normal(*w), bias, **attributes)


WINDOW = {"kernel_shape": [2, 3, 2], "strides": [2, 2, 1], "pads": [1, 0, 1, 0, 1, 0]}


@pytest.mark.parametrize(
    ("sides", "node"),
    [
        ((7,), transposed(4, 3, 5, strides=[3], pads=[1, 2], output_padding=[1], group=2)),
        ((3, 5), transposed(4, 3, 3, 2, strides=[2, 3], dilations=[2, 1])),
        ((3, 5), transposed(4, 3, 3, 4, strides=[2, 2], auto_pad="SAME_UPPER")),
        ((3, 5), transposed(4, 3, 3, 1, strides=[2, 2], auto_pad="SAME_LOWER")),
        ((3, 5), transposed(4, 3, 3, 3, strides=[3, 2], output_shape=[10, 8])),
        ((3, 2, 4), transposed(4, 3, 3, 2, 2, strides=[2, 2, 1], pads=[1, 0, 0, 0, 1, 0], group=2)),
        ((3, 2, 4), transposed(4, 1, 2, 2, 2, strides=[3, 1, 1], dilations=[2, 1, 1], output_padding=[1, 0, 0])),
        ((5, 4, 3), lambda m: m.Conv("x", normal(6, 2, 2, 3, 2), normal(6), group=2, dilations=[2, 1, 1], **WINDOW)),
        ((5, 4, 3), lambda m: m.Conv("x", normal(3, 4, 2, 3, 3), auto_pad="SAME_LOWER", strides=[2, 2, 1])),
        ((4, 5, 3), lambda m: m.MaxPool("x", ceil_mode=1, dilations=[1, 1, 2], **WINDOW)),
        ((4, 5, 3), lambda m: m.AveragePool("x", ceil_mode=1, **WINDOW)),
        ((4, 5, 3), lambda m: m.AveragePool("x", count_include_pad=1, **WINDOW)),
    ],
)
def test_onnx_windows_are_onnx_runtimes(sides, node):
    m, x = Model(x=(2, 4, *sides)), normal(2, 4, *sides)
    model = m.finish(node(m))
    assert_right(by_the_definitions(model, [x])[0], by_onnx_runtime(model, x)[0])


def test_a_mean_that_the_standard_leaves_open_is_refused():
    m = Model(x=(1, 1, 4, 5, 3))
    with pytest.raises(WorkloadError, match="ceil_mode adds a window"):
        read_model(m.finish(m.AveragePool("x", ceil_mode=1, count_include_pad=1, **WINDOW))).require_complete()


def test_a_norm_and_an_activation_join_the_product():
    m, x = Model(x=(1, 4, 3, 5)), normal(1, 4, 3, 5)
    model = m.finish(m.Relu(m.norm(transposed(4, 3, 2, 2, strides=[2, 2], group=2)(m), 6)))
    assert_right(by_the_definitions(model, [x])[0], by_onnx_runtime(model, x)[0])
    graph = read_model(model).graph
    fuse(graph)
    [task] = [task for task, *_ in lower(graph).steps if task.op != "contiguous"]
    assert (task.op, task.bias, task.act, task.weight) == ("conv2d_transpose", True, "relu", "constant")
