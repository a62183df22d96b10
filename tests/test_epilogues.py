"""A product whose epilogue writes several outputs, on every core."""

import pytest
from helpers import CPU, H100, as_gpu, cpu_info, failures, random_configs, space_of
from random_definitions import fanned_out
from test_kernels_cuda import compile_logs

from autotune.runtime.targets import describe, resolve


def fused(task, device, count=1, **fixed):
    names = [each.name for each in space_of(task, device).schedules if each.name.endswith(".fused")]
    return [config for name in names for config in random_configs(task, device, name, count, **fixed)]


def test_the_sketches_that_logs_name_come_first():
    names = [each.name for each in space_of(fanned_out(), H100).schedules]
    cores = ["wgmma", "mma", "simt", "small_batch"]
    assert [name.split("+")[0] for name in names[:4]] == [f"sketch.y:{core}" for core in cores]
    assert names[4:] == [f"sketch.{core}.fused" for core in cores]


def test_one_kernel_is_the_default():
    [stage] = space_of(fanned_out(512, 512, 256), H100).default.plan.stages
    assert sorted(each.label for each in stage.problem.outputs) == ["gated", "positive", "transposed", "y"]


@pytest.mark.parametrize("gpu_style", [False, True])
def test_every_output_is_right(gpu_style):
    device, task = as_gpu(cpu_info()) if gpu_style else cpu_info(), fanned_out(dtype="float32")
    split = random_configs(fanned_out(5, 24, 512), device, "sketch.simt.fused", 1, split_k=2) if gpu_style else []
    assert failures(fused(task, device) + split, CPU) == []


def test_tensor_cores_compile_it():
    assert all("Used" in compile_logs(config) for config in fused(fanned_out(), H100)[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("sizes", [(77, 40, 72), (3, 200, 1024), (1500, 1032, 64)], ids=str)
def test_every_output_is_right_on_cuda(sizes, dtype):
    assert failures(fused(fanned_out(*sizes, dtype), describe(resolve("cuda")), 6), "cuda") == []
