"""The last check of a range's configs, where memory is short. The device is simulated."""

from concurrent.futures import Future

import pytest
from helpers import H100

from autotune import AutotuneWarning, Task
from autotune.dispatch.points import smaller
from autotune.logs.files import LogWriter, read_logs
from autotune.measure.protocol import Measurement
from autotune.schedule.space import Space
from autotune.search.journal import Journal
from autotune.search.options import Options
from autotune.search.range_check import RangeCheck
from autotune.search.round import Shared
from autotune.search.session import Session
from autotune.spec.errors import DeviceMemoryError

DENSE = Task.parse("dense:m=1..64,n=8,k=8")  # timed at 64, 16, 4 and 1, and checked at 45, 11 and 3 too
SHORT = DeviceMemoryError("no room")


class Scripted:
    """Its problems are values of m, and its programs are candidates. `outcome` gives a status or an error."""

    device, parallelism, shares_host = H100, 1, True

    def __init__(self, outcome):
        self._outcome, self.passed = outcome, set()

    def _later(self, m, configs, pick):
        future, outcomes = Future(), [self._outcome(m, each) for each in configs]
        if SHORT in outcomes:
            future.set_exception(SHORT)
        else:
            self.passed |= {m} if "ok" in outcomes else set()
            future.set_result(pick([Measurement(each, (1e-3,) * (each == "ok")) for each in outcomes]))
        return future

    def submit(self, m, configs):
        return [self._later(m, [each], lambda results: results[0]) for each in configs]

    def compare(self, m, configs):
        return self._later(m, configs, list)

    def forget(self, m):
        pass


def tune(log, measurer, trials=4, largest_reference=64):
    class OfSizes(Session):
        def _problem(self, task):
            if task.point["m"] > largest_reference:
                raise SHORT
            return task.point["m"]

        def _programs(self, candidates):
            return candidates

    return OfSizes(measurer, LogWriter(log), Options(trials, tuner="random")).run({DENSE: 1})[0]


def revocations(log):
    return {entry.record.result.message for entry in read_logs([log]) if entry.record.revokes}


def test_the_largest_sizes_that_fit_stand_in(tmp_path):
    measurer = Scripted(lambda m, _: SHORT if m in (45, 31) else "ok")
    with pytest.warns(AutotuneWarning, match="checked at m=21 in place of m=45: no room"):
        assert not tune(tmp_path / "log", measurer).error
    assert measurer.passed == {1, 3, 4, 11, 16, 21, 64}


@pytest.mark.filterwarnings("ignore:.*in place of")
def test_a_config_that_is_wrong_at_those_sizes_is_revoked(tmp_path):
    assert tune(tmp_path / "log", Scripted(lambda m, _: {45: SHORT, 31: "wrong_result"}.get(m, "ok"))).error
    assert revocations(tmp_path / "log") == {"at m=31: "}


@pytest.mark.filterwarnings("error")
def test_a_shortage_that_passes_costs_no_check(tmp_path):
    faults = [SHORT]
    measurer = Scripted(lambda m, _: faults.pop() if m == 45 and faults else "ok")
    assert not tune(tmp_path / "log", measurer).error
    assert not faults and 45 in measurer.passed


def test_one_configs_shortage_does_not_hide_anothers_wrong_result(tmp_path):
    space = Space(DENSE.pointed({"m": 64}), H100, ["dense.simt"])
    greedy, wrong = space.default, Space(space.task, H100, ["dense.small_batch"]).default
    measurer = Scripted(lambda m, each: "ok" if m != 45 else SHORT if each.key == greedy.key else "wrong_result")
    journal = Journal(LogWriter(tmp_path / "log"), [], None, None)
    check = RangeCheck(DENSE, Shared(measurer, None, None, journal, None, lambda at: at.point["m"], list, None))
    with pytest.warns(AutotuneWarning, match="in place of m=45"):
        check.run([greedy, wrong])
    assert list(check.failures) == [wrong.key]


def test_the_lower_points_are_checked_where_the_highest_has_no_reference(tmp_path):
    measurer = Scripted(lambda m, _: "wrong_result" if m == 11 else "ok")
    with pytest.warns(AutotuneWarning, match="not measured at every point"):
        assert "no room" in tune(tmp_path / "log", measurer, largest_reference=20).error
    assert revocations(tmp_path / "log") == {"at m=11: "}


def test_a_range_that_could_not_be_checked_is_an_error_until_it_is(tmp_path):
    asked = set()
    measurer = Scripted(lambda m, _: asked.add(m) or (SHORT if 45 in asked else "ok"))
    assert "cannot check dense:m=1..64,n=8,k=8 between its points: no room" in tune(tmp_path / "log", measurer).error
    assert not revocations(tmp_path / "log")
    assert not tune(tmp_path / "log", measurer := Scripted(lambda *_: "ok"), trials=5).error
    assert {3, 11, 45} <= measurer.passed


def test_smaller_sizes_stay_in_the_range_and_end_at_its_lowest():
    task, sizes = Task.parse("batch_matmul:b=2..3,m=1..4096,n=4,k=16..512/8"), {"b": 3, "m": 4096, "k": 512}
    for _ in range(30):
        before, sizes = sizes, smaller(task, sizes)
        assert task.holds(sizes) and sizes["m"] % 2 and all(sizes[name] <= before[name] for name in sizes)
    assert sizes == {"b": 2, "m": 1, "k": 16}
