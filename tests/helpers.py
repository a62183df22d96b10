"""Devices, awkward workloads and plain NumPy versions of the operators."""

import math
import random
from contextlib import closing
from dataclasses import replace

import numpy as np

from autotune import Task
from autotune.logs.record import Record
from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Measurement
from autotune.runtime.targets import describe, resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import numpy_dtype

CPU = "opencl:cpu"
H100 = DeviceInfo("cuda", "H100", 132, 1024, 227 << 10, 50 << 20, 1.98e9, 3.35e12, capability=90)
NVIDIA_OPENCL = replace(H100, kind="opencl", shared_bytes=(48 << 10) - 64)
TOLERANCES = {"float32": 5e-5, "float16": 3e-3, "bfloat16": 2e-2}

PRODUCTS = [
    "dense:m=127,n=131,k=257,bias=true,act=gelu",
    "dense:m=1,n=1,k=1",
    "dense:m=4,n=768,k=2048",
    "dense:m=7,n=65,k=129,weight=constant,residual=mul,post=sigmoid",
    "dense:m=200,n=136,k=328,bias=true,act=hardswish,residual=add,post=relu6",
    "batch_matmul:b=3,m=33,n=40,k=72,bias=true,act=gelu_tanh,residual=add",
    "conv2d:n=1,h=23,w=40,ci=16,co=16,kernel=3,pad=1,bias=true,residual=add,post=relu",
    "conv2d:n=2,h=9,w=11,ci=8,co=24,kernel=1x7,pad=0x3,weight=constant",
    "conv2d:n=2,h=9,w=11,ci=24,co=8,kernel=7x1,pad=3x0,act=silu",
    "conv2d:n=3,h=13,w=10,ci=72,co=40,kernel=3,stride=2x1,pad=0x0x1x1,bias=true",
    "conv2d:n=1,h=12,w=15,ci=16,co=19,kernel=3,dilation=2x3,pad=1x1x0x0",
    "conv2d:n=2,h=19,w=17,ci=3,co=32,kernel=5,stride=2,pad=same,weight=constant,bias=true,act=relu",
    "conv2d:n=1,h=7,w=6,ci=64,co=48,kernel=3,pad=1,groups=2,bias=true,residual=add",
]
WINOGRAD = [
    f"conv2d:n=1,h=23,w=40,ci=16,co=16,kernel=3,pad={pad},bias=true,residual=add,post=relu"
    for pad in ("1", "0", "2", "0x0x1x1")
] + ["conv2d:n=3,h=5,w=7,ci=19,co=21,kernel=3,pad=1,weight=constant", "conv2d:n=1,h=3,w=3,ci=1,co=1,kernel=3"]
DEPTHWISE = [
    "conv2d:n=2,h=13,w=11,ci=24,co=24,kernel=3,pad=1,groups=24,bias=true,act=relu6,weight=constant",
    "conv2d:n=1,h=14,w=9,ci=19,co=19,kernel=5,stride=2,pad=same,groups=19,residual=add",
    "conv2d:n=1,h=10,w=10,ci=12,co=24,kernel=3,dilation=2,pad=2,groups=12,bias=true",
    "conv2d:n=1,h=9,w=10,ci=20,co=20,kernel=3x2,pad=1,groups=5,act=silu",
]
TRANSPOSED = [
    "conv2d_transpose:n=2,h=9,w=11,ci=16,co=24,kernel=2,stride=2,bias=true,act=relu",
    "conv2d_transpose:n=3,h=13,w=10,ci=72,co=40,kernel=4,stride=2,pad=1,weight=constant,bias=true,residual=add",
    "conv2d_transpose:n=2,h=7,w=6,ci=64,co=48,kernel=3,stride=2,pad=1,output_pad=1,groups=2,bias=true,residual=mul",
    "conv2d_transpose:n=1,h=3,w=4,ci=5,co=3,kernel=3x1,stride=4x2,dilation=2,pad=0x1x2x0,output_pad=1x0,bias=true",
    "conv2d_transpose:n=1,h=1,w=150,ci=8,co=9,kernel=1x7,stride=1x3,dilation=2,pad=0x5",
    "conv2d_transpose:n=2,h=1,w=70,ci=32,co=16,kernel=1x16,stride=1x8,pad=0x4,bias=true",
]
COPIES = [
    "contiguous:shape=5x12x20x8,perm=0x3x1x2",
    "contiguous:shape=7x33x9,perm=2x1x0,dtype=float16",
    "contiguous:shape=32x48,perm=1x0,dtype=uint8",
    "contiguous:shape=6x10x16,strides=-320x32x1,offset=1,dtype=int16",
    "contiguous:shape=4x6x24,strides=0x1x-6,dtype=complex128",
    "contiguous:shape=2x3x2x3x2x3x2x3,perm=7x0x6x1x5x2x4x3,dtype=int64",
]


