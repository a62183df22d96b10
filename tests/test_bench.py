"""A whole model's time by kernel, and cuBLASLt as a peer."""

import ctypes
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import CPU, H100
from onnx_models import Model

import autotune
from autotune import Task
from autotune.cli import main
from autotune.jobs.roofline import roofline
from autotune.jobs.side_by_side import _agrees
from autotune.networks.tasks import model_tasks
from autotune.runtime.targets import open_device, resolve
from autotune.search.problems import random_problem
from autotune.spec.program import Launch


@pytest.fixture
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autotune.jobs.side_by_side._SPIN_SECONDS", 0)
    m = Model(x=("rows", 16))
    first, second = m.rng.normal(size=(2, 16, 16)) / 4
    onnx.save(m.finish(m.Softmax(m.MatMul(m.MatMul("x", first), second))), "net.onnx")
    return "net.onnx"


@pytest.mark.parametrize("rows", ["8", "1..8"])
def test_a_whole_model_is_broken_down_by_kernel(model_file, capsys, rows):
    command = ["bench", model_file, "--whole", "--target", CPU, "--shape", f"{rows}x16"]
    assert main([*command, "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    kernels = {each["workload"]: each for each in row["kernels"] if each["roofline"]}
    counts = model_tasks(model_file, {"x": (8, 16)}).counts
    assert {workload: each["launches"] for workload, each in kernels.items()} == {str(t): n for t, n in counts.items()}
    dense = kernels["dense:m=8,n=16,k=16,weight=constant"]
    assert (dense["launches"], dense["flops"], dense["nbytes"]) == (2, 2 * 8 * 16 * 16, 4 * (8 + 16 + 8) * 16)
    shares = [each["share"] for each in row["kernels"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    assert main(command) == 0
    table = capsys.readouterr().out.partition("\n\n")[2].splitlines()
    assert table[1].split()[:4] == ["share", "launches", "each", "roofline"] and len(table) == 2 + len(shares)


def test_a_roofline_counts_what_a_workload_needs():
    large = "dense:m=4096,n=4096,k=4096,dtype=float16"
    half, eight_bits = (
        roofline(Task.parse(large + keys), H100) for keys in ("", ",input_dtype=int8,weight_dtype=int8")
    )
    assert half.limit == "arithmetic" and half.seconds == pytest.approx(2 * 4096**3 / 1.07e15, rel=0.01)
    assert eight_bits.seconds == half.seconds / 2
    row = roofline(Task.parse("dense:m=1,n=4096,k=4096,dtype=float16"), H100)
    assert (row.limit, row.seconds) == ("memory", 2 * 4098 * 4096 / H100.bytes_per_second)
    full, causal = (Task.parse(f"attention:b=1,heads=2,q=63,kv=63,d=32,causal={each}") for each in ("false", "true"))
    assert roofline(causal, H100).flops * 63 == roofline(full, H100).flops * 32
    sliced = Task.parse("net.elementwise:shape=10,formula=a/a/mul,a=1000")
    assert roofline(sliced, H100).nbytes == 2 * 10 * 4


@pytest.mark.parametrize("is_cpu", [True, False])
def test_on_opencl_a_profile_runs_each_kernel_in_its_place(monkeypatch, is_cpu):
    device = open_device(resolve(CPU))
    monkeypatch.setattr(device, "info", replace(device.info, is_cpu=is_cpu))
    source = "__kernel void count(__global int* n) { n[0] += 1; }"
    kernel, memory = (
        device.load(Launch("count", source, ("n",), (1,), (1,)), device.compile(source)),
        device.allocate(4),
    )
    device.fill(memory.handle, 0, 4)
    assert len(device.profile([(kernel, (memory.handle,))] * 3, {}, rounds=4)) == 3
    assert device.download(memory.handle, 4).view("int32")[0] == 3 * 5


def test_on_cuda_a_kernels_time_is_what_it_adds_to_a_graph(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    from recorded_cuda_driver import recorded_device

    (device, calls), costs, destroyed = recorded_device(monkeypatch), {"short": 2, "long": 7}, []

    def milliseconds(*_):
        graph = next(call[2] for call in reversed(calls) if call[1] == "graph")
        return 0, 100 + sum(costs[name] for name, _ in graph)

    monkeypatch.setattr(driver, "cuEventElapsedTime", milliseconds)
    monkeypatch.setattr(driver, "cuGraphExecDestroy", destroyed.append)
    kernels = [device.load(Launch(name, "", ("x",), (1,), (1,)), b"") for name in ("short", "long", "short")]
    assert device.profile([(each, (1024,)) for each in kernels], {}, 3) == pytest.approx([2e-3, 7e-3, 2e-3])
    assert list(map(len, destroyed)) == [3, 4, 5]


class HostCublasLt:
    """Column-major products of float32 on the host. Its second algorithm fails, and its third is wrong."""

    def __init__(self):
        self.made = [None]

    def __getattr__(self, name):
        def create(pointer, *settings):
            pointer._obj.value = len(self.made)
            self.made.append([getattr(each, "value", each) for each in settings])

        return create if name.endswith("Create") else lambda *_: 0

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        self.results, arguments[-1]._obj.value = ctypes.addressof(arguments[-2]), 4

    def matrix(self, address, layout):
        _, rows, columns, leading = self.made[layout.value]
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (columns, leading)).T[:rows]

    def cublasLtMatmul(self, *arguments):
        number = (ctypes.cast(arguments[12], ctypes.c_void_p).value - self.results) // 96
        a, b, out = (self.matrix(*arguments[at : at + 2]) for at in (3, 5, 10))
        out[:] = a.T @ b + (number == 2)
        return 15 * (number == 1)


def test_each_algorithm_of_cublaslt_that_works_is_a_peer(monkeypatch):
    torch = pytest.importorskip("torch")
    from autotune.jobs import cublaslt_peers

    task = Task.parse("dense:m=3,n=5,k=7")
    problem = random_problem(task.definition, seed=1)
    sets = [{name: torch.tensor(np.frombuffer(problem.inputs[name], "float32")).view(-1, 7) for name in "xw"}]

    def offered(task):
        return list(cublaslt_peers.peers(task, sets, 1, lambda *_: None))

    monkeypatch.setattr(cublaslt_peers, "_handle", cublaslt_peers._handle.__wrapped__)
    monkeypatch.setattr(cublaslt_peers, "_library", object)
    with pytest.warns(autotune.AutotuneWarning, match="cublaslt is left out"):
        assert not offered(task)
    monkeypatch.setattr(cublaslt_peers, "_library", lambda library=HostCublasLt(): library)  # noqa: B008
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    with pytest.warns(autotune.AutotuneWarning, match="cublaslt-2 gives another result"):
        assert [peer.name for peer in offered(task) if _agrees(task, peer, problem)] == ["cublaslt-0", "cublaslt-3"]
    assert not offered(Task.parse("dense:m=3,n=5,k=7,bias=true"))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_pytorch_copies_elements_where_our_kernel_moves_words(monkeypatch, dtype):
    torch = pytest.importorskip("torch")
    from autotune.jobs import torch_peers

    task = Task.parse(f"contiguous:shape=3x5x8,perm=1x0x2,dtype={dtype}")
    problem = random_problem(task.definition, seed=1)
    monkeypatch.setattr(torch_peers, "graph_timer", lambda *_: None)
    peer, _ = torch_peers._copy_peers(task, torch.tensor(np.frombuffer(problem.inputs["x"], "int32")), 1, 1)
    assert _agrees(task, peer, problem)
