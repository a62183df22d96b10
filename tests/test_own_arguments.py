"""Scalars, inputs that are updated in place, and results in float64 and every whole type."""

import json
import runpy
import shutil
import struct
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from cuda_emulator.checking import emulated_failures
from cuda_emulator.compiling import COMPILER
from helpers import CPU, H100, assert_right, cpu_info, normal, record_of, space_of
from remote_helpers import Processes
from test_types import library  # noqa: F401

import autotune
from autotune import AutotuneError, Task, WorkloadError, axis, compute, external, scalar, tensor
from autotune.cli import main
from autotune.execute.arrays.cuda import _CudaArrays
from autotune.execute.executor import Executor
from autotune.logs.files import read_logs, write_log
from autotune.measure.harness import Harness, Trial
from autotune.measure.remote.measurer import RemoteMeasurer
from autotune.measure.remote.wire import Offer
from autotune.runtime.targets import open_device, resolve
from autotune.search.problems import random_problem
from autotune.spec.errors import NoKernelError

pytestmark = pytest.mark.filterwarnings("ignore:.*is not tuned:autotune.AutotuneWarning")
EXAMPLES = [Path(__file__).parents[1] / f"examples/{name}.py" for name in ("saxpy", "histogram", "stencil")]
SAXPY, HISTOGRAM, STENCIL = WORKLOADS = "saxpy:n=300", "histogram:n=3000", "stencil:rows=9,columns=37"
for example in EXAMPLES:
    runpy.run_path(str(example))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def task_of(define, parameters="", body="", **defines):
    """With a hand-written kernel of one thread, if there is a body."""

    @autotune.workload
    def own_case():
        return define()

    source = autotune.Source(f"__kernel void own({parameters}) {{ {body} }}", "own", 1, 1, defines)
    autotune.template(own_case, target="opencl" if body else "cuda")(lambda task, knobs: source)
    return own_case()


def measured(task, program=None):
    with (device := open_device(resolve(CPU))).current():
        program = program or space_of(task, cpu_info()).default.plan.program()
        return Harness(device, random_problem(Task.parse(task).definition, 0)).measure([program], [[]], rounds=3)[0]


def test_a_call_updates_its_array_and_returns_it(library):  # noqa: F811
    target, send, fetch = library
    kernel, (x, y) = autotune.build(SAXPY, target), normal(2, 300)
    on_device = send(y.copy())
    assert kernel(2, send(x), on_device) is on_device
    assert kernel(y=on_device, a=np.float64(-0.5), x=send(x), out=on_device) is on_device
    assert_right(fetch(on_device), y + 1.5 * x)
    whole = send(np.concatenate([y[:1], y]))
    kernel(1.0, whole[:-1], whole[1:])  # x is read as it was before the call
    assert_right(fetch(whole), np.concatenate([y[:1], y + np.concatenate([y[:1], y[:-1]])]))


X = normal(300)


@pytest.mark.parametrize(
    ("arguments", "out", "cause"),
    [
        (("2", X, X.copy()), None, "a is a scalar of type float32: pass a number from Python or NumPy, not '2'"),
        ((X, 2.0, X.copy()), None, "a is a scalar of type float32: .* not ndarray"),
        ((1e39, X, X.copy()), None, r"cannot hold 1e\+39"),
        ((X, X.copy()), None, "takes a, x, y"),
        ((2.0, X, np.broadcast_to(X, 300)), None, "y is read-only"),
        ((2.0, X, autotune.constant(X)), None, "y is updated in place, so it cannot be a constant"),
        ((2.0, X, X.copy()), X.copy(), "out can only be y"),
        ((2.0, X, X.astype(float)), None, "y is float64, but this kernel needs float32"),
    ],
)
def test_a_bad_call_changes_nothing(arguments, out, cause):
    with pytest.raises(WorkloadError, match=cause):
        autotune.build(SAXPY, CPU)(*arguments, out=out)
    assert all((each == X).all() for each in arguments if isinstance(each, np.ndarray))


