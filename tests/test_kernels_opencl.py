"""Seeded random configs of every schedule that runs on OpenCL, on awkward shapes, on the CPU device."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COPIES, CPU, DEPTHWISE, PRODUCTS, WINOGRAD, as_gpu, cpu_info, failures, random_configs, space_of

from autotune.measure.checker import checker_source
from autotune.measure.protocol import Problem
from autotune.runtime import opencl, pocl_header
from autotune.runtime.targets import open_device, resolve
from autotune.spec.errors import CompileError

DTYPES = ("float32", "float16", "float32", "bfloat16")


def with_dtypes(workloads):
    return [f"{workload},dtype={dtype}" for workload, dtype in zip(workloads, itertools.cycle(DTYPES))]


@pytest.mark.parametrize(
    ("pattern", "workloads", "gpu_style"),
    [
        ("cpu", with_dtypes(PRODUCTS), False),
        ("simt", with_dtypes(PRODUCTS[::2]), True),
        ("small_batch", with_dtypes(PRODUCTS[::2]), False),
        ("small_batch", with_dtypes(PRODUCTS[1::2]), True),
        ("conv2d_winograd", with_dtypes(WINOGRAD[1::2]), False),
        ("conv2d_winograd", with_dtypes(WINOGRAD[::2]), True),
        ("conv2d_depthwise", with_dtypes(DEPTHWISE), False),
        ("conv2d_depthwise", with_dtypes(DEPTHWISE), True),
        ("contiguous", COPIES, False),
        ("contiguous", COPIES, True),
    ],
    ids=lambda value: value if isinstance(value, str) else {True: "gpu", False: "cpu"}.get(value is True, ""),
)
def test_random_configs_are_right(pattern, workloads, gpu_style):
    device = as_gpu(cpu_info()) if gpu_style else cpu_info()
    candidates = [each for workload in workloads for each in random_configs(workload, device, pattern, 1)]
    assert failures(candidates, CPU) == []


@pytest.mark.parametrize("gpu_style", [False, True])
def test_every_vectorization_factor_is_right_and_shapes_the_code(gpu_style):
    device, pattern = (as_gpu(cpu_info()), "conv2d_nhwc.simt") if gpu_style else (cpu_info(), "conv2d_nhwc.cpu")
    workload = "conv2d:n=1,h=6,w=7,ci=16,co=32,kernel=3,pad=1,bias=true,act=relu"
    fixed = {"split_k": 1} if gpu_style else {}
    candidates = [random_configs(workload, device, pattern, 1, vector=n, **fixed)[0] for n in (1, 2, 4, 8, 16)]
    assert failures(candidates, CPU) == []
    scalar, *vectors = (candidate.plan.program().run[-1].source for candidate in candidates)
    assert not any(f"float{n} " in scalar for n in (2, 4, 8, 16))
    assert all(f"float{n} acc[" in source for n, source in zip((2, 4, 8, 16), vectors, strict=True))


def test_split_sums_are_right_with_an_epilogue():
    workload = "dense:m=9,n=24,k=1000,bias=true,act=sigmoid,residual=add"
    candidates = [
        random_configs(workload, as_gpu(cpu_info()), core, 1, split_k=3)[0] for core in ("simt", "small_batch")
    ]
    assert failures(candidates, CPU) == []


def test_work_items_that_run_at_once_each_have_their_own_panel():
    assert failures([space_of("dense:m=128,n=768,k=768", cpu_info(), "dense.cpu", pack_b=False).default], CPU) == []


def test_generated_kernels_need_none_of_pocls_long_header():
    workloads = with_dtypes(PRODUCTS + DEPTHWISE) + COPIES
    candidates = [c for w in workloads for d in (cpu_info(), as_gpu(cpu_info())) for c in random_configs(w, d, None, 2)]
    assert all(pocl_header.with_declarations(launch.source) for c in candidates for launch in c.plan.program().launches)


@pytest.mark.parametrize("dtype", ["float16", "float8_e5m2", "int64"])
def test_nor_does_the_checker(dtype):
    source = checker_source("opencl", True, Problem({}, b"", dtype, 1e-3), dtype)
    device = open_device(resolve(CPU))
    assert device._build(pocl_header.with_declarations(source), *opencl._POCL_OPTIONS, pocl_header.SKIP_HEADER)


def test_any_other_source_gets_the_whole_header_and_its_own_line_numbers():
    device, kernel = open_device(resolve(CPU)), "__kernel void k(__global float* x) {{\n  *x = {}(*x);\n}}".format
    assert pocl_header.with_declarations(kernel("tan")) is None
    assert device.compile("#define HIDDEN tan\n" + kernel("HIDDEN"))
    with pytest.raises(CompileError, match=r":2:.*missing"):
        device.compile(kernel("missing + exp"))


def under_oclgrind(*arguments):
    if not any(map(opencl.is_simulator, opencl.all_devices())):
        pytest.skip("Oclgrind is not installed")
    script = Path(__file__).with_name("run_under_oclgrind.py")
    environment = os.environ | {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_MAX_ERRORS": "3"}
    environment |= {"OCLGRIND_MAX_WGSIZE": "64", "OCLGRIND_LOCAL_MEM_SIZE": str(16 << 10)}  # as on a phone
    done = subprocess.run([sys.executable, script, *arguments], env=environment, capture_output=True, text=True)
    return done.stdout, done.stderr


def test_oclgrind_finds_no_overrun_or_race():
    assert under_oclgrind() == ("18 right\n", "")


def test_oclgrind_would_find_a_missing_barrier():
    assert "data race" in under_oclgrind("--drop-barriers")[1]
