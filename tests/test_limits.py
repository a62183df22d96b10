"""Bad surroundings and unusual arrays end in a right result or one clear line."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from contextlib import closing

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools
import pytest
from helpers import CPU, assert_right, normal
from test_measurer import RIGHT, measure

import autotune
from autotune import ops
from autotune.measure import messages, turns
from autotune.measure.local import LocalMeasurer
from autotune.runtime.targets import open_device, resolve
from autotune.search.problems import random_problem
from autotune.spec.errors import DeviceMemoryError
from autotune.spec.program import Buffer, Launch, Program

pytestmark = pytest.mark.filterwarnings("ignore")
X = normal(8, 8)


@pytest.mark.parametrize("memory", ["pool", "svm"])
def test_pyopencl_memory_events_and_byte_order(memory):
    queue = cl.CommandQueue(context := open_device(resolve(CPU)).context)
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    x = cl.array.to_device(
        queue, X, allocator=pool if memory == "pool" else cl.tools.SVMAllocator(context, queue=queue)
    )
    assert_right(ops.dense(x.T, autotune.constant(x)).get(), X.T @ X.T)
    x.add_event(gate := cl.UserEvent(context))
    y = ops.dense(x, x, out=cl.array.empty(queue, X.shape, X.dtype))
    threading.Event().wait(0.1)
    status = y.events[-1].command_execution_status
    gate.set_status(0)
    assert status > 0
    assert_right(ops.dense(x, x, out=x).get(), X @ X.T)
    with pytest.raises(autotune.WorkloadError, match="byte order"):
        ops.dense(*[cl.array.to_device(queue, X.astype(">f4"))] * 2)


def test_out_is_a_write_and_a_sparse_tensor_is_refused():
    x = pytest.importorskip("torch").ones(8, 8)
    assert ops.dense(x, x, out=x.clone(), target=CPU)._version
    with pytest.raises(autotune.WorkloadError, match="sparse"):
        ops.dense(x.to_sparse(), x, out=x.clone(), target=CPU)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused():
    torch = pytest.importorskip("torch")
    x = torch.ones(8, 8)
    nested = torch.nested.nested_tensor([x, x[:3]])
    for call in (
        lambda: ops.dense(nested, x, target=CPU),
        lambda: ops.dense(x, x, out=nested, target=CPU),
        lambda: ops.contiguous(nested, target=CPU),
        lambda: ops.contiguous(x.T, out=nested, target=CPU),
        lambda: ops.is_contiguous(nested),
    ):
        with pytest.raises(autotune.WorkloadError, match="nested"):
            call()


def test_a_forked_child_gets_an_error():
    ops.dense(X, X, target=CPU)
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            ops.dense(X, X, target=CPU)
        except autotune.AutotuneError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_workload_larger_than_memory():
    with pytest.raises(DeviceMemoryError, match="MB of memory"):
        random_problem(autotune.Task.parse("dense:m=1000000,n=1000000,k=8").definition, 0)
    with pytest.raises(DeviceMemoryError, match="MB of memory"):
        ops.dense(*[np.broadcast_to(X[0], (1 << 20, 8))] * 2, target=CPU)


def test_the_copies_that_checking_and_timing_make_count_as_memory(monkeypatch):
    task = autotune.Task.parse("einsum:a=i,b=j,out=ij,i=1000,j=1000")
    tracemalloc.start()
    problem = random_problem(task.definition, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for module in ("search.problems", "measure.local"):
        monkeypatch.setattr(f"autotune.{module}.host_bytes", lambda: int(0.9 * peak))
    with pytest.raises(DeviceMemoryError, match="checking the workload needs"):
        random_problem(task.definition, 0)
    program = Program((Buffer("out", problem.expected.nbytes, "output"),), (), ())
    with closing(LocalMeasurer(resolve(CPU), 20)) as measurer, pytest.raises(DeviceMemoryError, match="timing the"):
        measurer.submit(problem, [program])[0].result()


@pytest.mark.parametrize(("name", "cause"), [("k", "has 1 parameters, but must have 2"), ("j", "no kernel named j")])
def test_a_wrong_signature(name, cause):
    device, source = open_device(resolve(CPU)), "__kernel void k(__global float* x) {}"
    with pytest.raises(autotune.AutotuneError, match=cause):
        device.load(Launch(name, source, ("x", "y"), (1,), (1,)), device.compile(source))


def test_a_silent_holder_does_not_keep_the_device(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(turns, "_SILENCE_SECONDS", 0.1)
    with turns.exclusive_use(resolve(CPU)), pytest.warns(match="suspended"), turns.exclusive_use(resolve(CPU)):
        pass


def test_a_signal_or_an_unwritable_folder_is_no_measurement():
    with closing(LocalMeasurer(resolve(CPU), timeout=20)) as measurer:
        measure(measurer, RIGHT)
        for worker in measurer._compilers:
            if worker._process:
                shutil.rmtree(worker._folder)
        with pytest.raises(DeviceMemoryError, match="cannot write"):
            measure(measurer, "not C")
        measurer._runner._process.terminate()
        measurer._runner._process.wait(10)  # or it might answer before the signal ends it
        with pytest.raises(DeviceMemoryError, match="from outside"):
            measurer._runner.ask(messages.Open(True), 10)
        measurer._runner._folder.mkdir()  # as PoCL does once a cleaner has removed it, before it aborts
        assert "cannot write" in str(measurer._runner._shortage(""))
        measurer._runner._folder.rmdir()


UNLOADING = """if True:
    from autotune.runtime import cache, pocl_cache, targets
    from autotune.spec.program import Launch

    def load(number):
        source = f"__kernel void k(__global int* y) {{ *y = {number}; }}"
        return device.load(Launch("k", source, ("y",), (1,), (1,)), device.compile(source))

    def run(kernel):
        kernel.launch((y := device.allocate(4).handle,), device.stream)
        return device.download(y, 4)[0]

    pocl_cache._SPARED, device = 1, targets.open_device(targets.resolve("opencl:cpu"))
    kept = load(9)
    print(*(run(load(number)) for number in (1, 2, 3, 1)), run(kept))
    print(len(list(cache.cache_folder().glob("pocl/**/program.bc"))))"""


def test_pocl_keeps_the_files_of_loaded_kernels_and_few_others(monkeypatch, tmp_path):
    monkeypatch.delenv("POCL_CACHE_DIR")
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    *results, programs = map(int, subprocess.check_output([sys.executable, "-c", UNLOADING]).split())
    assert (results, programs) == ([1, 2, 3, 1, 9], 3)
    assert list((tmp_path / "pocl").iterdir()) == []


@pytest.mark.filterwarnings("error")
def test_a_reference_beyond_float32_is_infinite_without_a_warning():
    problem = random_problem(autotune.Task.parse("net.elementwise:shape=64,formula=a/3e38/mul,a=1").definition, 0)
    assert np.isinf(np.frombuffer(problem.expected, np.float32)).any()