def twice_updated(x, y):
    return external(4, abs, y, updates=y), external(4, abs, x, updates=y)


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda x, y: external(3, abs, y, updates=y), r"shape \(3,\) cannot update y"),
        (lambda x, y: external(4, abs, y, updates=y, dtype="int32"), "int32 .* cannot update y"),
        (lambda x, y: external(4, abs, y, updates=tensor("w", 4, constant=True)), "not a constant one"),
        (lambda x, y: external(1, abs, y, updates=scalar("a")), "made by autotune.tensor"),
        (lambda x, y: external(4, abs, external(4, abs, y, updates=y)), "updates y must be returned"),
        (twice_updated, "two results update the input y"),
        (lambda x, y: compute(4, lambda i: scalar("a")[i]), "a is a scalar, and takes no index"),
        (lambda x, y: compute(4, lambda i: scalar("a", "float64")), "only an external reads"),
        (lambda x, y: compute(4, lambda i: scalar("a", "uint8", example=256)), "cannot hold 256"),
        (lambda x, y: compute(4, lambda i: scalar("a", "int32", example=0.5)), "pass a whole number"),
    ],
)
def test_a_bad_definition_is_refused(define, cause):
    with pytest.raises(WorkloadError, match=cause):
        task_of(lambda: define(tensor("x", 4), tensor("y", 4)))


def test_digests_are_the_first_releases_and_tell_the_new_kinds_apart():
    @autotune.workload
    def negated(kind: str = "plain"):
        a = scalar("a") if kind == "scalar" else tensor("a", ())
        x = tensor("x", 4, "float16")
        return external(4, np.subtract, a, x, dtype="float16", **{"updates": x} if kind == "updates" else {})

    @autotune.workload
    def scaled():
        a, x = tensor("a", ()), tensor("x", 4)
        return compute(4, lambda i: a[()] * x[i])

    assert (negated().digest, scaled().digest) == ("3eb06fdb2a9c4a0f", "8b80f6bb57710d25")
    assert len({negated(kind).digest for kind in ("plain", "scalar", "updates")}) == 3


@autotune.workload
def shifted_product(m: int):
    alpha, x, shift = scalar("alpha"), tensor("x", (m, 32), "float16"), scalar("shift", "int32")
    w, beta, r = tensor("w", (24, 32), "float16", constant=True), scalar("beta", "bfloat16"), axis(32)
    return compute((m, 24), lambda i, j: autotune.sum(alpha * x[i, r] * w[j, r], r) + beta[()] * x[i, j + shift])


def test_a_generated_kernel_takes_new_values_and_sizes_with_no_compiling(monkeypatch):
    kernel, w = autotune.build("shifted_product:m=1..8", CPU), normal(24, 32, dtype="float16")
    monkeypatch.setattr(open_device(resolve(CPU)), "load", None)
    for m, alpha, shift, beta in ((5, 0.25, 3, 2.0), (8, -1.0, 12, 0.5)):
        got = kernel(alpha, x := normal(m, 32, dtype="float16"), shift, w, beta)
        assert got.dtype == np.float16  # a scalar's type does not count
        want = alpha * x.astype(float) @ w.T + beta * np.pad(x, ((0, 0), (0, 8)))[:, shift : shift + 24]
        assert_right(got, want, "float16")


def test_a_kernel_of_scalars_alone_gives_a_numpy_array():
    task = task_of(lambda: (lambda start: compute(3, lambda i: start + i))(scalar("start", "int64")))
    np.testing.assert_array_equal(autotune.build(task, CPU)(2**60), 2**60 + np.arange(3), strict=True)


def test_timing_starts_each_call_from_the_original_values():
    def define():
        y = tensor("y", 4)
        return external(4, lambda y: y * 1e30, y, updates=y)

    # It takes a value that has been updated before for a fault.
    body = "for (int i = 0; i < 4; ++i) { if (y[i] * y[i] > 1e9f) y[4] = 0; y[i] *= 1e30f; }"
    task, device = task_of(define, "__global float* y", body), open_device(resolve(CPU))
    with device.current():
        harness = Harness(device, random_problem(task.definition, 0))
        for _ in range(2):
            trial = Trial(harness, space_of(task, cpu_info()).default.plan.program())
            assert trial.passes_once()
            trial.calibrate()
            assert trial.sample() > 0 and trial.sample() > 0
            trial.check()
            assert trial.result().status == "ok"
            copies = [device.download(each["y_"], 16).view(np.float32) for each in trial._sets]
            assert np.isfinite(copies).all() and sum(abs(each).max() > 1e9 for each in copies) == trial.calls


@pytest.mark.parametrize(
    ("workload", "right", "wrong", "cause"),
    [
        (SAXPY, "i < N", "i < N - 1", "is allowed"),
        (SAXPY, "if (i < N)", "if (i == N) y[i] = 0; if (i < N)", "wrote outside y"),
        (HISTOGRAM, "i < N", "i < N - 1", "not the exact value"),
        (STENCIL, "+ rate *", "+ (float)rate *", "where 1e-12 is allowed"),
    ],
)
def test_a_slightly_wrong_kernel_fails(workload, right, wrong, cause):
    program = space_of(workload, cpu_info()).default.plan.program()
    source = program.run[0].source.replace(right, wrong)
    result = measured(workload, replace(program, run=(replace(program.run[0], source=source),)))
    assert result.status == "wrong_result" and cause in result.message


