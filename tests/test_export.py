"""Exported kernels, launched from their files alone."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from helpers import COPIES, CPU, H100, PRODUCTS, WINOGRAD, cpu_info, random_configs, record_of, space_of
from recorded_launchers import driver_calls, recorder_for

import autotune
from autotune import Task
from autotune.cli import main
from autotune.dispatch.cover import logged_cover
from autotune.jobs.export.bundle import fenced, name_of
from autotune.jobs.logged_devices import describe_logged
from autotune.logs.best import LogIndex
from autotune.logs.files import read_logs, write_log
from autotune.logs.record import Target
from autotune.runtime.targets import describe, open_device, resolve
from autotune.search.problems import random_problem
from autotune.spec.dtypes import numpy_dtype

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")

ABSENT = replace(H100, name="NVIDIA H100 of another machine")
DENSE = "dense:m=300,n=264,k=520,bias=true,act=silu"
CONV = "conv2d:n=2,h=30,w=27,ci=96,co=128,kernel=3,pad=1,bias=true,residual=add,post=relu"
STEM = (f"{PRODUCTS[11]},dtype=float16", "conv2d_nhwc.wgmma", {"depth_layout": "folded", "split_k": 2, "preload": 2})
KINDS = [
    STEM,
    ("dense:m=1500,n=2056,k=520,dtype=float16", "wgmma", {"persistent": True, "store": "tma", "multicast": "b"}),
    (f"{DENSE},precision=tf32", "wgmma", {"split_k": 2}),
    (f"{DENSE},dtype=bfloat16", "mma", {"split_k": 2}),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"multicast": "a", "store": "tma"}),
    (f"{CONV},dtype=float16,weight=constant", "conv2d_winograd.wgmma", {}),
    (f"{CONV},weight=constant", "conv2d_winograd.simt", {"tile": 4}),
    (DENSE, "simt", {"loader": "async"}),
    (COPIES[3], "contiguous", {}),
    ("attention:b=2,heads=4,kv_heads=2,q=70,kv=300,d=64,dtype=float16,kv_lengths=true", "wgmma", {"split_kv": 2}),
]

# Each has its configs, with their points, and the sizes that it is called at.
RANGED_CONV = (
    "conv2d:n=1..3,h=4..30,w=8..24/4,ci=64,co=64,kernel=3,stride=2,pad=same,dtype=float16",
    [({"n": 2, "h": 8, "w": 12}, "simt", {}), ({"n": 3, "h": 30, "w": 24}, "wgmma", {})],
    [{"n": 1, "h": 4, "w": 8}, {"n": 1, "h": 9, "w": 12}, {"n": 3, "h": 30, "w": 24}],
)
RANGED_DENSE = (
    "dense:m=1..700,n=264,k=520,dtype=float16,weight=constant,bias=true",
    [({"m": 4}, "small_batch", {}), ({"m": 64}, "mma", {"split_k": 2}), ({"m": 700}, "wgmma", {"store": "tma"})],
    [{"m": 1}, {"m": 5}, {"m": 65}, {"m": 700}],
)
RANGED_BATCH = (
    "batch_matmul:b=1..3,m=1..40,n=8..64/8,k=24,weight=constant",
    [({"b": 3, "m": 4, "n": 32}, "small_batch", {}), ({"b": 3, "m": 40, "n": 64}, "simt", {})],
    [{"b": 2, "m": 3, "n": 8}, {"b": 1, "m": 3, "n": 40}],
)


@autotune.workload
def doubled(n: int):
    x = autotune.tensor("x", (n,))
    return autotune.external((n,), lambda x: 2 * x, x)


@autotune.template(doubled, target="cuda")
def with_header_and_macros(task, knobs):
    text = """#include <vector_types.h>
