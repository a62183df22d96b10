"""Candidates that are wrong, crash or hang. Each is written by hand, for `out = x * 2` on 1000 floats."""

import os
import re
import signal
from contextlib import closing

import numpy as np
import pytest
from helpers import CPU, space_of

from autotune.measure.harness import Harness
from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Problem
from autotune.runtime import cache
from autotune.runtime.targets import open_device, resolve
from autotune.search.problems import random_problem
from autotune.spec.errors import AutotuneError, DeviceMemoryError
from autotune.spec.program import Buffer, Launch, Program

X = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
PROBLEM = Problem({"x": X.view(np.uint8).data}, (X * 2).view(np.uint8).data, "float32", 5e-5)
RIGHT = "for (int i = 0; i < 1000; ++i) out[i] = x[i] * 2;"


def program(body):
    source = f"__kernel void candidate(__global float* x, __global float* out) {{ {body} }}"
    buffers = (Buffer("x", 4000, "input"), Buffer("out", 4000, "output"))
    return Program(buffers, (), (Launch("candidate", source, ("x", "out"), (1,), (1,)),))


@pytest.fixture(scope="module")
def measurer():
    with closing(LocalMeasurer(resolve(CPU), timeout=3)) as opened:
        yield opened


def measure(measurer, body):
    return measurer.submit(PROBLEM, [program(body)])[0].result()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("", "wrong_result", "unwritten"),
        (RIGHT.replace("1000", "999"), "wrong_result", "unwritten"),
        (RIGHT + "out[1000] = 0;", "wrong_result", "wrote outside out"),
        (RIGHT + "out[-1] = 0;", "wrong_result", "wrote outside out"),
        (RIGHT + "out[500] += 0.001f;", "wrong_result", "5e-05 is allowed"),
        (RIGHT + "out[999] += 0 * x[1000];", "wrong_result", "not finite"),
        (RIGHT + "x[999] += 1e-6f;", "wrong_result", "wrote to its input x"),
        ("not C", "compile_error", "error"),
        ("*(volatile __global float*)8 = x[0];", "runtime_error", "ended with status"),
        ("while (1) ((volatile __global float*)out)[0] = 1;", "timeout", "no answer in 3 s"),
    ],
)
def test_a_bad_candidate_fails_alone(measurer, body, status, cause):
    result = measure(measurer, body)
    assert (result.status, result.seconds) == (status, ())
    assert cause in result.message
    assert min(measure(measurer, RIGHT).seconds) > 0


@pytest.mark.parametrize("dropped", ["bias=true,", "residual=add,"])
def test_dropping_part_of_the_tail_is_wrong(measurer, dropped):
    workload = "dense:bias=true,residual=add,m=8,n=16,k=512"
    whole, partial = (
        space_of(text, measurer.device).default.plan for text in (workload, workload.replace(dropped, ""))
    )
    problem = random_problem(whole.definition, 0)
    results = [future.result().status for future in measurer.submit(problem, [whole.program(), partial.program()])]
    assert results == ["ok", "wrong_result"]


def test_dropping_one_step_of_the_depth_is_wrong(measurer):
    plan = space_of("dense:m=8,n=16,k=4096,bias=true", measurer.device, "cpu").default.plan
    right = plan.program()
    *others, last = right.run
    source, count = re.subn(r"(int k\w* = 0; k\w* <) 1024", r"\1 1023", last.source)  # in each of four chains
    assert count
    short = Launch(last.name, source, last.arguments, last.grid, last.block)
    [future] = measurer.submit(
        random_problem(plan.definition, 0), [Program(right.buffers, right.prepare, (*others, short))]
    )
    assert future.result().status == "wrong_result"


def test_a_hung_compiler_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "never.h")
    with closing(LocalMeasurer(resolve(CPU), timeout=10, compile_timeout=1)) as measurer:
        assert measure(measurer, f'\n#include "{tmp_path}/never.h"\n').message == "compiling: no answer in 1 s"
        measurer._compile_timeout = 60
        assert measure(measurer, RIGHT).status == "ok"


def test_a_crash_among_finalists_is_pinned_on_the_right_one(measurer):
    programs = [program(RIGHT), program("*(volatile __global float*)8 = x[0];")]
    assert [result.status for result in measurer.compare(PROBLEM, programs).result()] == ["ok", "runtime_error"]


def test_a_worker_killed_while_idle_is_no_candidates_fault(measurer):
    measure(measurer, RIGHT)
    process = measurer._runner._process
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    assert measure(measurer, RIGHT).status == "ok"


def test_lack_of_memory_is_no_measurement(measurer):
    greedy = program(RIGHT)
    greedy = Program((*greedy.buffers, Buffer("spare", 1 << 45, "scratch")), (), greedy.run)
    with pytest.raises(DeviceMemoryError):
        measurer.submit(PROBLEM, [greedy])[0].result()


def test_a_timer_that_reads_zero(monkeypatch):
    device = open_device(resolve(CPU))
    monkeypatch.setattr(device, "timer", lambda enqueue: lambda: 0.0)
    [result] = Harness(device, PROBLEM).measure([program(RIGHT)], [[]], rounds=3)
    assert result.median > 0


class TestCompileCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("AUTOTUNE_CACHE_MB", "1")

    def test_it_stays_under_its_limit_and_keeps_the_newest(self, tmp_path):
        for number in range(2000):
            cache.cached("cc", str(number), lambda: bytes(4000))
        assert 1 << 19 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 1 << 20
        assert cache.cached("cc", "1999", lambda: b"again") == bytes(4000)
        assert cache.cached("other", "1999", lambda: b"again") == b"again"

    def test_a_damaged_entry_is_compiled_again(self, tmp_path):
        cache.cached("cc", "source", lambda: b"binary")
        [entry] = (path for path in tmp_path.rglob("*") if path.is_file())
        entry.write_bytes(entry.read_bytes()[:-1])
        assert cache.cached("cc", "source", lambda: b"fresh") == b"fresh"

    def test_work_goes_on_where_it_cannot_be_written(self, tmp_path, monkeypatch):
        (tmp_path / "file").touch()
        monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "file" / "cache"))
        with closing(LocalMeasurer(resolve(CPU), timeout=20)) as measurer:
            assert measure(measurer, RIGHT).status == "ok"

    def test_a_bad_limit_is_named(self, monkeypatch):
        monkeypatch.setenv("AUTOTUNE_CACHE_MB", "lots")
        with pytest.raises(AutotuneError, match="AUTOTUNE_CACHE_MB"):
            LocalMeasurer(resolve(CPU), timeout=1)
