"""What all tasks of a search learn from: one cost model, the winners so far, and the old trials worth starting from."""

import itertools
import math
import random
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from autotune.dispatch import neighbours
from autotune.dispatch.prior import shipped_prior
from autotune.logs.best import LogIndex
from autotune.logs.files import Entry
from autotune.logs.record import Record
from autotune.measure.protocol import Measurer
from autotune.measure.threads import in_background
from autotune.operators.task import Task
from autotune.schedule.space import Candidate, Space
from autotune.search.cost_model import CostModel
from autotune.search.options import Budget
from autotune.search.task_search import TaskSearch

_WARM_START_TRIALS = 2800
_WARM_START_SHARE = 0.1  # of a time budget, at most
_WARM_START_TASKS = 16  # the first ones, which similar workloads are sought for


class Learner:
    def __init__(self, measurer: Measurer, seed: int) -> None:
        self.model, self._measurer = CostModel(seed, shipped_prior(measurer.device)), measurer
        self.winners: list[Candidate] = []
        self._learnt: set[Task] = set()
        self._fitting: Future[None] | None = None

    def add(self, candidate: Candidate, record: Record) -> None:
        self.model.add(candidate.plan, record.seconds if record.is_ok else None)

    def study(self, search: TaskSearch) -> None:
        """Its earlier trials, unless the warm start has had them."""
        if search.space.task not in self._learnt:
            for candidate, record in search.restored:
                self.add(candidate, record)
            self.winners += search.fastest(1)

    def warm_start(self, logs: LogIndex, tasks: Sequence[Task], own_log: Path, budget: Budget) -> None:
        """From the trials of the most similar workloads, as many as the model takes and the budget allows."""
        device, room, searches = self._measurer.device, _WARM_START_TRIALS, []
        first, start, share = tasks[:_WARM_START_TASKS], budget.spent, _WARM_START_SHARE * budget.seconds
        others = itertools.takewhile(lambda _: budget.spent < start + share / 2, logs.tasks())
        apart = {other: min((_distance(other, task) for task in first), default=(0, 0)) for other in others}
        for other in sorted(apart, key=apart.__getitem__):
            if room <= 0 or budget.spent > start + share:
                break
            # The first task's own trials are studied last of all, as its search starts.
            if entries := [e for e in logs.entries(other, device) if other not in first[:1] or e.path != own_log]:
                searches.append(TaskSearch(Space(other, device), kept := _thinned(entries, _WARM_START_TRIALS // 4)))
                room -= len(kept)
        for search in reversed(searches):  # the closest last, where the model and the hints keep them longest
            self.study(search)
        self._learnt = {search.space.task for search in searches} - set(first[:1])

    def refit(self) -> None:
        if self._fitting and self._fitting.done():
            self.finish()
        if self.model.unseen and not self._fitting:
            if self._measurer.shares_host:
                self.model.fit()
            else:
                self._fitting = in_background(self.model.fit)

    def finish(self) -> None:
        if self._fitting:
            self._fitting.result()  # raises what the fit did
            self._fitting = None


def _distance(one: Task, other: Task) -> tuple[float, float]:
    """Related tasks come first. Of the others, those of one type that do about as much work on as much memory."""
    one, other = one.timed, other.timed
    if (close := neighbours.distance(one, other)) < math.inf:
        return close, 0
    a, b = one.definition, other.definition
    sizes = ((a.flops, b.flops), (a.nbytes, b.nbytes), (a.output.size, b.output.size))
    apart = sum(abs(math.log((x + 1) / (y + 1))) for x, y in sizes)
    return math.inf, apart + (one.op != other.op) + 10 * (a.output.dtype != b.output.dtype)


def _thinned(entries: list[Entry], most: int) -> list[Entry]:
    """The fastest third of `most`, and a fair sample of the rest."""
    if len(entries) <= most:
        return entries
    ordered = sorted(entries, key=lambda entry: entry.record.seconds if entry.record.is_ok else math.inf)
    return ordered[: most // 3] + random.Random(0).sample(ordered[most // 3 :], most - most // 3)
