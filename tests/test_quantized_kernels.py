"""Quantized products on every core: PoCL runs the plain ones, and the emulator those of tensor cores."""

from dataclasses import replace

import numpy as np
import pytest
from cuda_emulator import COMPILER, emulated_failures, run_program
from helpers import (
    CPU,
    H100,
    NVIDIA_OPENCL,
    as_gpu,
    assert_right,
    cpu_info,
    failures,
    numpy_dense,
    random_configs,
    space_of,
)
from quantized_cases import EIGHT_BIT, FLOAT8, QDQ, WEIGHT_ONLY, codes

from autotune import Task, WorkloadError
from autotune.jobs.unquantized import in_floats
from autotune.language.reference import evaluate
from autotune.runtime import nvrtc
from autotune.runtime.targets import describe, resolve
from autotune.schedule.cores import wgmma
from autotune.schedule.space import Space
from autotune.spec.dtypes import numpy_dtype

emulated = pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
HOPPER = replace(H100, compute_units=2)
AMPERE = replace(H100, capability=80, shared_bytes=163 << 10)


def test_the_plain_cores_are_right():
    cpu, gpu = cpu_info(), as_gpu(cpu_info())
    cases = [
        (WEIGHT_ONLY[1], cpu, "cpu", {"pack_b": False, "vector": 8, "vectors": 2}),
        (EIGHT_BIT[0], cpu, "cpu", {"vector": 4, "vectors": 1}),
        (EIGHT_BIT[7], cpu, "window", {}),
        (WEIGHT_ONLY[2], gpu, "simt", {"tile_k": 8}),
        (WEIGHT_ONLY[0], gpu, "small_batch", {"rows": 1, "columns": 1}),
        (QDQ[0], cpu, "cpu", {"vector": 4, "vectors": 1}),
        (QDQ[1], gpu, "simt", {"tile_k": 8}),
    ]
    assert failures([space_of(w, device, core, **fixed).default for w, device, core, fixed in cases], CPU) == []


@emulated
@pytest.mark.parametrize(
    ("workload", "device", "core", "fixed"),
    [
        (
            WEIGHT_ONLY[0],
            HOPPER,
            "decoding_wgmma",
            {"split_k": 1, "tile_k": 256, "group_lines": 128, "instruction": "wgmma"},
        ),
        (WEIGHT_ONLY[1], HOPPER, "decoding_wgmma", {"persistent": True, "multicast": "a"}),
        (WEIGHT_ONLY[3], HOPPER, "decoding_wgmma", {"split_k": 3, "store": "direct"}),
        (WEIGHT_ONLY[4], HOPPER, "decoding_wgmma", {"store": "tma"}),
        (WEIGHT_ONLY[5], HOPPER, "decoding_wgmma", {"tile_k": 128}),  # whose last step has a box beyond k
        (WEIGHT_ONLY[1], HOPPER, "decoding_wgmma", {"instruction": "mma", "tile_m": 16, "group_lines": 128}),
        (WEIGHT_ONLY[0], AMPERE, "small_batch_mma", {"columns": 32, "warps_k": 2, "warps_n": 2}),
        (WEIGHT_ONLY[3], HOPPER, "small_batch_mma", {"rows": 16, "prefetch": 1}),
        (WEIGHT_ONLY[1], AMPERE, "mma", {"split_k": 2}),
        (WEIGHT_ONLY[6], replace(NVIDIA_OPENCL, max_threads=256), "mma", {}),
        (WEIGHT_ONLY[7], AMPERE, "mma", {}),
        (WEIGHT_ONLY[9], AMPERE, "small_batch", {"rows": 2, "columns": 1}),
        (EIGHT_BIT[0], HOPPER, "wgmma", {"split_k": 2}),
        (EIGHT_BIT[1], AMPERE, "simt", {}),
        (EIGHT_BIT[2], HOPPER, "wgmma", {"store": "tma"}),
        (EIGHT_BIT[3], AMPERE, "mma", {}),  # which has no fp8, and decodes it
        (EIGHT_BIT[4], HOPPER, "mma", {}),
        (EIGHT_BIT[5], AMPERE, "mma", {}),
        (EIGHT_BIT[6], HOPPER, "wgmma", {"patches": True}),
        (QDQ[0], HOPPER, "wgmma", {"store": "tma"}),
        (QDQ[2], HOPPER, "mma", {}),
    ],
)
def test_a_gpus_cores_are_right(workload, device, core, fixed):
    assert emulated_failures([space_of(workload, device, core, **fixed).default]) == []


@emulated
def test_a_range_is_right_at_a_ragged_size():
    point = Task.parse(WEIGHT_ONLY[0].replace("m=3", "m=1..300")).pointed({"m": 21})
    assert emulated_failures([Space(point, HOPPER, ["decoding_wgmma"]).default], point.timed.definition) == []


@emulated
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_long_fp8_sum_of_one_sign_holds_the_tolerance(dtype, monkeypatch):
    workload = f"dense:m=8,n=8,k=16384,dtype={dtype},input_dtype={FLOAT8},weight_dtype={FLOAT8},x_scale=none"
    x, w = (np.abs(codes(FLOAT8, 8, 16384, seed=seed)) for seed in range(2))

    def check():
        program = space_of(workload, HOPPER, "wgmma", split_k=1).default.plan.program()
        got = run_program(program, {"x": x, "w": w, "scales": np.full(8, 2.0**-26, "float32")})["out"]
        assert_right(got.view(numpy_dtype(dtype)).reshape(8, 8), numpy_dense(x, w) * 2.0**-26, dtype)

    check()
    monkeypatch.setitem(wgmma._FLOAT8_CHAINS, dtype, 16384)
    with pytest.raises(AssertionError):  # so the emulator does cut its sums short
        check()