def test_several_results_of_which_one_updates_keep_all_their_digits():
    def define():
        counts, x = tensor("counts", 2, "uint64"), tensor("x", 2, "float64")
        return external(2, lambda x: x * 0.1e-200, x), external(2, lambda n: n + 2**63, counts, updates=counts)

    body = "for (int i = 0; i < 2; ++i) out[i] = x[i] * FACTOR, counts[i] += 1UL << 63;"
    task = task_of(define, "__global ulong* counts, __global double* x, __global double* out", body, FACTOR=0.1e-200)
    assert measured(task).status == "ok"
    small, updated = autotune.build(task, CPU)(counts := np.array([1, 2], np.uint64), np.array([1.0, 3.0]))
    assert updated is counts and counts.tolist() == [2**63 + 1, 2**63 + 2]
    assert small.tolist() == [0.1e-200, 3 * 0.1e-200]


def test_a_define_may_be_any_float():
    def define():
        return external(4, lambda x: x, tensor("x", 4))

    numbers = {"LOW": -np.inf, "HIGH": np.inf, "NONE": np.nan, "TENTH": np.float32(0.1)}
    body = "".join(f"out[{at}] = {name};" for at, name in enumerate(numbers))
    task = task_of(define, "__global float* x, __global float* out", body, **numbers)
    np.testing.assert_array_equal(autotune.build(task, CPU)(np.zeros(4, np.float32)), np.float32([*numbers.values()]))


def test_an_update_too_faint_to_check_gets_a_warning():
    def define():
        a, y = scalar("a", example=1e-7), tensor("y", 64)
        return external(64, np.add, a, y, updates=y)

    with pytest.warns(autotune.AutotuneWarning, match="left y as it is would pass"):
        random_problem(task_of(define).definition, 0)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ("__global double* u, double rate", "must have 3: u_ as a pointer, rate_ as one float64 by value, "),
        ("__global double* u, __global double* rate, __global double* out", "take rate_ as one float64 by value"),
        ("__global double* u, float rate, __global double* out", "take rate_ as one float64 by value"),
    ],
)
def test_a_wrong_signature_is_named(parameters, cause):
    def define():
        u = tensor("u", 2, "float64")
        return external(2, np.add, u, scalar("rate", "float64"))

    with pytest.raises(autotune.CompileError, match=cause):
        autotune.build(task_of(define, parameters, ";"), CPU)(np.zeros(2), 1.0)


def test_a_device_with_no_float64_says_so():
    with pytest.raises(NoKernelError, match=r"the device has no float64 \(cl_khr_fp64\), which u needs"):
        _ = space_of(STENCIL, replace(cpu_info(), has_float64=False)).default


def test_the_examples_tune_over_rpc(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_TOKEN", "a token for tests")
    with Processes() as processes:
        address = processes.server("--target", CPU).address
        assert main(["tune", *WORKLOADS, "--trials", "1", "--tuner", "grid", "--rpc", address]) == 0
    records = [entry.record for entry in read_logs(["autotune.log"])]
    assert {(each.input.workload, each.result.status) for each in records} == {(each, "ok") for each in WORKLOADS}


@pytest.mark.parametrize(
    ("workload", "cause"),
    [(SAXPY, "pass a scalar to a kernel"), (HISTOGRAM, "updates an input"), ("wide", "check this task's types")],
)
def test_an_older_server_is_refused(workload, cause):
    task = Task.parse(workload) if ":" in workload else task_of(lambda: external(2, abs, tensor("x", 2, "float64")))
    offers = [Offer(H100, "cuda:0", "elder", 1, "0.1.0", None, checks_types=True, takes_scalars=True)]
    with closing(RemoteMeasurer(SimpleNamespace(device=H100, offers=lambda: offers, close=list), 10, 1)) as measurer:
        [future] = measurer.submit(random_problem(task.definition, 0), [space_of(task, H100).default.plan.program()])
        with pytest.raises(AutotuneError, match=f"on elder is too old to .*{cause}"):
            future.result()


def test_an_exported_opencl_kernel_runs_from_its_json_alone():
    assert main(["export", SAXPY, "--target", CPU, "--name", "k", "-o", "."]) == 0
    description, device = json.loads(Path("k.json").read_text()), open_device(resolve(CPU))
    assert description["version"] == 3
    assert [(each["name"], each["role"], each["dtype"]) for each in description["buffers"]] == [
        ("a_", "scalar", "float32"),
        ("x_", "input", "float32"),
        ("y_", "updated", "float32"),
    ]
    [launch], (x, y) = description["run"], normal(2, 300)
    memory = {n: cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=v) for n, v in (("x_", x), ("y_", y))}
    kernel = cl.Kernel(cl.Program(device.context, Path(launch["file"]).read_text()).build(), launch["kernel"])
    arguments = [(memory | {"a_": np.float32(3)})[name] for name in launch["arguments"]]
    kernel(device.stream, [launch["grid"][0] * launch["block"][0]], launch["block"], *arguments)
    assert_right(device.download(memory["y_"], y.nbytes).view(np.float32), 3.0 * x + y)