__device__ float twice(float value) { return kernel * value; }
extern "C" __global__ void launch(const float* x, float* out) { out[threadIdx.x] = twice(x[threadIdx.x]); }"""
    return autotune.Source(text, name="launch", defines={"kernel": knobs.choice("factor", [2])}, grid=1, block=task.n)


OWN = ("doubled:n=64", "with_header_and_macros", {})


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(kinds, device, *options):
    """Logs a config of each kind as the best, and exports them. Returns each one's description and program."""
    picked = {workload: random_configs(workload, device, pattern, 1, **fixed)[0] for workload, pattern, fixed in kinds}
    write_log("best.log", [record_of(workload, candidate) for workload, candidate in picked.items()])
    assert main(["export", *picked, "--log", "best.log", "-o", "out", *options]) == 0
    exported = {}
    for workload, candidate in picked.items():
        name = name_of(Task.parse(workload))
        description = json.loads(Path("out", f"{name}.json").read_text())
        assert description["config"] == {"schedule": candidate.schedule.name, "knobs": candidate.knobs, "origin": "log"}
        exported[name] = description, candidate.plan.program()
    return exported


def export_range(workload, parts, device, *options):
    """Its name, its description and the cover's program."""
    task, records = Task.parse(workload), []
    for point, pattern, fixed in parts:
        records.append(
            record_of(task.pointed(point), *random_configs(task.pointed(point), device, pattern, 1, **fixed))
        )
    write_log("best.log", records)
    assert main(["export", workload, "--log", "best.log", "-o", "out", *options]) == 0
    description = json.loads(Path("out", f"{name_of(task)}.json").read_text())
    assert [each["up_to"] for each in description["config"]["cover"]] == [point for point, _, _ in parts]
    return name_of(task), description, logged_cover(task, device, (LogIndex(read_logs(["best.log"])),)).program()


def at(description, sizes):
    """As a reader of version 2 would make numbers of its formulas."""
    names = {f"size_{name}": value for name, value in sizes.items()}
    assert names.keys() == description["sizes"].keys()

    def number(value):
        return int(eval(value, {"min": min}, names)) if isinstance(value, str) else value

    def launches(step):
        own = (each | {key: list(map(number, each[key])) for key in ("grid", "scalars")} for each in description[step])
        return [each for each in own if each["grid"][0]]

    return description | {
        **{key: str(Task.parse(description[key]).at(sizes)) for key in description.keys() & {"workload"}},
        "buffers": [each | {"nbytes": number(each["nbytes"])} for each in description["buffers"]],
        **{step: launches(step) for step in ("prepare", "run")},
    }


def problem_of(description):
    return random_problem(Task.parse(description["workload"]).definition, 0)


def assert_solves(problem, output, what):
    if not problem.tolerance:
        assert output == bytes(problem.expected), what
        return
    got = np.frombuffer(output, numpy_dtype(problem.dtype)).astype(np.float64)
    want = np.frombuffer(problem.expected, np.float32)
    assert np.abs(got - want).max() <= problem.tolerance * np.abs(want).max(), what


def run_with_pyopencl(description, inputs):
    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    context = cl.Context([next(each for each in devices if each.name.strip() == description["target"]["device"])])
    queue, memory = cl.CommandQueue(context), {}
    for buffer in (each for each in description["buffers"] if each["nbytes"]):
        start = bytes(inputs.get(buffer["name"], b"\xff" * buffer["nbytes"]))
        memory[buffer["name"]] = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=start)
    for launch in description["prepare"] + description["run"]:
        program = cl.Program(context, Path("out", launch["file"]).read_text())
        kernel = cl.Kernel(program.build([*description["compile_options"], "-w"], cache_dir=False), launch["kernel"])
        size = [blocks * threads for blocks, threads in zip(launch["grid"], launch["block"], strict=True)]
        scalars = map(np.int64, launch["scalars"] if description["version"] > 1 else [])
        kernel(queue, size, launch["block"], *(memory[name] for name in launch["arguments"]), *scalars)
    [out] = (memory[each["name"]] for each in description["buffers"] if each["role"] == "output")
    cl.enqueue_copy(queue, output := bytearray(out.size), out)
    return bytes(output)


