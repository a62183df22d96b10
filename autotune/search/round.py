"""One task's turn on the measurer: batches of trials, and then the finals."""

import math
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from autotune.measure.protocol import Measurement, Measurer, Problem
from autotune.measure.threads import in_background
from autotune.operators.task import Task
from autotune.schedule.space import Candidate
from autotune.search.journal import Journal
from autotune.search.learner import Learner
from autotune.search.options import Budget, Options
from autotune.search.task_search import TaskSearch
from autotune.search.tuners import TUNERS
from autotune.spec.errors import DeviceMemoryError

_BATCH = 8
_LEAST_BATCH = 4
_NOTABLY_SLOWER = 1.03
_NEWS_FOR_A_FIT = 1 / 6  # of a task's trials; in a long search one more batch teaches little
_MOST_TIMES = 192  # that a tuner is shown; this bounds the time of a proposal
_MOST_LOST_TRIALS = 8  # to faults of the surroundings, before a task is given up


class Shared(NamedTuple):
    """By all rounds of a search."""

    measurer: Measurer
    options: Options
    budget: Budget
    journal: Journal
    learner: Learner
    problem: Callable[[Task], Problem]
    programs: Callable[[Sequence[Candidate]], list[Any]]
    review: Callable[[TaskSearch, Problem], None] | None


class Round:
    def __init__(self, search: TaskSearch, quota: int, shared: Shared) -> None:
        self.search, self._shared, self._review = search, shared, shared.review
        options, learner, space = shared.options, shared.learner, search.space
        rng, claim = (
            random.Random(f"{options.seed} {space.task.title} {search.trials}"),
            partial(shared.journal.claim, search),
        )
        self._tuner = TUNERS[options.tuner](space, rng, learner.model, learner.winners, search.starts, claim)
        for candidate in dict.fromkeys(search.candidates.values()):
            self._tuner.mark_tried(candidate)
        self._marked = len(search.restored)
        self._last_trial, self._seconds_before = search.trials + quota, search.best_seconds
        self._started, self._submitted, self._lost, self._is_closing = shared.budget.spent, 0, 0, False
        self._problem: Problem | None = None
        self.futures: dict[Future[Any], Callable[[Any], None]] = {}  # and what takes each result
        self.futures[in_background(partial(shared.problem, space.task))] = partial(setattr, self, "_problem")

    def advance(self, rounds: int) -> None:
        """Submits trials, then the finals, then the review, and is over once it has no futures. `rounds` run now."""
        search, problem, shared = self.search, self._problem, self._shared
        if problem and not self._is_closing:
            if shared.budget.is_late and search.seconds:
                shared.measurer.forget(problem)
                self.futures.clear()
            else:
                self._submit(problem, rounds)
        if self.futures:
            return
        self._is_closing, is_given_up = True, self._lost >= _MOST_LOST_TRIALS
        shared.journal.catch_up()
        if problem and search.needs_finals and not is_given_up and (finalists := search.finalists()):
            self._compare(problem, finalists, is_rematch=False)
        elif problem and self._review:
            self.futures[in_background(partial(self._review, search, problem))] = lambda _: None
            self._review = None
        else:
            if problem:
                shared.measurer.forget(problem)
            search.needs_finals = False
            search.is_spent |= not problem or is_given_up
            search.rounds += 1
            before = min(self._seconds_before, search.seconds.get(search.space.default.key, math.inf))
            search.recent_gain = max(0, 1 - search.best_seconds / before) if search.seconds else 0
            shared.learner.winners += search.fastest(1)

    def collect(self) -> None:
        for future in [each for each in self.futures if each.done()]:
            try:
                self.futures.pop(future)(future.result())
            except (DeviceMemoryError, MemoryError) as error:
                self._lost += 1
                self.search.error = f"cannot tune {self.search.space.task}: {error}"
                self._is_closing |= self._lost >= _MOST_LOST_TRIALS

    def save_finished(self) -> None:
        """Only what went well: whatever has interrupted the tuner may have hit its workers too."""
        for future, take in list(self.futures.items()):
            is_done = future.done() and not future.cancelled() and not future.exception()
            if is_done and isinstance(result := future.result(), Measurement) and result.status == "ok":
                take(result)

    def _submit(self, problem: Problem, rounds: int) -> None:
        search, shared, in_flight = self.search, self._shared, len(self.futures)
        shared.journal.catch_up()
        for candidate, _ in search.restored[self._marked :]:
            self._tuner.mark_tried(candidate)
        self._marked = len(search.restored)
        backlog = 0 if shared.measurer.shares_host else max(1, shared.measurer.parallelism // rounds)
        left = min(search.trials_left(shared.options), self._last_trial - search.trials) - in_flight
        count = min(left, self._batch_size() if search.trials else 1 - in_flight)  # the first goes alone
        if in_flight > backlog or count <= 0:
            return
        if self._tuner.uses_model and search.trials and shared.learner.model.unseen >= search.trials * _NEWS_FOR_A_FIT:
            shared.learner.refit()
        batch = self._tuner.propose(count, search.times(_MOST_TIMES))
        self._submitted += len(batch)
        self._is_closing = search.is_spent = len(batch) < count
        for candidate, future in zip(batch, shared.measurer.submit(problem, shared.programs(batch)), strict=True):
            self.futures[future] = partial(shared.journal.record_trial, search, candidate)

    def _batch_size(self) -> int:
        """Where a whole batch compiles before any of it is timed, it must fit well into what is left of the budget."""
        options, budget = self._shared.options, self._shared.budget
        most = min(_BATCH, max(_LEAST_BATCH, options.trials // 3))  # a short search still learns twice
        if not self._shared.measurer.shares_host or not options.time_budget:
            return most
        fitting = self._submitted * (budget.for_trials - budget.spent) / max(budget.spent - self._started, 1e-6) / 2
        return max(1, min(most, int(fitting)))

    def _compare(self, problem: Problem, finalists: list[Candidate], is_rematch: bool) -> None:
        search, shared, excluded = self.search, self._shared, self.search.excluded
        # A restriction may be there for a reason other than speed, so what it rules out is timed but not logged.
        apart = (
            [excluded] if excluded and not is_rematch and all(each.key != excluded.key for each in finalists) else []
        )

        def take(results: list[Measurement]) -> None:
            records = shared.journal.record(search, finalists, results[: len(finalists)], confirmed=True)
            if apart and results[-1].status == "ok":
                self._tell_if_slower(min((each.seconds for each in records if each.is_ok), default=0), results[-1])
            if not is_rematch and not search.needs_finals and (again := search.rematch(finalists, records)):
                self._compare(problem, again, is_rematch=True)

        self.futures[shared.measurer.compare(problem, shared.programs([*finalists, *apart]))] = take

    def _tell_if_slower(self, seconds: float, untuned: Measurement) -> None:
        if (ratio := seconds / untuned.median) > _NOTABLY_SLOWER:
            task = self.search.space.task
            message = f"within its restrictions, {task} takes {ratio:.2f} times as long as untuned"
            self._shared.journal.warn_once(task, f"{message}. Tune it once without them to keep the faster one.")
