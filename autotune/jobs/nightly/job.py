"""Runs one job."""

import math
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import chdir, closing

from autotune.dispatch.points import handovers, order
from autotune.jobs.bench import timed_points
from autotune.jobs.nightly import vendor
from autotune.jobs.nightly.jobs_file import Job, JobsFile
from autotune.jobs.nightly.outcomes import JobOutcome, WorkloadOutcome, mean
from autotune.jobs.nightly.ragged import RaggedCheck
from autotune.jobs.nightly.referee import Referee
from autotune.jobs.nightly.stores import History, Hub
from autotune.measure.placement import Placement
from autotune.measure.protocol import Measurer, Problem
from autotune.operators.task import Task
from autotune.search.options import Options
from autotune.search.problems import RangeProblems, random_problem
from autotune.search.session import Session
from autotune.search.task_search import TaskSearch
from autotune.spec.errors import DeviceMemoryError

CountTasks = Callable[..., Counter[Task]]  # (sources, imports, shapes, dtype)

_JUDGING_SHARE, _MOST_JUDGING_SECONDS = 0.1, 30  # of a budget, kept for what the search leaves unjudged
_GRACE_SECONDS = 3  # past the budget, for a judgement that has begun

chance = random.Random()  # not the shared one, which a job's imports may seed


def run_job(job: Job, file: JobsFile, count_tasks: CountTasks, outcome: JobOutcome, accepts_slower: bool) -> None:
    """Keeps `outcome` up to date as it goes, so that it holds however this ends."""
    end = time.monotonic() + (job.time_budget or math.inf)
    with chdir(file.folder):
        paths = ([os.path.expanduser(each) for each in given] for given in (job.sources, job.imports))
        tasks = count_tasks(*paths, job.shapes, job.dtype)
    placement = Placement(
        job.target,
        rpc=job.rpc,
        cluster=job.cluster,
        device=job.device,
        device_wait=min(job.device_wait, job.time_budget or math.inf),
        tls_ca=job.tls_ca and file.folder / os.path.expanduser(job.tls_ca),
        insecure=job.insecure,
    )
    with closing(placement.open(job.timeout)) as measurer:
        device = measurer.device
        print(f"{job.name}: tuning on {placement} ({device.name})", file=sys.stderr)
        hub, history = Hub(file.logs, device), History(file.history, device)
        outcomes = {task: _outcome_before(task, hub) for task in tasks}
        outcome.device, outcome.hub, outcome.workloads = device.name, str(hub.path), list(outcomes.values())
        outcome.driver = device.driver
        has_vendor = job.vendor and not job.cluster
        spare = (
            vendor.time_to_set_aside(job.time_budget or math.inf, sum(len(timed_points(task)) for task in tasks))
            if has_vendor
            else 0
        )
        referee = Referee(measurer, hub, history, outcomes, end - spare + _GRACE_SECONDS, accepts_slower)
        try:
            _tune(job, tasks, measurer, referee, outcomes, end - spare)
        except TimeoutError:
            outcome.note = "the time budget ended before the control kernels had run"
        else:
            outcome.note = vendor.time_vendors(outcomes, hub, measurer, job.target, end) if has_vendor else ""
        finally:
            referee.close()


def _outcome_before(task: Task, hub: Hub) -> WorkloadOutcome:
    outcome = WorkloadOutcome(str(task), at=dict(task.point or {}))
    if task.ranges and not task.point:
        outcome.before = mean([_outcome_before(point, hub).before for point in hub.points(task)])
    elif record := hub.best(task):
        outcome.before, outcome.schedule = record.seconds, record.config.schedule
    return outcome


