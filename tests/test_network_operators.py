"""The net.* operators, in every sketch that the rules give them."""

import random

import numpy as np
import pytest
from helpers import CPU, H100, as_gpu, assert_right, cpu_info, failures, normal, space_of

import autotune
from autotune.execute.arrays import kind_of
from autotune.execute.executor import Executor
from autotune.language.reference import evaluate
from autotune.runtime.targets import open_device, resolve
from autotune.schedule.space import Space

WORKLOADS = [
    "net.elementwise:shape=3x7x24,formula=a/sigmoid/b/mul,a=24x0x1,b=168x24x1,dtype=float16",
    "net.elementwise:shape=2x20x12,formula=a/b/sub/log/0.1/leaky,a=240x1x20,b=0x0x-1,offsets=3x11,source=float16",
    "net.elementwise:shape=5x24,formula=a/b/div,a=24x1,b=1x0,source=float16/float32,dtype=float16",
    "net.reduce:shape=5x72,axes=1,kind=softmax,source=float32,dtype=float16",
    "net.pool:n=2,h=9,w=10,c=12,kernel=3,stride=2,pad=1,ceil=true",
    "net.pool:n=1,h=9,w=7,c=5,kernel=2x3,dilation=2,pad=1x2x0x1,kind=mean,dtype=bfloat16",
    "net.concat:rows=9,parts=16x3x8,dtype=float16",
    "net.pad:shape=3x5x8,before=0x6x1,after=0x2x0,mode=reflect",
    "net.pad:shape=5x8,before=1x0,after=0x3,value=-2.5",
    "net.reduce:shape=3x300x24,axes=1,kind=mean,dtype=float16",
    "net.reduce:shape=7x3x11x6,axes=0x2,kind=min",
    "net.reduce:shape=5x70x3,axes=1,kind=softmax",
    "net.reduce:shape=5x100,axes=1,kind=standardize,epsilon=1e-5",
    "net.resize:shape=2x5x4x8,size=2x9x7x8,steps=1x10x1x1,starts=0x-4x0x0,units=1x18x2x1,mode=linear",
]


# Each with a point in it.
RANGES = {
    "net.elementwise:shape=1..3x1..9x24,formula=a/b/mul,a=24x0x1,b=24..216/24x24x1,offsets=0..4x0": (2, 7, 168, 3),
    "net.pool:n=1..2,h=3..9,w=3..10,c=12,kernel=3,stride=2,pad=1,ceil=true,kind=mean": (2, 6, 5),
    "net.concat:rows=1..9,parts=8..32/8x3x1..8,dtype=float16": (5, 16, 3),
    "net.pad:shape=1..3x1..5x8,before=0x0..6x1,after=0x2x0,mode=reflect": (2, 4, 3),
    "net.reduce:shape=1..3x1..300x24,axes=1,kind=mean": (2, 77),
    "net.reduce:shape=1..9x1..100,axes=1,kind=standardize,epsilon=1e-5": (5, 37),
    "net.resize:shape=2..5x8,size=1..9x8,steps=4..10/2x1,starts=-7..4x0,units=2..18/2x1,mode=linear": (4, 7, 8, -3, 14),
    "contiguous:shape=1..3x1..20x12,perm=0x2x1,dtype=float16": (2, 11),
    "contiguous:shape=1..5x1..9,strides=-20..-2/2x-1,offset=0..3": (4, 7, -8, 1),
}


def pointed(workload):
    task = autotune.Task.parse(workload)
    return task.pointed(dict(zip(task.ranges, RANGES[workload], strict=True)))


def one_of_each_sketch(workload, device, count=1):
    names = [schedule.name for schedule in space_of(workload, device).schedules]
    return [c for name in names for c in space_of(workload, device, name).sample(random.Random(name), count, 3000)]


