"""Random configs of each attention core, on awkward shapes."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from attention_cases import AWKWARD, attends, inputs_of
from helpers import CPU, H100, as_gpu, cpu_info, failures, normal, random_configs, space_of
from spelled_attention import spelled

from autotune import Task
from autotune.codegen import plan
from autotune.codegen.builder import Builder
from autotune.execute.arrays import kind_of
from autotune.execute.executor import Executor
from autotune.runtime.targets import open_device, resolve

DTYPES = ("float32", "float16", "bfloat16")
RANGE = "attention:b=1..3,heads=4,kv_heads=2,q=1..90,kv=1..200,d=24,causal=true,kv_lengths=true"
POINTS = ({"b": 3, "q": 1, "kv": 200}, {"b": 1, "q": 67, "kv": 131}, {"b": 2, "q": 9, "kv": 1})
WINDOW = {"sees": "window", "score": "relative", "then": "gate", "group": 2, "width": 24}
LONG = [
    "b=2,heads=3,q=300,kv=900,d=128,causal=true",
    "b=2,heads=8,kv_heads=2,q=197,kv=197,d=64,mask=bool,mask_axes=bk",
    "b=3,heads=8,kv_heads=2,q=2,kv=3000,d=96,causal=true,kv_lengths=true",
    "b=1,heads=2,q=130,kv=400,d=250",
]


@pytest.fixture
def rolled(monkeypatch):
    """PoCL takes a minute over a GPU's unrolled kernel."""
    loop = Builder.loop
    monkeypatch.setattr(Builder, "loop", lambda self, name, count, unroll=0: loop(self, name, count, 1))
    monkeypatch.setattr(plan, "_generate", plan._generate.__wrapped__)  # these sources must not be remembered


def assert_attends(workload, info, core, **fixed):
    [config] = random_configs(workload, info, f"attention.{core}", 1, **fixed)
    task, device = Task.parse(workload), open_device(resolve(CPU))
    for point in POINTS if task.ranges else ():
        assert attends(device, task.at(point), config.plan.unbound().at(point)), (config.knobs, point)
    assert task.ranges or attends(device, task, config.plan.program()), config.knobs


def awkward(number, dtypes=DTYPES):
    return f"attention:{AWKWARD[number]},dtype={dtypes[number % len(dtypes)]}"


@pytest.mark.parametrize("workload", [*map(awkward, range(len(AWKWARD))), RANGE])
def test_lanes_along_the_queries_attend(workload):
    assert_attends(workload, cpu_info(), "cpu", lanes="queries")


@pytest.mark.parametrize("workload", [awkward(2), awkward(4), RANGE])
def test_lanes_along_the_depth_attend(workload):
    assert_attends(workload, cpu_info(), "cpu", lanes="depth")


@pytest.mark.parametrize(("workload", "stages"), [(awkward(3), 2), (RANGE, 1)])
def test_multiply_adds_attend(workload, stages, rolled):
    assert_attends(workload, as_gpu(cpu_info()), "simt", stages=stages)


def test_a_window_with_a_bias_and_an_epilogue(rolled):
    devices = (cpu_info(), "cpu"), (as_gpu(cpu_info()), "simt")
    configs = [random_configs(spelled(**WINDOW), info, f"sketch.attention.{core}", 1)[0] for info, core in devices]
    assert failures(configs, CPU) == []


def test_a_nan_in_a_key_reaches_only_the_queries_that_see_it():
    task = Task.parse("attention:b=1,heads=1,q=20,kv=20,d=8,causal=true")
    q, k, v = (inputs_of(task)[name] for name in "qkv")
    k[0, 0, 12, 3] = np.nan
    executor = Executor(open_device(resolve(CPU)), space_of(str(task), cpu_info()).default.plan.program())
    got = executor.run(kind_of(q), q, (q, k, v), q.shape, None)
    assert (np.isnan(got[0, 0]) == (np.arange(20) >= 12)[:, None]).all()


@pytest.mark.parametrize("keys", ["q=1,d=256", "q=300,d=255,mask=bool", "q=1..300,d=1"])
def test_a_small_gpu_has_a_rule_for_any_width(keys):
    phone = replace(as_gpu(cpu_info()), shared_bytes=16 << 10, max_threads=64)
    assert space_of(f"attention:b=2,heads=14,kv_heads=2,kv=500,{keys}", phone, "attention.simt").suggestions


@pytest.mark.parametrize(
    ("core", "keys", "capability"),
    [
        ("wgmma", f"{LONG[0]},dtype=bfloat16", 90),
        ("mma", "b=2,heads=8,q=500,kv=500,d=100,dtype=float16", 80),
        ("simt", LONG[1], 90),
    ],
)
def test_a_default_compiles_with_its_tiles_in_registers(core, keys, capability):
    nvrtc, device = pytest.importorskip("autotune.runtime.nvrtc"), replace(H100, capability=capability)
    launch = space_of(f"attention:{keys}", device, f"attention.{core}").default.plan.program().run[0]
    log = nvrtc.compile_with_log(launch.source, device.architecture, "--ptxas-options=-v")[1]
    assert " 0 bytes stack frame" in log
    assert not re.search(r"C75\d\d", log)  # ptxas's notes of a wgmma that it had to wait for, or an ignored setmaxnreg


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "core"),
    [("cuda", "wgmma"), *((each, core) for each in ("cuda", "opencl:gpu") for core in ("mma", "simt"))],
)
def test_random_configs_attend_on_a_gpu(target, core):
    device, dtypes = open_device(resolve(target)), DTYPES[core != "simt" :]
    if not {"wgmma": device.info.has_wgmma, "mma": device.info.has_mma}.get(core, True):
        pytest.skip("the card lacks the instruction")
    workloads = [f"attention:{keys},dtype={dtypes[at % len(dtypes)]}" for at, keys in enumerate(AWKWARD + LONG)]
    cases = []
    for workload in (*workloads, f"{RANGE},dtype={dtypes[0]}"):
        task, space = Task.parse(workload), space_of(workload, device.info, f"attention.{core}")
        for config in space.suggestions[:1] + random_configs(workload, device.info, f"attention.{core}", 2):
            own = [(task.at(point), config.plan.unbound().at(point)) for point in POINTS if task.ranges]
            cases += [(*each, config.knobs) for each in own or [(task, config.plan.program())]]
    with ThreadPoolExecutor() as threads:
        list(threads.map(device.compile, {launch.source for _, program, _ in cases for launch in program.run}))
    assert len(cases) >= 30
    assert [(str(task), knobs) for task, program, knobs in cases if not attends(device, task, program)] == []


@pytest.mark.gpu
def test_a_row_of_nan_does_not_stop_the_rescaling_of_others():
    device = open_device(resolve("cuda"))
    if not device.info.has_wgmma:
        pytest.skip("the card lacks the instruction")
    q, k, v = (normal(1, 1, rows, 64, dtype="float16", seed=seed) for seed, rows in enumerate((64, 256, 256)))
    k[0, 0, 200] = 4 * q[0, 0, 0]  # the first query's peak comes late, and its thread also holds the ninth
    space = space_of(
        "attention:b=1,heads=1,q=64,kv=256,d=64,dtype=float16",
        device.info,
        "attention.wgmma",
        lazy=True,
        split_kv=1,
        tile_kv=64,
    )
    q[0, 0, 8] = np.nan
    got = Executor(device, space.default.plan.program()).run(kind_of(q), q, (q, k, v), q.shape, None)
    np.testing.assert_allclose(got[0, 0, 0], v[0, 0, 200], atol=1e-2)