def test_opencl_kernels_run_from_their_json_alone():
    kinds = [(WINOGRAD[4], "conv2d_winograd", {"tile": 2}), (COPIES[3], "contiguous", {})]
    exported = export(kinds, cpu_info(), "--target", CPU)
    open_device(resolve(CPU))  # which tells pip's PoCL of a processor that it does not know
    assert {"constant", "packed", "scratch"} <= {b["role"] for each, _ in exported.values() for b in each["buffers"]}
    for name, (description, _) in exported.items():
        problem = problem_of(description)
        assert_solves(problem, run_with_pyopencl(description, problem.inputs), name)
        assert (description["version"], "sizes" in description, "scalars" in description["run"][0]) == (1, False, False)


def test_a_range_and_one_of_its_sizes_run_from_their_json_alone():
    workload, parts = "dense:m=1..70,n=24,k=40,weight=constant", [({"m": 4}, "small_batch", {}), ({"m": 70}, "cpu", {})]
    _, description, _ = export_range(workload, parts, cpu_info(), "--target", CPU)
    assert description["sizes"] == {"size_m": {"low": 1, "high": 70, "unit": 1}}
    assert (
        main(["export", "dense:m=33,n=24,k=40,weight=constant", "--log", "best.log", "--name", "one", "-o", "out"]) == 0
    )
    one = json.loads(Path("out/one.json").read_text())
    assert (one["version"], one["sizes"], one["config"]["origin"], one["buffers"][0]["shape"]) == (
        2,
        {},
        "log",
        [33, 40],
    )
    open_device(resolve(CPU))
    for each in (one, *(at(description, {"m": m}) for m in (4, 5))):
        problem = problem_of(each)
        assert_solves(problem, run_with_pyopencl(each, problem.inputs), each["workload"])


MAIN = """
#include <stdio.h>
#include <stdlib.h>
#define CHECK(call) { const cudaError_t e = call; if (e) fprintf(stderr, "%s: error %d\\n", #call, e), exit(1); }

static void* poisoned(size_t bytes) {
  void* memory = NULL;
  if (bytes) { CHECK(cudaMalloc(&memory, bytes)) CHECK(cudaMemset(memory, 0xff, bytes)) }
  return memory;
}
static void* load(const char* path, size_t bytes) {
  void *host = malloc(bytes), *memory = poisoned(bytes);
  if (fread(host, bytes, 1, fopen(path, "rb")) != 1) exit(1);
  CHECK(cudaMemcpy(memory, host, bytes, cudaMemcpyHostToDevice))
  return memory;
}
static void save(const char* path, const void* memory, size_t bytes) {
  void* host = malloc(bytes);
  CHECK(cudaMemcpy(host, memory, bytes, cudaMemcpyDeviceToHost))
  fwrite(host, bytes, 1, fopen(path, "wb"));
}
int main(void) {
  cudaStream_t stream;  // a blocking one, which waits for the copies
  CHECK(cudaStreamCreate(&stream))
  CALLS
  return 0;
}
"""