def cpu_info():
    return describe(resolve(CPU))


def as_gpu(info):
    """Makes the generator write GPU-style kernels for a CPU device."""
    return replace(info, is_cpu=False, vector_lanes=1, compute_units=8, shared_bytes=48 << 10, max_threads=256)


def device_of(target):
    """A record names its device. Its limits stand here, so a file for a new sort of device needs a line."""
    like = {
        ("cuda", True): H100,
        ("opencl", True): NVIDIA_OPENCL,
        ("opencl", False): replace(cpu_info(), vector_lanes=16),
    }[target.kind, "H100" in target.device or "H200" in target.device]
    return replace(like, name=target.device, compute_units=target.compute_units)


def space_of(workload, device, pattern=None, **fixed):
    return Space(Task.parse(workload), device, [pattern] if pattern else (), fixed)


def random_configs(workload, device, pattern, count, **fixed):
    return space_of(workload, device, pattern, **fixed).sample(random.Random(f"{workload} {pattern}"), count, 3000)


def failures(candidates, target, fixed=None):
    """Runs each through the measurer's whole check, and describes those that do not pass.

    Those of a range are checked against the `fixed` definition at their point.
    """
    assert candidates
    problems = {each: random_problem(fixed or each, 0) for each in {c.plan.definition for c in candidates}}
    with closing(LocalMeasurer(resolve(target), timeout=20, compile_timeout=120)) as measurer:
        futures = [measurer.submit(problems[c.plan.definition], [c.plan.program()])[0] for c in candidates]
        results = [future.result() for future in futures]
    return [
        f"{c.schedule.op} {c.plan.definition.output.shape} {c.plan.definition.output.dtype} {c.schedule.name}"
        f" {c.knobs}: {result}"
        for c, result in zip(candidates, results, strict=True)
        if result.status != "ok"
    ]


def record_of(workload, candidate, seconds=1e-3, status="ok", confirmed=False, device=None, time=None):
    measurement = Measurement(status, (seconds,) if status == "ok" else ())
    device = device or candidate.plan.device
    record = Record.of(Task.parse(workload), device, candidate.schedule.name, candidate.knobs, measurement, confirmed)
    record.result.time = time or record.result.time
    return record


def normal(*shape, dtype="float32", scale=1.0, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return values.astype(numpy_dtype(dtype))


def assert_right(got, want, dtype="float32"):
    got = np.asarray(got, np.float64)
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= TOLERANCES[dtype] * np.abs(want).max()


def numpy_dense(x, w):
    return x.astype(np.float64) @ w.astype(np.float64).swapaxes(-1, -2)


def numpy_conv(x, w, stride=(1, 1), pad=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    x = np.pad(x.astype(np.float64), ((0, 0), pad[0::2], pad[1::2], (0, 0)))
    reach = [(size - 1) * step + 1 for size, step in zip(w.shape[1:3], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    windows = windows.reshape(*windows.shape[:3], groups, -1, *w.shape[1:3])
    y = np.einsum("nhwgcrs,gorsc->nhwgo", windows, w.astype(np.float64).reshape(groups, -1, *w.shape[1:]))
    return y.reshape(*y.shape[:3], -1)


NUMPY_ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "silu": lambda y: y / (1 + np.exp(-y)),
    "hardswish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2,
}
