"""Devices that no test machine has: other NVIDIA generations, and small or strict OpenCL ones."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pyopencl as cl
import pytest
from helpers import COPIES, CPU, DEPTHWISE, H100, NVIDIA_OPENCL, PRODUCTS, WINOGRAD, cpu_info, space_of
from test_network_operators import WORKLOADS as NETWORK_WORKLOADS

from autotune.measure.checker import checker_source
from autotune.measure.harness import Harness, Trial
from autotune.operators.task import OPERATORS, Task
from autotune.runtime import opencl
from autotune.runtime.targets import open_device, resolve
from autotune.search.problems import random_problem
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError, DeviceError, DeviceMemoryError
from autotune.spec.program import Launch

WORKLOADS = [
    *PRODUCTS[::2],
    *(PRODUCTS[5], WINOGRAD[0], *DEPTHWISE[:2], *COPIES[:2], *NETWORK_WORKLOADS),
    "dense:m=4096,n=4096,k=4096,dtype=float16",
    "einsum:a=ij,b=jk,c=kl,out=il,i=40,j=300,k=50,l=7",
    "net.reduce:shape=3x50000,axes=1,kind=softmax",
    "net.mlp:m=2000,k=96,hidden=384,n=96,inner=a/relu",
    "net.conv_pair:n=1,h=28,w=28,ci=96,hidden=96,co=24,kernel=3,pad=1,groups=96,inner=a/relu",
    "net.conv_sum:n=1,h=14,w=14,ci=64,co=96,kernel=1,side=28x28x32,side_stride=2",
    "net.stem:n=1,h=64,w=64,ci=3,co=32,kernel=3,stride=2,pad=1",
    "net.compute:rank=2,tensor=8/axis/16/axis/100/16/float32:2/8/int32:1/i0/x1/i1/x0",
]


@pytest.mark.parametrize(("threads", "shared_kb"), [(16, 16), (64, 16), (128, 16), (256, 32)])
def test_a_small_opencl_gpu_gets_a_rule_made_default_for_every_operator(threads, shared_kb):
    device = DeviceInfo("opencl", "Small", 4, threads, (shared_kb << 10) - 64, 2 << 20, 8e8, 8e10)
    assert {op for op in OPERATORS if op.startswith("net.")} < {Task.parse(each).op for each in WORKLOADS}
    for workload in WORKLOADS:
        space = space_of(workload, device)
        assert space.default.key in {each.key for each in space.suggestions}, workload
        for launch in space.default.plan.program().launches:
            assert launch.block[0] <= threads
            assert not any(word in launch.source for word in ("double", "long", "#pragma OPENCL")), workload


def test_depthwise_keeps_its_template_in_small_work_groups():
    device = DeviceInfo("opencl", "Small", 4, 64, 16 << 10, 2 << 20, 8e8, 8e10)
    workload = "conv2d:n=1,h=56,w=56,ci=128,co=128,kernel=3,pad=1,groups=128"
    assert space_of(workload, device).default.schedule.name == "conv2d_depthwise.window"


@pytest.fixture
def nvrtc():
    module = pytest.importorskip("autotune.runtime.nvrtc")
    try:
        module.version()
    except DeviceError as error:
        pytest.skip(str(error))
    return module


@pytest.mark.parametrize(
    ("capability", "shared_kb", "start"), [(100, 227, b"\x7fELF"), (120, 99, b"\x7fELF"), (990, 99, b"//")]
)
def test_cards_after_hopper_use_mma_and_get_ptx_once_nvrtc_does_not_know_them(nvrtc, capability, shared_kb, start):
    device = replace(H100, capability=capability, shared_bytes=shared_kb << 10)
    space = space_of("dense:m=512,n=512,k=64,dtype=float16", device)
    assert not any("wgmma" in each.name for each in space.schedules)
    [launch] = space.default.plan.program().launches
    assert launch.dependent and "mma.sync" in launch.source
    assert nvrtc.compile_cubin(launch.source, device.architecture).startswith(start)


@pytest.mark.parametrize(
    ("capability", "driver_major", "message"),
    [(90, 12, r"driver is for CUDA 12.*\[cuda12\]"), (70, 13, r"this card is sm_70.*\[cuda12\]"), (35, 13, "opencl")],
)
def test_an_nvrtc_that_cannot_serve_the_card_names_the_remedy(nvrtc, monkeypatch, capability, driver_major, message):
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0")
    monkeypatch.setattr(nvrtc, "_capabilities", lambda: [75, 80, 90])
    nvrtc.check_suits(120, 14)
    with pytest.raises(DeviceError, match=message):
        nvrtc.check_suits(capability, driver_major)


def test_an_unusable_gpu_and_an_fpga_emulator_are_passed_over(monkeypatch):
    def device(kind, version):
        platform = SimpleNamespace(name="Vendor")
        return SimpleNamespace(
            name="X", type=kind, version=version, platform=platform, available=1, compiler_available=1
        )

    kinds = cl.device_type
    devices = [
        device(kinds.ACCELERATOR, "OpenCL 1.2 "),
        device(kinds.GPU, "OpenCL 1.1 Mesa"),
        device(kinds.CPU, "OpenCL 3.0 "),
    ]
    monkeypatch.setattr(opencl, "all_devices", lambda: devices)
    assert opencl.preferred(["gpu", "cpu"]) == [2, 1]
    with pytest.raises(DeviceError, match=r"X has OpenCL 1\.1, and 1\.2 is needed"):
        opencl.describe(devices[1])


@pytest.mark.parametrize(
    ("platform", "driver", "capability"),
    [("NVIDIA CUDA", "580.178.04", 86), ("NVIDIA CUDA", "535.54", 0), ("NVIDIA CUDA", "", 0), ("rusticl", "600.1", 0)],
)
def test_opencl_kernels_get_ptx_only_from_nvidias_recent_drivers(platform, driver, capability):
    numbers = {"compute_capability_major_nv": 8, "compute_capability_minor_nv": 6}
    device = SimpleNamespace(platform=SimpleNamespace(name=platform), driver_version=driver, **numbers)
    assert opencl._ptx_capability(device) == capability


def test_opencl_on_hopper_gets_tensor_cores_and_nothing_that_needs_cuda():
    half = "dense:m=512,n=512,k=512,dtype=float16,precision=half"
    for workload, core in ((half, "dense.mma"), ("dense:m=2048,n=2048,k=2048", "dense.split_mma")):
        space = space_of(workload, NVIDIA_OPENCL)
        assert space.default.schedule.name == core
        for candidate in space.sample(random.Random(0), 60):
            assert not candidate.knobs.get("half_sums")
            for launch in candidate.plan.program().launches:
                assert not launch.dependent
                assert not any(word in launch.source for word in ("wgmma", "__device__", "__cvta"))


@pytest.mark.filterwarnings("error")
def test_a_compilers_remarks_are_no_warning(monkeypatch):
    build, device = cl.Program.build, open_device(resolve(CPU))
    monkeypatch.setattr(cl.Program, "build", lambda *args, **kw: cl.compiler_output("a remark") or build(*args, **kw))
    launch = Launch("talkative", "__kernel void talkative() {}", (), (1,), (1,))
    assert device.load(launch, device.compile(launch.source))


def test_a_kernel_over_its_own_thread_limit_names_the_setting_that_lowers_it(monkeypatch):
    device, most = open_device(resolve(CPU)), cpu_info().max_threads
    launch = Launch("wide", "__kernel void wide() {}", (), (1,), (2 * most,))
    with pytest.raises(DeviceError, match=f"AUTOTUNE_OPENCL_THREADS={most}"), device.current():
        device.load(launch, device.compile(launch.source)).launch((), device.stream)
    monkeypatch.setenv("AUTOTUNE_OPENCL_THREADS", "64")
    assert cpu_info().max_threads == 64
    monkeypatch.setenv("AUTOTUNE_OPENCL_THREADS", "0")
    with pytest.raises(AutotuneError, match="positive whole number"):
        cpu_info()


def test_a_buffer_over_the_largest_allocation_names_both_sizes():
    with pytest.raises(DeviceMemoryError, match=r"1,048,576 MB is needed, and .* allows [\d,]+ MB in one"):
        open_device(resolve(CPU)).allocate(1 << 40)


def test_measuring_keeps_to_a_strict_sub_buffer_alignment(monkeypatch):
    device, offsets, part = open_device(resolve(CPU)), [], opencl._Allocation.part
    monkeypatch.setattr(device, "part_alignment", 4096)
    monkeypatch.setattr(opencl._Allocation, "part", lambda self, *at: offsets.append(at[0]) or part(self, *at))
    plan = space_of("net.concat:rows=90,parts=3x2", device.info).default.plan
    trial = Trial(Harness(device, random_problem(plan.definition, 0)), plan.program())
    assert trial.passes_once()
    assert offsets and not any(offset % 4096 for offset in offsets)
    device.fill(trial._outputs[0]._memory.part((16 << 10), 2048), 0, 90 * 5 * 4 + 1)
    trial.check()
    assert trial.result().message == "it wrote outside out"


def test_the_checker_needs_no_64_bit_integers_on_an_embedded_device():
    source = checker_source("opencl", False, random_problem(Task.parse("dense:m=1,n=1,k=1").definition, 0), "float16")
    without = "#undef cles_khr_int64\n#define __EMBEDDED_PROFILE__ 1\n#define long absent\n"
    assert open_device(resolve(CPU)).compile(without + source)


def test_the_cpu_cores_prefetch_is_left_out_where_the_compiler_goes_through_spir():
    simulator = next(filter(opencl.is_simulator, opencl.all_devices()), None) or pytest.skip("needs Oclgrind")
    [launch] = space_of("dense:m=2,n=4,k=4", cpu_info(), "dense.cpu", pack_b=False, vector=4).default.plan.program().run
    assert "__builtin_prefetch" in launch.source
    device = opencl.OpenCLDevice(simulator)
    assert device.load(launch, device.compile(launch.source))