def calls_in_c(name, description, sizes):
    """Prepares, runs twice on the same scratch memory, and saves the output."""
    numbers = "".join(f"{value}, " for value in sizes.values())
    is_packing_sized = "size_" in str([each for each in description["buffers"] if each["role"] == "constant"])
    refused = [
        "".join(
            f"{wrong if key == each else value}, "
            for key, value in zip(description["sizes"], sizes.values(), strict=True)
        )
        for each, limits in description.get("sizes", {}).items()
        for wrong in (limits["low"] - 1, limits["high"] + limits["unit"], *[limits["low"] + 1] * (limits["unit"] > 1))
    ]
    description, label = at(description, sizes) if sizes else description, label_of(name, sizes)
    for buffer, data in problem_of(description).inputs.items():
        Path(f"{label}.{buffer}").write_bytes(data)
    buffers = description["buffers"]
    *inputs, out = [each for each in buffers if each["role"] in ("input", "constant", "output")]
    constants = "".join(f"{each['name']}, " for each in inputs if each["role"] == "constant")
    arrays = "".join(f"{each['name']}, " for each in inputs)
    loads = "".join(f'void* {each["name"]} = load("{label}.{each["name"]}", {each["nbytes"]});' for each in inputs)
    call = f"{name}_run({arrays}out, packed, scratch, "
    return f"""{{
      {loads}
      void *out = poisoned({out["nbytes"]}), *packed = poisoned({name.upper()}_PACKED_BYTES);
      void* scratch = poisoned({name.upper()}_SCRATCH_BYTES);
      CHECK({name}_run({arrays}(char*)out + 4, packed, scratch, {numbers}stream) != cudaErrorInvalidValue)
      {"".join(f"CHECK({call}{each}stream) != cudaErrorInvalidValue)" for each in refused)}
      CHECK({name}_prepare({constants}packed, {numbers * is_packing_sized}stream))
      for (int call = 0; call < 2; ++call) CHECK({call}{numbers}stream))
      CHECK(cudaStreamSynchronize(stream))
      save("{label}.result", out, {out["nbytes"]});
    }}"""


def label_of(name, sizes):
    return "_".join(map(str, [name, *sizes.values()]))


def build_and_run(exported, calls, *linked):
    """One C program that makes all the calls, each a name and sizes. Returns what it prints."""

    def run(*command):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def build(name):
        run("nvcc", *exported[name][0]["compile_options"], "-c", f"out/{name}.cu", "-o", f"{name}.o")
        return f"{name}.o"

    with ThreadPoolExecutor() as threads:
        objects = list(threads.map(build, exported))
    calls = "\n".join(calls_in_c(name, exported[name][0], sizes) for name, sizes in calls)
    Path("main.c").write_text("".join(f'#include "out/{name}.h"\n' for name in exported) + MAIN.replace("CALLS", calls))
    run("nvcc", "--no-device-link", "main.c", *objects, *linked, "-o", "main")
    return run("./main")


def export_all(kinds, ranges, device, *options):
    """With the calls to make."""
    exported = export(kinds, device, *options)
    calls = [(name, {}) for name in exported]
    for workload, parts, sizes in ranges:
        name, *own = export_range(workload, parts, device, *options)
        exported[name], calls = own, calls + [(name, each) for each in sizes]
    return exported, calls


def check_driver_calls(kinds, ranges):
    exported, made = export_all(kinds, ranges, ABSENT, "--device", "another")
    programs = [fenced(exported[name][1]).at(sizes) for name, sizes in made]
    launches = [launch for program in programs for launch in program.prepare + 2 * program.run]
    calls = list(map(json.loads, build_and_run(exported, made, *recorder_for(launches)).splitlines()))
    assert calls == [call for launch in launches for call in driver_calls(launch)]
    return launches, calls


@needs_nvcc
def test_cuda_launchers_build_with_no_gpu_and_make_the_calls_of_their_programs():
    launches, calls = check_driver_calls([STEM, OWN], [RANGED_CONV])
    assert {call[0] for call in calls} == {"shared", "tiled", "im2col", "launch"}
    assert any(launch.cluster > 1 and launch.dependent for launch in launches)


@pytest.mark.gpu
@needs_nvcc
def test_cuda_kernels_are_right_in_a_c_program():
    device = describe(resolve("cuda"))
    needs = {"wgmma": device.has_wgmma, "mma": device.has_mma}
    kinds = [kind for kind in [*KINDS, OWN] if needs.get(kind[1].rpartition(".")[2], True)]
    ranges = [RANGED_BATCH, *[RANGED_CONV, RANGED_DENSE] * device.has_wgmma]
    exported, calls = export_all(kinds, ranges, device, "--target", "cuda")
    build_and_run(exported, calls)
    for name, sizes in calls:
        description = at(exported[name][0], sizes) if sizes else exported[name][0]
        result = Path(f"{label_of(name, sizes)}.result").read_bytes()
        assert_solves(problem_of(description), result, (sizes, description["config"]))