def test_gpu_style_kernels_are_right():
    configs = [config for workload in WORKLOADS for config in one_of_each_sketch(workload, as_gpu(cpu_info()))]
    configs = [config for config in configs if len(config.plan.stages) == 1]  # longer chains repeat these stages
    assert {"sketch.columns", "sketch.rows", "sketch.map"} <= {config.schedule.name for config in configs}
    assert failures(configs, CPU) == []


@pytest.mark.parametrize("workload", RANGES)
def test_gpu_style_kernels_take_their_sizes_at_run_time(workload):
    task, device = pointed(workload), open_device(resolve(CPU))
    program, fixed = Space(task, as_gpu(device.info)).default.plan.program(), task.timed.definition
    arrays = {x.name: np.abs(normal(*x.shape, scale=9)).astype(x.dtype) for x in fixed.inputs}
    like, out = arrays[fixed.inputs[0].name], ("out", fixed.output.shape, fixed.output.dtype)
    [got] = Executor(device, program).run_new(kind_of(like), like, list(arrays.values()), [out])
    want = evaluate(fixed.output, arrays)
    if task.op == "contiguous":
        assert np.array_equal(got, want)
    else:
        assert_right(got, want, task.dtype)


def test_they_compile_for_cuda():
    nvrtc = pytest.importorskip("autotune.runtime.nvrtc")
    programs = [space_of(workload, H100).default.plan.program() for workload in WORKLOADS]
    assert all(nvrtc.compile_cubin(launch.source, H100.architecture) for each in programs for launch in each.launches)


@pytest.mark.gpu
def test_on_cuda():
    device = autotune.runtime.targets.describe(autotune.runtime.targets.resolve("cuda"))
    assert failures([config for each in WORKLOADS for config in one_of_each_sketch(each, device, 6)], "cuda") == []
    for task in map(pointed, RANGES):
        assert failures(Space(task, device).sample(random.Random(0), 8, 3000), "cuda", task.timed.definition) == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("net.reduce:shape=2x1x3x4x5,axes=3x2", "net.reduce:shape=2x12x5,axes=1,kind=sum,epsilon=1"),
        ("net.reduce:shape=1..3x2..4/2x1..5,axes=2", "net.reduce:shape=2..12/2x1..5,axes=1"),
        ("net.elementwise:shape=2x3,formula=A/2/MUL,a=3x1", "net.elementwise:shape=6,formula=a/2.0/mul,a=1,offsets=0"),
        ("net.pool:n=1,h=4,w=4,c=1,kernel=2,stride=2,ceil=true", "net.pool:n=1,h=4,w=4,c=1,kernel=2x2,stride=2"),
    ],
)
def test_one_computation_has_one_string(one, other):
    task = autotune.Task.parse(one)
    assert task == autotune.Task.parse(other) == autotune.Task.parse(str(task))
    assert task.ranges == autotune.Task.parse(other).ranges


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("net.elementwise:shape=4,formula=a/add,a=1", "add comes before its arguments"),
        ("net.elementwise:shape=4,formula=a/b/add,a=1", "each needs its strides"),
        ("net.elementwise:shape=4,formula=a,a=-1", "give it an offset"),
        ("contiguous:shape=4,strides=-1..1", "negative throughout, or nowhere"),
        ("net.elementwise:shape=4,formula=a,a=1,source=float16/float32", "one for each operand"),
        ("net.pad:shape=4x4,before=1,after=1", "one number for each of the 2 axes"),
        ("net.reduce:shape=4,axes=1", "no axis 1"),
    ],
)
def test_mistakes_are_named(workload, message):
    with pytest.raises(autotune.WorkloadError, match=message):
        autotune.Task.parse(workload)


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_a_built_copy_takes_any_view_in_its_range():
    kernel = autotune.build("contiguous:shape=2..9x5,perm=1x0", CPU)
    assert all(np.array_equal(kernel(x.T), x.T) for x in (normal(2, 5), normal(9, 5)))
    with pytest.raises(autotune.WorkloadError, match="but the view given is contiguous:shape=10x5"):
        kernel(normal(10, 5).T)
