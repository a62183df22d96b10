"""How a search shares a time budget among its workloads, and ends with it."""

import time
from types import SimpleNamespace

import pytest
from helpers import H100, PRODUCTS, record_of, space_of
from simulated_search import DENSE, Simulated, run, trials_in

from autotune import Task
from autotune.logs.files import LogWriter, read_logs, write_log
from autotune.search.options import Budget, Options
from autotune.search.session import Session
from autotune.search.tune import PartlyTunedError

RANGE = "dense:m=1..64,n=64,k=32"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "search.log"


def test_timing_the_sides_of_joins_ends_with_the_budget(log):
    tasks, late = {Task.parse(f"contiguous:shape={64 * n},perm=0"): 1 for n in (1, 2, 3)}, []

    def seconds(program):
        if late:
            late.append(program)
            session.budget.seconds = session.budget.for_trials = 0
        return 1

    session = Session(Simulated(seconds), LogWriter(log), Options(1, tuner="random", time_budget=600))
    session.run(tasks, rivals=tasks, networks=[lambda *_: late.append(None) or {}])
    assert len(late) == 2 and len([*read_logs([log])]) == 2 * len(tasks)


def test_only_the_workloads_that_a_budget_reaches_are_set_up(log):
    tasks = [Task.parse(f"dense:m={m},n=8,k=8") for m in range(1, 1001)]
    write_log(log, [record_of(tasks[0], space_of(tasks[0], H100).default)])
    begun = set()

    def report(search):
        begun.add(search)
        if search.trials:  # in place of a clock
            session.budget.for_trials = 0

    session = Session(Simulated(), LogWriter(log), Options(96, time_budget=1000), report)
    results = session.run(dict.fromkeys(tasks, 1))
    assert (len(begun), [each.trials for each in results if not each.error]) == (1, [1, 1])
    assert str(PartlyTunedError(results)).startswith("the time budget did not reach 998 workloads")
    assert "\n" not in str(PartlyTunedError(results))


@pytest.mark.parametrize(("cores", "most"), [(2, 3), (16, 8)])
def test_short_rounds_fill_the_compilers(log, cores, most):
    measurer, tasks = Simulated(delay=0.01), {Task.parse(f"dense:m={m},n=8,k=8"): 1 for m in range(1, 11)}
    measurer.parallelism, measurer.shares_host, rounds = cores, False, []
    options = Options(1, tuner="random", time_budget=600)
    session = Session(measurer, LogWriter(log), options, lambda _: rounds.append(len(session._rounds)))
    session.run(tasks)
    assert max(rounds) == most


def test_a_time_budget_ends_the_run_and_every_task_gets_a_share(log):
    start = time.monotonic()
    results = run(log, [DENSE, PRODUCTS[6]], Simulated(delay=0.05), trials=1_000_000, time_budget=4, tuner="random")
    assert time.monotonic() - start < 30  # far above the budget: this is about ending, not about speed
    assert [result.error for result in results] == [None, None]
    assert sum(result.trials for result in results) == len(trials_in(log))


def test_on_a_cpu_no_batch_outlasts_the_budget(log, monkeypatch):
    clock = [0]

    class SlowToCompile(Simulated):
        def submit(self, problem, programs):
            clock[0] += len(programs)  # a second each, all before the first is timed
            return super().submit(problem, programs)

    run(log, [DENSE], Simulated(), trials=1, tuner="random")
    monkeypatch.setattr("autotune.search.options.time", SimpleNamespace(monotonic=lambda: clock[0]))
    [result] = run(log, [DENSE], SlowToCompile(), trials=1000, time_budget=8, tuner="random")
    assert clock[0] == result.trials - 1 == 7


def test_under_a_budget_every_task_gets_a_round_and_then_the_costly_ones_most(log):
    often, rare = Task.parse(DENSE), Task.parse(DENSE.replace("m=256", "m=512"))
    stop_after = 120

    def report(_):
        if len(trials_in(log)) >= stop_after:  # in place of a clock, which would make this a timed test
            session.budget.for_trials = 0

    session = Session(Simulated(), LogWriter(log), Options(trials=1000, time_budget=1000, tuner="random"), report)
    results = session.run({rare: 1, often: 1000})
    assert results[0].trials == 5
    assert results[1].trials >= stop_after - 5


def test_every_range_gets_a_trial_and_then_the_costliest_the_first_and_largest_share(log, monkeypatch):
    parts, share = [], Budget.share

    def spent_at_once(budget, part):
        parts.append(part)
        return share(budget, 0)

    monkeypatch.setattr(Budget, "share", spent_at_once)
    session = Session(Simulated(lambda _: 1e-5), LogWriter(log), Options(96, tuner="random", time_budget=1000))
    results = session.run({Task.parse(RANGE): 1, Task.parse(RANGE.replace("n=64", "n=128")): 3})
    assert [(each.trials, each.error) for each in results] == [(1, None), (1, None)]
    assert parts[-2:] == pytest.approx([(1 / 2 + 3 / 4) / 2, 1])


def test_a_round_that_outlasts_its_share_takes_no_turn_in_the_next(log, monkeypatch):
    shares, share = [], Budget.share

    def noted(budget, part):
        shares.append(share(budget, part))
        return shares[-1]

    def report(search):
        if search.trials:  # in place of a clock
            shares[0].seconds = shares[0].for_trials = 0

    monkeypatch.setattr(Budget, "share", noted)
    session = Session(Simulated(), LogWriter(log), Options(20, tuner="random", time_budget=1000), report)
    fixed, ranged = session.run({Task.parse(DENSE): 1, Task.parse(RANGE): 1})
    assert (fixed.trials, ranged.trials) == (1, 20)