def test_nvrtc_takes_the_same_file():
    nvrtc = pytest.importorskip("autotune.runtime.nvrtc")
    [(description, _)] = export([STEM], ABSENT).values()
    binary = nvrtc.compile_cubin(Path("out", description["run"][0]["file"]).read_text(), "sm_90a")
    assert all(f".text.{each['kernel']}\0".encode() in binary for each in description["prepare"] + description["run"])


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 90),
        ("NVIDIA A100-SXM4-40GB", 80),
        ("NVIDIA A10G", 86),
        ("NVIDIA RTX A6000", 86),
        ("NVIDIA RTX 6000 Ada Generation", 89),
        ("Tesla T4", 75),
    ],
)
def test_a_name_gives_the_capability_of_an_absent_card(name, capability):
    assert describe_logged(Target("cuda", name, 7)).capability == capability


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        ([replace(ABSENT, name="Mystery 9")], [], "no known compute capability"),
        ([replace(ABSENT, compute_units=0)], [], "lack compute_units"),
        ([replace(ABSENT, kind="opencl")], [], "only its driver knows"),
        ([ABSENT, replace(ABSENT, compute_units=16)], [], "choose a device with --device"),
        ([ABSENT], ["--device", "Z80"], "no log has a device whose name contains 'Z80'"),
        ([ABSENT], ["--name", "../up"], "cannot name C code"),
        ([ABSENT], ["--name", "two", COPIES[0]], "one workload"),
        ([ABSENT], ["-o", "best.log"], "cannot write best.log/"),
    ],
)
def test_what_cannot_be_exported_says_why(devices, options, message, capsys):
    write_log("best.log", [record_of(DENSE, space_of(DENSE, H100).default, device=each) for each in devices])
    assert main(["export", DENSE, "--log", "best.log", "-o", "out", *options]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_device_name_stays_in_its_comment():
    export([(DENSE, "simt", {})], replace(ABSENT, name="H100 \\\n#error ??/"))
    for path in [*Path("out").glob("*.h"), *Path("out").glob("*.cu")]:
        assert [line[:23] for line in path.read_text().splitlines() if "#error" in line] == ["// For H100 __#error __"]


def test_an_untuned_workload_is_exported_with_a_warning_and_its_origin(capsys):
    assert main(["export", "dense:m=3,n=5,k=7", "--target", CPU, "--name", "small", "-o", "out", "--json"]) == 0
    out, err = capsys.readouterr()
    [row] = json.loads(out)
    assert "autotune tune dense:m=3,n=5,k=7" in err
    assert row["origin"] in ("default", "nearest")
    assert sorted(row["files"]) == sorted(map(str, Path("out").glob("small*")))


def test_workloads_of_the_same_words_get_different_names():
    names = {name_of(Task.parse(f"contiguous:shape=4x6,strides={stride}x2")) for stride in (20, -20)}
    assert len(names) == 2
    assert all(map(str.isidentifier, names))


def test_a_shipped_record_is_exported_with_no_log_and_no_device(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED_LOGS")
    shipped = read_logs(Path(__file__).parents[1].glob("tuning_logs/cuda-*h100*.jsonl"))
    record = next(shipped).record
    assert (
        main(["export", record.input.workload, "--target", "cuda", "--device", "h100", "--name", "k", "-o", "."]) == 0
    )
    config = json.loads(Path("k.json").read_text())["config"]
    assert config["origin"] == "shipped"
    assert config["knobs"].items() >= record.config.knobs.items()
