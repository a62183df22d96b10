"""The tensor cores' kernels, as generated for NVIDIA's GPUs, on the emulator."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from attention_cases import AWKWARD, inputs_of, is_close, numpy_attention
from cuda_emulator import COMPILER, complaint, emulated_failures, run_program
from helpers import H100, NVIDIA_OPENCL, PRODUCTS, TRANSPOSED, normal, numpy_dense, random_configs, space_of

from autotune import Task
from autotune.search.problems import random_problem
from autotune.spec.program import TensorMap

pytestmark = pytest.mark.skipif(not COMPILER, reason="g++ is not installed")

HOPPER = replace(H100, compute_units=3)  # so that a small shape has several tiles for each
AMPERE = replace(H100, capability=80, shared_bytes=163 << 10)
MMA_DEVICES = {"cuda": AMPERE, "opencl": replace(NVIDIA_OPENCL, max_threads=256)}
SMALL = {"tile_m": 32, "tile_n": 32, "warp_m": 16, "warp_n": 32, "tile_k": 16, "split_k": 1}

DENSE = "dense:m=150,n=136,k=200,bias=true,act=silu,residual=add"
DEEP = "dense:m=70,n=48,k=520,bias=true"
CONV = "conv2d:n=2,h=11,w=19,ci=32,co=40,kernel=3,pad=1,bias=true,residual=add,post=relu,dtype=float16"
ATTENTION = "attention:b=3,heads=2,kv_heads=1,q=90,kv=150,d=72,causal=true,kv_lengths=true,dtype=float16"


@pytest.mark.parametrize("dialect", MMA_DEVICES)
def test_each_mma_core_is_right_at_ragged_edges(dialect):
    cases = [
        (PRODUCTS[0], "dense.split_mma", {"stages": 3, "split_k": 2}),
        ("conv2d:n=1,h=7,w=6,ci=12,co=19,kernel=3,pad=1,residual=add", "conv2d_nhwc.split_mma", {"warp_m": 32}),
        (f"{PRODUCTS[5]},dtype=float16", "batch_matmul.mma", {"tile_k": 32}),
        (f"{PRODUCTS[5]},dtype=bfloat16", "batch_matmul.mma", {"tile_k": 64, "stages": 2}),
    ]
    device = MMA_DEVICES[dialect]
    assert emulated_failures([space_of(w, device, name, **SMALL | knobs).default for w, name, knobs in cases]) == []


@pytest.mark.parametrize(
    ("device", "core", "fixed"),
    [(NVIDIA_OPENCL, "split_mma", SMALL), (HOPPER, "split_tf32", {})],
    ids=["mma", "wgmma"],
)
def test_a_split_keeps_float32_accuracy_and_infinities(device, core, fixed):
    x, w = np.abs(normal(32, 64)), np.abs(normal(32, 64, seed=1))
    x[0, 5], x[1, 6], x[2, 7], w[3, 5] = np.inf, -np.inf, np.nan, 1
    x[4:7, 0] = np.finfo(np.float32).max, -3.4021e38, 3.4005e38  # the first two would round to infinity
    w[:, 0] = 0.5
    program = space_of("dense:m=32,n=32,k=64", device, f"dense.{core}", **fixed).default.plan.program()
    got = run_program(program, {"x": x, "w": w})["out"].view(np.float32).reshape(32, 32)
    np.testing.assert_allclose(got, numpy_dense(x, w), rtol=2e-6)


@pytest.mark.parametrize(
    ("workload", "schedule", "fixed"),
    [
        (f"{DENSE},dtype=float16", "dense.wgmma", {"persistent": True, "store": "tma", "multicast": "b"}),
        (f"{DENSE},precision=tf32", "dense.wgmma", {"multicast": "a", "swizzle": 32, "spread_rows": True}),
        (f"{DEEP},dtype=bfloat16", "dense.wgmma", {"split_k": 3, "store": "direct", "swizzle": 64}),
        (f"{PRODUCTS[5]},dtype=bfloat16", "batch_matmul.wgmma", {}),
        (f"{PRODUCTS[9]},dtype=float16", "conv2d_nhwc.wgmma", {"multicast": "a"}),
        (CONV, "conv2d_nhwc.wgmma", {"keep_weights": True, "store": "tma"}),
        (f"{TRANSPOSED[0]},dtype=float16", "conv2d_transpose_phases.wgmma", {"store": "wide"}),
    ],
)
def test_each_kind_of_wgmma_kernel_is_right(workload, schedule, fixed):
    assert emulated_failures(random_configs(workload, HOPPER, schedule, 1, **fixed)) == []


@pytest.mark.parametrize("weight", ["gate=silu,norm=rms", "weight_dtype=uint4,group=32"])
def test_few_rows_prefetch_their_weights_before_they_wait(weight):
    workload = f"dense:m=2,n=35,k=1120,dtype=float16,weight=constant,{weight}"
    [candidate] = random_configs(workload, HOPPER, "dense.small_batch", 1, prefetch=2, tile_k=8, split_k=1)
    body = candidate.plan.program().run[0].source.partition("__global__")[2]
    assert body.index("prefetch_line(") < body.index("await_kernel_ahead(")
    assert emulated_failures([candidate]) == []


def test_one_kernel_of_a_range_is_right_at_two_points():
    task = Task.parse("conv2d:n=1..3,h=4..30,w=4..30,ci=32,co=24,kernel=3,pad=1,dtype=float16")
    [config] = random_configs(str(task), HOPPER, "conv2d_nhwc.wgmma", 1, patches=False)
    for point in ({"n": 2, "h": 9, "w": 21}, {"n": 1, "h": 4, "w": 4}):
        assert complaint(config.plan.unbound().at(point), random_problem(task.at(point).definition, 0)) is None


@pytest.mark.parametrize(
    ("workload", "device", "core", "fixed"),
    [
        (f"attention:{AWKWARD[1]},dtype=bfloat16", MMA_DEVICES["opencl"], "mma", {"stages": 3}),
        (f"attention:{AWKWARD[3]},dtype=bfloat16", MMA_DEVICES["opencl"], "mma", {"stages": 1}),
        (f"attention:{AWKWARD[2]},dtype=float16", AMPERE, "mma", {}),
        (ATTENTION, HOPPER, "wgmma", {"lazy": True, "pipelined": True, "turns": True}),
        (ATTENTION, HOPPER, "wgmma", {"lazy": False, "pipelined": False, "persistent": True, "store": "tma"}),
    ],
)
def test_tensor_cores_attend(workload, device, core, fixed):
    [config], task = random_configs(workload, device, f"attention.{core}", 1, **fixed), Task.parse(workload)
    inputs = inputs_of(task)
    got = run_program(config.plan.program(), inputs)["out"].view(inputs["q"].dtype).reshape(inputs["q"].shape)
    assert is_close(got, numpy_attention(task, inputs), task.dtype), config.knobs


def test_wgmma_attends_from_views_into_a_view():
    """Each is two of the heads of an array that has its positions before its heads."""
    task, firsts = Task.parse("attention:b=2,heads=2,q=70,kv=70,d=24,dtype=float16"), {"q": 0, "k": 2, "v": 4, "out": 1}
    whole = normal(2, 70, 6, 24, dtype="float16")
    layout = {f"{name}.start": first * 24 for name, first in firsts.items()}
    layout |= {f"{name}.{axis}": step for name in firsts for axis, step in enumerate((70 * 6 * 24, 24, 6 * 24))}
    [config] = random_configs(str(task), HOPPER, "attention.wgmma", 1, store="tma")
    program = config.plan.for_views().at(layout)
    program = replace(program, buffers=tuple(replace(each, nbytes=whole.nbytes) for each in program.buffers))
    got = run_program(program, dict.fromkeys("qkv", whole))["out"].view(np.float16).reshape(whole.shape)
    inputs = {name: whole[:, :, first : first + 2].swapaxes(1, 2) for name, first in firsts.items()}
    assert is_close(got[:, :, 1:3].swapaxes(1, 2), numpy_attention(task, inputs), "float16")
    assert np.isnan(np.delete(got, [1, 2], axis=2)).all()


def test_a_row_of_nan_does_not_stop_the_rescaling_of_others():
    q, k, v = (normal(1, 1, rows, 64, dtype="float16", seed=seed) for seed, rows in enumerate((64, 256, 256)))
    k[0, 0, 200] = 4 * q[0, 0, 0]  # the first query's peak comes late, and its thread also holds the ninth
    q[0, 0, 8] = np.nan
    workload, fixed = "attention:b=1,heads=1,q=64,kv=256,d=64,dtype=float16", {"split_kv": 1, "tile_kv": 64}
    program = space_of(workload, HOPPER, "attention.wgmma", lazy=True, **fixed).default.plan.program()
    got = run_program(program, {"q": q, "k": k, "v": v})["out"].view(np.float16)
    np.testing.assert_allclose(got[:64], v[0, 0, 200], atol=1e-2)


TILE = {"tile_m": 64, "tile_n": 48, "swizzle": 128, "boxes": 1, "stages": 2, "multicast": "none", "store": "tma"}
SOUND = {
    "wgmma": ("dense.wgmma", HOPPER, TILE | {"split_k": 1}),
    "split": ("dense.wgmma", HOPPER, TILE | {"split_k": 2}),
    "mma": ("dense.mma", AMPERE, SMALL | {"tile_k": 32, "stages": 3}),
}


@cache
def sound_program(kind):
    schedule, device, fixed = SOUND[kind]
    plan = space_of(f"{DEEP},dtype=float16", device, schedule, **fixed).default.plan
    program, problem = plan.program(), random_problem(plan.definition, 0)
    assert complaint(program, problem) is None
    return program, problem


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "message"),
    [
        ("wgmma", "wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "elements are wrong"),
        ("wgmma", "await_barrier(&full", "(void)(&full", "still loading|more arrivals"),
        ("wgmma", "0x40000040ull", "0x80000040ull", "elements are wrong"),
        ("wgmma", "await_stores_read();", "", "before TMA has read"),
        ("wgmma", "&empty[stage], 4", "&empty[stage], 5", "deadlock"),
        ("split", "barrier.cluster.wait;", "", "second arrival"),
        ("mma", "cp.async.wait_group 1", "cp.async.wait_group 2", "elements are wrong"),
        ("mma", "__syncthreads();", "", "elements are wrong"),
    ],
)
def test_a_mistake_in_a_kernel_is_found(kind, right, wrong, message):
    program, problem = sound_program(kind)
    *others, launch = program.run
    assert right in launch.source
    mistaken = replace(program, run=(*others, replace(launch, source=launch.source.replace(right, wrong))))
    assert re.search(message, complaint(mistaken, problem) or "")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"swizzle_bytes": 16}, "elements are wrong"), ({"start": 8}, "multiple of 16"), ({"start": 16}, "out of bounds")],
)
def test_a_mistake_in_a_tensor_map_is_found(change, message):
    program, problem = sound_program("wgmma")
    [launch] = program.run
    arguments = tuple(replace(each, **change) if isinstance(each, TensorMap) else each for each in launch.arguments)
    assert message in complaint(replace(program, run=(replace(launch, arguments=arguments),)), problem)
