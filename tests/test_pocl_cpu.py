"""Processors that PoCL's LLVM does not know, or takes for others."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest
from helpers import CPU

from autotune.runtime import opencl, pocl_cpu
from autotune.runtime.targets import resolve
from autotune.spec.errors import DeviceError

AVX2 = {"avx", "avx2", "bmi2", "f16c", "fma"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

MISNAMED = """
import sys

import numpy as np

from autotune.runtime import opencl, pocl_cpu
from autotune.runtime.targets import open_device, resolve
from autotune.spec.program import Launch

target = resolve("opencl:cpu")
pocl_cpu.model_field(opencl.all_devices()[target.number]).value = named = sys.argv[1].encode()
device = open_device(target)
launch = Launch("root", "__kernel void root(__global float16* x) { *x = sqrt(*x); }", ("x",), (1,), (1,))
x = device.allocate(64).handle
device.upload(x, np.arange(16, dtype="float32") ** 2)
device.load(launch, device.compile(launch.source)).launch((x,), device.stream)
print(device.download(x, 64).view("float32").tolist())
"""


@pytest.mark.parametrize(
    ("named", "features", "model"),
    [
        pytest.param("generic", AVX512, "skylake-avx512", id="Zen 5"),
        pytest.param("znver3", AVX512, "skylake-avx512", id="Zen 4"),
        pytest.param("znver3", AVX2, "znver3", id="Zen 3"),
        pytest.param("icelake-server", AVX512, "icelake-server", id="Ice Lake"),
        pytest.param("cascadelake", AVX2, "haswell", id="a virtual machine that hides AVX-512"),
        pytest.param("generic", {"sse2"}, "x86-64", id="an emulator"),
    ],
)
def test_the_model_has_the_vectors_of_the_processor(named, features, model):
    assert pocl_cpu.fitting_model(named, features) == model


@pytest.mark.parametrize("named", ["generic", "znver3"])
def test_a_misnamed_processor_runs_kernels_with_wide_built_ins(named, tmp_path, monkeypatch):
    if pocl_cpu.model_field(opencl.all_devices()[resolve(CPU).number]) is None:
        pytest.skip("the CPU device is not pip's PoCL")
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", MISNAMED, named], capture_output=True, text=True)
    assert done.stdout == f"{[float(root) for root in range(16)]}\n", done.stderr


def test_another_pocl_that_does_not_know_the_processor_names_the_remedy():
    device = SimpleNamespace(
        version="OpenCL 3.0 PoCL HSTR: pthread-x86_64-pc-linux-gnu-generic",
        driver_version="3.1+debian",
        platform=SimpleNamespace(name="Portable Computing Language", version="OpenCL 3.0 PoCL 3.1+debian"),
        type=cl.device_type.CPU,
        available=True,
        compiler_available=True,
    )
    with pytest.raises(DeviceError, match=r"PoCL 3\.1\+debian is too old to know this processor"):
        opencl.describe(device)


PINNED = """
import os

from autotune.runtime import opencl, pocl_threads

earlier = pocl_threads.native_threads()
opencl.all_devices()
print([sorted(os.sched_getaffinity(each)) for each in [0, *sorted(pocl_threads.native_threads() - earlier)]])
"""


@pytest.mark.parametrize("setting", [{}, {"POCL_AFFINITY": "0"}, {"POCL_MAX_PTHREAD_COUNT": "1"}])
def test_each_thread_gets_a_core_unless_the_user_has_chosen(setting):
    cores = sorted(os.sched_getaffinity(0))
    if [each.max_compute_units for each in opencl.all_devices() if not opencl.is_simulator(each)] != [len(cores)]:
        pytest.skip("needs PoCL alone, on every core")
    printed = subprocess.check_output([sys.executable, "-c", PINNED], env=os.environ | setting, text=True)
    own, *threads = json.loads(printed)
    assert own == cores
    assert threads == ([cores] * max(1, len(threads)) if setting else [[core] for core in cores])
