"""Runs one job."""

import math
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import chdir, closing

from autotune.jobs.nightly import vendor
from autotune.jobs.nightly.jobs_file import Job, JobsFile
from autotune.jobs.nightly.outcomes import JobOutcome, WorkloadOutcome
from autotune.jobs.nightly.referee import Referee
from autotune.jobs.nightly.stores import History, Hub
from autotune.language.task import Task
from autotune.measure.placement import Placement
from autotune.measure.protocol import Measurer
from autotune.search.problems import random_problem
from autotune.search.session import Options, Session
from autotune.search.task_search import TaskSearch
from autotune.spec.errors import DeviceMemoryError

CountTasks = Callable[..., Counter[Task]]  # (sources, imports, *, shapes, dtype)

_JUDGING_SHARE, _MOST_JUDGING_SECONDS = 0.1, 30  # of a budget, kept for what the search leaves unjudged
_GRACE_SECONDS = 3  # past the budget, for a judgement that has begun

chance = random.Random()  # not the shared one, which a job's imports may seed


def run_job(job: Job, file: JobsFile, count_tasks: CountTasks, outcome: JobOutcome, accepts_slower: bool) -> None:
    """Keeps `outcome` up to date as it goes, so that it holds however this ends."""
    end = time.monotonic() + (job.time_budget or math.inf)
    for_models = {key: value for key, value in (("shapes", job.shapes), ("dtype", job.dtype)) if value}
    with chdir(file.folder):
        paths = ([os.path.expanduser(each) for each in given] for given in (job.sources, job.imports))
        tasks = count_tasks(*paths, **for_models)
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
        has_vendor = job.vendor and not job.cluster
        spare = vendor.time_to_set_aside(job.time_budget or math.inf, len(tasks)) if has_vendor else 0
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
    if record := hub.best(task):
        return WorkloadOutcome(str(task), before=record.seconds, schedule=record.config.schedule)
    return WorkloadOutcome(str(task))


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
        outcomes[search.space.task].trials = search.trials - searches.setdefault(search, search.trials)

    budget = None
    if job.time_budget:
        judging = min(_JUDGING_SHARE * job.time_budget, _MOST_JUDGING_SECONDS)
        budget = max(end - judging - time.monotonic(), 1e-3)
    options = Options(job.new_trials, seed, job.tuner, budget, trials_are_new=True)
    earlier = [*referee.hub.entries, *(entry for own in recalled.values() for entry in own)]
    session = Session(measurer, referee.history, options, count_trials, referee.judge)
    session.run({task: tasks[task] for task in sorted(tasks, key=turn)}, earlier)

    for search in sorted(searches, key=lambda search: not outcomes[search.space.task].trials):
        if time.monotonic() < end + _GRACE_SECONDS * bool(outcomes[search.space.task].trials):
            _judge_late(search, measurer, referee, seed)
        outcome = outcomes[search.space.task]
        if outcome.verdict == "not_reached" and (search.error or (outcome.trials and not search.seconds)):
            outcome.verdict, outcome.note = "failed", search.error or search.result().error or ""


def _judge_late(search: TaskSearch, measurer: Measurer, referee: Referee, seed: int) -> None:
    """For a workload that got no trials, or whose last round the budget cut short."""
    if not referee.is_due(search):
        return
    problem = None
    try:
        problem = random_problem(search.space.task.definition, seed)
        referee.judge(search, problem)
    except (DeviceMemoryError, MemoryError) as error:
        search.error = f"cannot time {search.space.task}: {error}"
    finally:
        if problem:
            measurer.forget(problem)