@emulated
def test_scales_and_zero_points_that_float16_cannot_hold():
    """A nearly constant group has a tiny scale and a huge zero point."""
    values, x = codes("uint4", 8, 64), np.full((8, 64), 300, "float16")
    scales, zeros = np.float32([[1e-9, 1e-14]] * 8), np.float32([[8, -1e6]] * 8)
    inputs = {"x": x, "w": values[:, ::2] | values[:, 1::2] << 4, "scales": scales, "zeros": zeros}
    workload = "dense:m=8,n=8,k=64,input_dtype=float16,weight_dtype=uint4,group=32"
    got = run_program(space_of(workload, AMPERE, "mma").default.plan.program(), inputs)["out"]
    want = numpy_dense(x, (values - zeros.repeat(32, 1).astype(np.float64)) * scales.repeat(32, 1))
    assert_right(got.view(np.float32).reshape(8, 8), want, "float16")


def test_qdq_rounds_between_the_two_activations():
    task = Task.parse("dense:m=6,n=1,k=1,weight_dtype=int8,post=relu,residual=add,act=relu6,bias=true,qdq=uint8")
    assert str(task).endswith("weight_dtype=int8,qdq=uint8,bias=true,act=relu6,residual=add,post=relu")
    assert len({Task.parse(f"dense:m=6,n=1,k=1,weight_dtype=int8,qdq=int8,{key}=silu") for key in ("act", "post")}) == 2
    given = {"x": [-3, -0.75, -0.25, 0.1, 4.2, 0], "w": 1, "scales": 1, "bias": 1, "residual": [0.1] * 5 + [-2]}
    given |= {"qdq_scale": 0.5, "qdq_zero": 247}
    inputs = {t.name: np.array(given[t.name], t.dtype).reshape(t.shape) for t in task.definition.inputs}
    assert_right(evaluate(task.definition.output, inputs).ravel(), np.array([0.1, 0.1, 1.1, 1.1, 4.1, 0]))
    for keys in ("qdq=int8", "weight_dtype=int8,qdq=int8,epilogue=a/exp"):
        with pytest.raises(WorkloadError, match="qdq needs"):
            Task.parse(f"dense:m=6,n=1,k=1,{keys}")


def test_a_tile_of_codes_is_finished_before_any_is_stored():
    """Or each load of a scale would wait for the store before it."""
    workload = "dense:m=256,n=256,k=256,dtype=int8,weight_dtype=int8,qdq=int8,bias=true,residual=add"
    source = space_of(workload, H100, "dense.wgmma", store="tma").default.plan.program().run[-1].source
    loads, _, stores = source.rpartition("for (int j")
    assert "&by_column" in loads and "] = finished[" in stores and "&by_column" not in stores


def test_all_of_a_gpus_configs_share_one_packed_weight():
    workload = "dense:m=16,n=512,k=1024,dtype=bfloat16,weight_dtype=uint4,group=128"
    candidates = [
        each
        for schedule in space_of(workload, H100).schedules
        for each in random_configs(workload, H100, schedule.name, 2, pack_a=[False])
    ]
    assert len({each.schedule for each in candidates}) == 5
    [packing] = {each.plan.program().prepare for each in candidates}
    packed = sum(each.nbytes for each in candidates[0].plan.program().with_role("packed"))
    assert packed == 512 * (1024 // 2 + 8 * 4 + 4)
    assert not {name for each in candidates for launch in each.plan.program().run for name in launch.buffers} & {
        "w",
        "scales",
        "zeros",
    }
    assert len(packing) == 3


def test_the_kernels_compile():
    pytest.importorskip("cuda.bindings")
    cases = [(WEIGHT_ONLY[0], H100, "decoding_wgmma"), (WEIGHT_ONLY[3], AMPERE, "mma"), (EIGHT_BIT[0], H100, "wgmma")]
    cases += [(EIGHT_BIT[3], H100, "wgmma"), (EIGHT_BIT[4], replace(AMPERE, capability=89), "mma")]
    cases += [(WEIGHT_ONLY[4], replace(AMPERE, capability=75, shared_bytes=64 << 10), "small_batch")]
    for workload, device, core in cases:
        assert nvrtc.compile_cubin(
            space_of(workload, device, core).default.plan.program().run[0].source, device.architecture
        )


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WEIGHT_ONLY + EIGHT_BIT + QDQ)
def test_random_configs_on_a_gpu(workload):
    assert failures(random_configs(workload, describe(resolve("cuda")), None, 8), "cuda") == []


@pytest.mark.parametrize("workload", [WEIGHT_ONLY[2], EIGHT_BIT[1], EIGHT_BIT[7]])
def test_the_unquantized_peer_computes_the_same(workload):
    task = Task.parse(workload)
    inputs = task.definition.random_inputs(0)
    plain, decoded = in_floats(task, inputs, is_cpu=True)
    assert_right(evaluate(plain.definition.output, decoded), evaluate(task.definition.output, inputs))