def _tune(
    job: Job,
    tasks: Counter[Task],
    measurer: Measurer,
    referee: Referee,
    outcomes: dict[Task, WorkloadOutcome],
    end: float,
) -> None:
    referee.control.time()  # a device that cannot run these would fill the history with false failures
    recalled = referee.history.recall()
    # Another each night, or a checkout with no history would repeat the same trials for ever.
    seed = chance.getrandbits(31)

    def turn(task: Task) -> tuple[bool, float, float]:
        """So that budgets too short for all workloads still get round to each."""
        own = recalled.get(str(task))
        return outcomes[task].before is not None, own[-1].record.result.time if own else 0, chance.random()

    searches: dict[TaskSearch, int] = {}  # with their earlier trials

    def count_trials(search: TaskSearch) -> None:
        task = search.space.task
        if task not in outcomes:  # a point of a range
            outcomes[task] = _outcome_before(task, referee.hub)
            outcomes[task.whole].points.append(outcomes[task])
            outcomes[task.whole].points.sort(key=lambda each: order(each.at))
        outcomes[task].trials = search.trials - searches.setdefault(search, search.trials)
        if task.point:
            outcomes[task.whole].trials = sum(each.trials for each in outcomes[task.whole].points)

    def review(search: TaskSearch, problem: Problem) -> None:
        if not search.space.task.point:  # a range's winners are known only when its search ends
            referee.judge(search, problem)

    budget = None
    if job.time_budget:
        judging = min(_JUDGING_SHARE * job.time_budget, _MOST_JUDGING_SECONDS)
        budget = max(end - judging - time.monotonic(), 1e-3)
    options = Options(job.new_trials, seed, job.tuner, budget, trials_are_new=True)
    earlier = [*referee.hub.entries, *(entry for own in recalled.values() for entry in own)]
    session = Session(measurer, referee.history, options, count_trials, review)
    session.run({task: tasks[task] for task in sorted(tasks, key=turn)}, earlier)

    begun = {search.space.task.whole for search in searches}
    for task in sorted(tasks, key=lambda task: (not outcomes[task].trials, task not in begun)):
        outcome = outcomes[task]
        has_time = time.monotonic() < end + _GRACE_SECONDS * bool(outcome.trials)
        if not has_time and task not in begun:
            break
        if task.ranges:
            points = [search for search in searches if search.space.task.whole == task]
            _judge_range(task, points, outcomes, measurer, referee, seed, end + _GRACE_SECONDS * bool(outcome.trials))
            continue
        search = session.search_of(task)
        if has_time:
            _judge_late(search, measurer, referee, lambda own: random_problem(own.definition, seed))
        _note_failure(search, outcome)


def _note_failure(search: TaskSearch, outcome: WorkloadOutcome) -> None:
    if outcome.verdict == "not_reached" and (search.error or (outcome.trials and not search.seconds)):
        outcome.verdict, outcome.note = "failed", search.error or search.result().error or ""


def _judge_range(
    task: Task,
    searches: list[TaskSearch],
    outcomes: dict[Task, WorkloadOutcome],
    measurer: Measurer,
    referee: Referee,
    seed: int,
    end: float,
) -> None:
    """The highest point comes first, since it serves every size, and then new ones at which a config hands over.

    Short nights get round to the others by chance.
    """
    *lower, top = sorted(searches, key=lambda each: order(each.space.task.point or {}))
    winners = {each: winner.key for each in searches if (winner := each.winner)}
    ends = handovers(winners, lambda each: each.space.task.point or {}, winners.get)
    lower.sort(key=lambda each: (outcomes[each.space.task].before is not None or each not in ends, chance.random()))
    problems = RangeProblems(task, seed)
    ragged = RaggedCheck(task, referee.compare, problems.at)
    try:
        for search in (top, *lower):
            if time.monotonic() < end:
                _judge_late(search, measurer, referee, problems.at, ragged)
            _note_failure(search, outcomes[search.space.task])
    finally:
        for search in searches:
            referee.withdraw_likewise(search.space.task)
        outcomes[task].sum_up()
        for problem in ragged.problems.values():
            measurer.forget(problem)


def _judge_late(
    search: TaskSearch,
    measurer: Measurer,
    referee: Referee,
    problem_of: Callable[[Task], Problem],
    ragged: RaggedCheck | None = None,
) -> None:
    """For a point of a range, a workload that got no trials, or one whose last round the budget cut short."""
    if not referee.is_due(search):
        return
    problem = None
    try:
        problem = problem_of(search.space.task)
        referee.judge(search, problem, ragged)
    except (DeviceMemoryError, MemoryError) as error:
        search.error = f"cannot time {search.space.task.title}: {error}"
    finally:
        if problem:
            measurer.forget(problem)
