"""Small steps that need nothing of each other are one launch."""

from contextlib import closing

import numpy as np
import pytest
from cuda_emulator import COMPILER, emulated_failures
from helpers import CPU, H100, as_gpu, cpu_info, failures, random_configs, space_of

import autotune
from autotune import Task
from autotune.execute.link import Step, Steps
from autotune.measure.local import LocalMeasurer
from autotune.networks.together import launched_together
from autotune.runtime.targets import resolve
from autotune.search.problems import random_problem

COUNT = Task.parse("net.compute:rank=1,tensor=3/axis/3/int64:1/i0/x0/1/add,dtype=int64")
TURN = Task.parse("net.compute:rank=2,tensor=70/axis/12/axis/70/12/float16:2/i0/11/i1/sub/x0/2.0/mul,dtype=float16")
MASK = Task.parse("net.compute:rank=2,tensor=5/axis/9/axis/5/int32:1/i1/i0/x0/less,dtype=bool")
WIDE = Task.parse("net.compute:rank=1,tensor=3/axis/3/float32:1/i0/x0/exp")
SUM = Task.parse("net.compute:rank=1,tensor=3/axis/4/axis/3/4/float32:2/i0/i1/x0/add:i1")


def merged(*steps):
    return launched_together(Steps(steps=[Step(task, (source,), (target,)) for task, source, target in steps])).steps


@pytest.mark.parametrize(
    ("steps", "outputs"),
    [
        pytest.param([(COUNT, 1, 2), (TURN, 3, 4), (MASK, 5, 6)], [(2, 4, 6)], id="neighbours"),
        pytest.param([(COUNT, 1, 1), (SUM, 3, 4), (COUNT, 5, 5)], [(4,), (1, 5)], id="past another step"),
        pytest.param([(TURN, 1, 2), (WIDE, 3, 4)], [(2,), (4,)], id="two tolerances"),
        pytest.param([(COUNT, 1, 2), (COUNT, 2, 3)], [(2,), (3,)], id="one reads the other"),
        pytest.param([(COUNT, 1, 2), (COUNT, 3, 1)], [(2,), (1,)], id="one overwrites what the other reads"),
        pytest.param([(COUNT, 1, 2), (SUM, 2, 4), (COUNT, 5, 6)], [(2,), (4,), (6,)], id="a step between needs it"),
    ],
)
def test_which_steps_join(steps, outputs):
    assert [step.outputs for step in merged(*steps)] == outputs


@pytest.fixture
def task():
    return merged((COUNT, 1, 2), (TURN, 3, 4), (MASK, 5, 6))[0].task


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_one_kernel_gives_each_result(task):
    x, lengths = np.arange(840, dtype="float16").reshape(70, 12), np.arange(5, dtype="int32")
    assert len(space_of(task, cpu_info()).default.plan.program().run) == 1
    count, turned, mask = autotune.build(task, CPU)(np.array([2**40, 0, -1]), x, lengths)
    assert count.tolist() == [2**40 + 1, 1, 0]
    assert np.array_equal(turned, 2 * x[:, ::-1]) and np.array_equal(mask, np.arange(9) < lengths[:, None])


def test_its_configs_pass_the_check(task):
    candidates = random_configs(task, as_gpu(cpu_info()), "together", 2) + random_configs(task, cpu_info(), "sketch", 1)
    assert failures(candidates, CPU) == []
    assert not COMPILER or emulated_failures([space_of(task, H100).default]) == []


def test_results_with_no_wide_float_are_checked_by_their_types_and_exactly():
    read = "net.compute:rank=1,tensor=20000/axis/20000/float32:1/i0/x0"
    codes = Task.parse(f"{read}/exp/as_float8_e4m3fn,dtype=float8_e4m3fn")
    ties = Task.parse(f"{read}/1000.0/mul/as_int32,dtype=int32")
    off_by_one = Task.parse(str(COUNT).replace("1/add", "2/add"))
    right, wrong = (merged((codes, 1, 2), (ties, 3, 4), (last, 5, 6))[0].task for last in (COUNT, off_by_one))
    programs = [space_of(each, cpu_info()).default.plan.program() for each in (right, wrong)]
    with closing(LocalMeasurer(resolve(CPU), timeout=20)) as measurer:
        futures = measurer.submit(random_problem(right.definition, 0), programs)
        assert [each.result().status for each in futures] == ["ok", "wrong_result"]
