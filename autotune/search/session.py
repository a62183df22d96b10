"""The tuning loop. It keeps a measurer busy with a few tasks at a time, and logs each trial as it ends."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from threading import Thread
from typing import Any, TypeVar

from autotune.language.task import Task
from autotune.logs.best import LogIndex
from autotune.logs.files import Entry, LogWriter, read_logs
from autotune.logs.record import Record
from autotune.measure.protocol import Measurement, Measurer, Problem
from autotune.schedule.knobs import Config
from autotune.schedule.registry import Schedule
from autotune.schedule.space import Candidate, Space
from autotune.search.cost_model import CostModel
from autotune.search.problems import random_problem
from autotune.search.task_search import TaskSearch, TuneResult
from autotune.search.tuners import TUNERS, GridTuner
from autotune.spec.errors import DeviceMemoryError, NoKernelError

_BATCH = 8
_MOST_TASKS_AT_ONCE = 3
_MOST_LOST_TRIALS = 8  # to faults of the surroundings, before a task is given up
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Options:
    trials: int
    seed: int = 0
    tuner: str = "xgb"
    time_budget: float | None = None
    early_stopping: int | None = None
    schedules: Sequence[Schedule] | None = None
    knobs: Config | None = None


@dataclass(eq=False)
class _Active:
    search: TaskSearch
    tuner: GridTuner
    deadline: float
    problem: Problem | None = None
    futures: dict[Future[Any], Callable[[Any], None]] = field(default_factory=dict)  # and what takes each result
    is_closing: bool = False
    lost: int = 0


def _in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """On a thread that, unlike an executor's, does not hold up the process's exit."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


class Session:
    def __init__(
        self, measurer: Measurer, log: LogWriter, options: Options, report: Callable[[TaskSearch], None] | None = None
    ) -> None:
        self._measurer, self._log, self._options = measurer, log, options
        self._report = report or (lambda search: None)
        self._model = CostModel(options.seed)
        self._fitting: Future[None] | None = None
        self._winners: list[Candidate] = []
        self._active: list[_Active] = []
        self._end = time.monotonic() + (options.time_budget or math.inf)

    def run(self, tasks: Sequence[Task]) -> list[TuneResult]:
        history = LogIndex(read_logs([self._log.path]))
        searches = [self._resume(task, history) for task in tasks]
        waiting = deque(search for search in searches if self._has_work(search))
        at_once = 1 if self._measurer.shares_host else _MOST_TASKS_AT_ONCE
        while (waiting or self._active) and time.monotonic() < self._end:
            while waiting and len(self._active) < at_once:
                share = (self._end - time.monotonic()) / math.ceil(len(waiting) / at_once)
                self._start(
                    waiting.popleft(), time.monotonic() + max(0.85 * share, share - 2)
                )  # the rest is for finals
            for active in list(self._active):
                self._advance(active)
            self._collect()
        if self._fitting:
            self._fitting.result()
        return [search.result() for search in searches]

    def _resume(self, task: Task, history: LogIndex) -> TaskSearch:
        device, options = self._measurer.device, self._options
        search = TaskSearch(Space(task, device, options.schedules, options.knobs), history.entries(str(task), device))
        for candidate, entry in search.restored:
            self._model.add(candidate.plan, entry.record.seconds if entry.record.is_ok else None)
        self._winners += search.fastest(1)
        self._report(search)
        return search

    def _has_work(self, search: TaskSearch) -> bool:
        return self._trials_left(search) > 0 or search.needs_finals

    def _trials_left(self, search: TaskSearch) -> int:
        patience = (self._options.early_stopping or math.inf) - search.trials_since_gain
        return int(min(self._options.trials - search.trials, patience))

    def _start(self, search: TaskSearch, deadline: float) -> None:
        space, seed = search.space, self._options.seed
        try:
            _ = space.default
        except NoKernelError as error:
            search.error = str(error)
            return
        rng = random.Random(f"{seed} {space.task} {search.trials}")
        tuner = TUNERS[self._options.tuner](space, rng, self._model, self._winners)
        tuner.seen.update(candidate.key for candidate in search.candidates.values())
        active = _Active(search, tuner, deadline)
        reference = _in_background(partial(random_problem, space.task.definition, seed))
        active.futures[reference] = partial(setattr, active, "problem")
        self._active.append(active)

    def _advance(self, active: _Active) -> None:
        """Submits more trials if there is room, then the finals, and at last retires the task."""
        search, problem = active.search, active.problem
        if problem and not active.is_closing:
            if time.monotonic() >= active.deadline and search.seconds:
                self._measurer.forget(problem)
                active.futures.clear()
                active.is_closing = True
            else:
                self._submit(active, problem)
        if active.futures:
            return
        if problem and search.needs_finals and (finalists := search.finalists()):
            search.needs_finals, active.is_closing = False, True
            future = self._measurer.compare(problem, [finalist.plan.program() for finalist in finalists])
            active.futures[future] = partial(self._record, active, finalists, confirmed=True)
            return
        if problem:
            self._measurer.forget(problem)
        self._winners += search.fastest(1)
        self._active.remove(active)

    def _submit(self, active: _Active, problem: Problem) -> None:
        search, measurer = active.search, self._measurer
        in_flight = len(active.futures)
        backlog = 0 if measurer.shares_host else max(1, measurer.parallelism // len(self._active))
        count = min(
            self._trials_left(search) - in_flight, _BATCH if search.trials else 1 - in_flight
        )  # the default first
        if in_flight > backlog or count <= 0:
            return
        if active.tuner.uses_model and search.trials > 1:
            self._refit()
        batch = active.tuner.propose(count, search.fastest(16))
        active.is_closing = len(batch) < count
        for candidate, future in zip(
            batch, measurer.submit(problem, [each.plan.program() for each in batch]), strict=True
        ):
            active.futures[future] = partial(self._record_trial, active, candidate)

    def _refit(self) -> None:
        if self._fitting and self._fitting.done():
            self._fitting.result()  # raises what the fit did
            self._fitting = None
        if self._model.unseen and not self._fitting:
            if self._measurer.shares_host:
                self._model.fit()
            else:
                self._fitting = _in_background(self._model.fit)

    def _collect(self) -> None:
        owners = {future: active for active in self._active for future in active.futures}
        now = time.monotonic()
        moments = [self._end, now + 60, *(active.deadline for active in self._active if active.deadline > now)]
        wait(owners, max(0, min(moments) - now), FIRST_COMPLETED)
        for future, active in owners.items():
            if future.done():
                take = active.futures.pop(future)
                try:
                    take(future.result())
                except (DeviceMemoryError, MemoryError) as error:
                    active.lost += 1
                    active.search.error = f"cannot tune {active.search.space.task}: {error}"
                    active.is_closing |= active.lost >= _MOST_LOST_TRIALS

    def _record_trial(self, active: _Active, candidate: Candidate, measurement: Measurement) -> None:
        self._record(active, [candidate], [measurement], confirmed=False)

    def _record(
        self, active: _Active, candidates: list[Candidate], results: list[Measurement], confirmed: bool
    ) -> None:
        search = active.search
        for candidate, result in zip(candidates, results, strict=True):
            name, device = candidate.schedule.name, self._measurer.device
            record = Record.of(str(search.space.task), device, name, candidate.knobs, result, confirmed)
            self._log.append(record)
            search.add(candidate, Entry(record, self._log.path, 0))
            self._model.add(candidate.plan, record.seconds if record.is_ok else None)
        self._report(search)