CALLER = """
#include <stdio.h>
#include "k.h"
cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** each) {
  return printf("%g %zu %zu", *(float*)each[0], *(size_t*)each[1], *(size_t*)each[2]), cudaSuccess;
}
int main(void) { return k_run(2.5f, (const void*)32, (void*)64, NULL, NULL, NULL); }
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
def test_an_exported_cuda_launcher_passes_its_scalar():
    write_log("autotune.log", [record_of(SAXPY, space_of(SAXPY, replace(H100, name="H100 elsewhere")).default)])
    assert main(["export", SAXPY, "--device", "elsewhere", "--name", "k", "-o", "."]) == 0
    Path("main.c").write_text(CALLER)
    build = ["nvcc", "--no-device-link", "main.c", "k.cu", "-Xlinker=--wrap=cudaLaunchKernelExC", "-o", "main"]
    subprocess.run(build, check=True)
    assert subprocess.check_output(["./main"], text=True) == "2.5 32 64"


def cuda_candidates():
    generated = space_of("shifted_product:m=2", H100, "map").default
    return [generated, *(space_of(each, H100).default for each in WORKLOADS)]


def test_nvrtc_compiles_the_cuda_kernels_and_the_check_of_doubles():
    nvrtc = pytest.importorskip("autotune.runtime.nvrtc")
    from autotune.measure.checker import checker_source

    check = checker_source("cuda", False, random_problem(Task.parse(STENCIL).definition, 0), "float64")
    for source in (check, *(each.plan.program().run[-1].source for each in cuda_candidates())):
        assert nvrtc.compile_cubin(source, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.skipif(not COMPILER, reason="the emulator needs g++")
def test_the_cuda_kernels_are_right_on_the_emulator():
    assert emulated_failures(cuda_candidates()) == []


class Addresses(_CudaArrays):
    """Arrays that are only an address and a length, on stream 7."""

    library = "none"
    signature = scratch = empty = empty_as = snapshot = zeros = None

    def ready_address(self, array):
        return array.address

    handle = ready_address

    def stream(self, array, device):
        return 7


def test_on_cuda_each_launch_has_its_own_value_also_in_a_capture(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    from recorded_cuda_driver import recorded_device

    device, calls = recorded_device(monkeypatch)
    program, sizes = space_of(SAXPY, H100).default.plan.program(), [8, 8, 8]
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, 12040))
    monkeypatch.setattr(driver, "cuFuncGetParamInfo", lambda _, at: (0, 0, sizes[at]) if at < 3 else (1, 0, 0))
    with pytest.raises(autotune.CompileError, match="must take a_ as one float32 by value"):
        Executor(device, program)
    sizes[0] = 4
    executor, (x, y) = Executor(device, program), (SimpleNamespace(address=at, nbytes=1200) for at in (2048, 4096))

    def call(a):
        assert executor.run_new(Addresses(), x, [struct.pack("f", a), x, y], [("out", (300,), "float32")]) == [y]

    call(0.0)
    driver.cuStreamBeginCapture(7, None)
    call(-0.0)
    call(2.0)
    _, captured = driver.cuStreamEndCapture(7)
    assert calls + captured == [(7, "saxpy", bits, 2048, 4096) for bits in (0, 0x80000000, 0x40000000)]


@pytest.mark.gpu
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_on_a_gpu(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert "matches" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_graph_replays_the_values_that_it_captured():
    torch = pytest.importorskip("torch")
    kernel, graph = autotune.build(SAXPY, "cuda"), torch.cuda.CUDAGraph()
    x, y = torch.ones(300, device="cuda"), torch.zeros(300, device="cuda")
    with torch.cuda.graph(graph):
        kernel(1.0, x, y)
        kernel(10.0, x, y)
    kernel(100.0, x, y)
    graph.replay()
    graph.replay()
    assert y.tolist() == [122.0] * 300
