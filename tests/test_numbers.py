"""Values that rounding could spoil: activations far from one, and long sums of one sign."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from helpers import CPU, as_gpu, cpu_info, failures, space_of

import autotune
from autotune import Task, ops
from autotune.language.activations import ACTIVATIONS
from autotune.language.expr import call, compute, tensor
from autotune.language.reference import evaluate
from autotune.runtime.targets import describe, resolve
from autotune.schedule.space import Space

TARGETS = ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")


def sigmoid(x):
    return 1 / (1 + math.exp(-x)) if x > -700 else 0.0


EXACT = {
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_an_activation_is_right_relative_to_its_own_value(act, target):
    far = np.geomspace(1e-37, 3.4e38, 1024)
    x = np.concatenate([far, -far, np.linspace(-100, 20, 6144)]).astype("float32")
    got = ops.dense(np.ones((1, 1), "float32"), x[:, None], act=act, target=target)[0]
    np.testing.assert_allclose(got, [EXACT[act](float(each)) for each in x], rtol=5e-5, atol=1e-41)


def test_the_reference_has_the_far_tail_of_the_normal_distribution():
    points, x = np.linspace(-36, 9, 3001), tensor("x", (3001,), "float32")
    got = evaluate(compute("y", x.shape, "float32", lambda i: call("normal_cdf", x[i])), {"x": points})
    np.testing.assert_allclose(got, [math.erfc(-each / math.sqrt(2)) / 2 for each in points], rtol=1e-8)


def of_one_sign(workload):
    """Equal terms, whose rounding errors all point one way."""
    task = Task(Task.parse(workload)._operator, Task.parse(workload).values)
    shapes = [task.definition.shape_of(each) for each in task.definition.inputs]
    task.definition = replace(task.definition, make_inputs=lambda rng: [np.full(shape, 0.7) for shape in shapes])
    return task


# With the knobs that leave the most to one thread.
SERIAL = {"vector": [1], "split_k": [1], "team": [1, 2], "tile_k": [8, 16, 32]}
LONG_SUMS = [
    ("net.reduce:shape=4x224x224,axes=1x2,kind=mean", False, ["sketch.map", "sketch.rows"]),
    ("net.reduce:shape=50177x16,axes=0,kind=sum", True, ["sketch.columns"]),
    ("dense:m=3,n=5,k=50177", False, ["dense.cpu", "dense.small_batch"]),
    ("conv2d:n=1,h=7,w=7,ci=300,co=2,kernel=7", False, ["conv2d_nhwc.cpu"]),
    ("dense:m=8,n=8,k=12289", True, ["dense.simt"]),
]


@pytest.mark.parametrize(("workload", "is_gpu", "schedules"), LONG_SUMS)
def test_a_long_sum_of_one_sign_holds_the_tolerance(workload, is_gpu, schedules):
    task, device = of_one_sign(workload), as_gpu(cpu_info()) if is_gpu else cpu_info()
    serial = SERIAL | ({"team": [2]} if is_gpu else {})
    candidates = [Space(task, device, [name], serial).sample(random.Random(0), 1, 3000)[0] for name in schedules]
    assert failures(candidates, CPU) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "workload",
    [
        "net.reduce:shape=600x224x224,axes=1x2,kind=mean",
        "net.reduce:shape=50177x600,axes=0,kind=sum",
        "dense:m=32,n=32,k=200000",
        "dense:m=32,n=32,k=65536,dtype=float16",
        "dense:m=32,n=32,k=32768,precision=tf32",
    ],
)
def test_long_sums_of_one_sign_on_every_core(workload):
    task, device = of_one_sign(workload), describe(resolve("cuda"))
    spaces = [Space(task, device, [each.name], {"split_k": [1]}) for each in Space(task, device).schedules]
    assert failures([each for space in spaces for each in space.sample(random.Random(0), 2, 3000)], "cuda") == []


def test_a_long_sum_keeps_an_infinity():
    x = np.ones((2, 50177), "float32")
    x[0, 5] = np.inf
    assert ops.dense(x, np.ones((1, 50177), "float32"), target=CPU).tolist() == [[np.inf], [50177]]


@pytest.mark.parametrize(
    "workload",
    [
        "einsum:a=ijkl,b=lm,out=mij,i=5,j=12,k=33,l=7,m=18",
        "einsum:a=ijk,out=ki,i=17,j=200,k=19",
        "conv2d:n=1,h=28,w=28,ci=64,co=64,kernel=3,groups=8,pad=1",
        "net.reduce:shape=200x40,axes=0,kind=softmax",
    ],
)
def test_an_opencl_kernel_unrolls_only_so_much(workload):
    candidates = space_of(workload, cpu_info()).sample(random.Random(0), 25)
    assert max(launch.source.count(";") for each in candidates for launch in each.plan.program().run) < 1000


@autotune.workload
def chained(terms: int, tensors: int):
    x = y = autotune.tensor("x", (4,))
    for _ in range(tensors):
        y = autotune.compute((4,), lambda i, y=y: sum((x[i] for _ in range(terms)), y[i]))
    return y


@pytest.mark.parametrize(("terms", "tensors"), [(220, 1), (1, 100), (320, 1), (5000, 1), (10, 60), (1, 3000)])
def test_a_deep_definition_runs_or_is_refused_clearly(terms, tensors):
    try:
        got = autotune.build(chained(terms, tensors), CPU)(np.ones(4, "float32"))
    except autotune.WorkloadError as error:
        assert "nested too deeply" in str(error) and terms * tensors > 220
    else:
        assert got.tolist() == [terms * tensors + 1] * 4
