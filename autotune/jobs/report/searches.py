"""The records of a log, sorted into one search for each device model and workload. That of a range has points."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from autotune.dispatch.points import handovers, order
from autotune.logs.best import LogIndex, ranked
from autotune.logs.files import Entry
from autotune.logs.record import Record, Target
from autotune.operators.task import Task, spell_point
from autotune.spec.errors import WorkloadError


class Search:
    def __init__(self, entries: list[Entry], is_whole: bool = True) -> None:
        self.is_whole = is_whole  # without its first trials, it has no default and no curve
        records = sorted((entry.record for entry in entries), key=lambda record: record.result.time)
        self.input = records[0].input
        self.trials = [record for record in records if not record.result.confirmed]
        self.failures = [record for record in records if not record.is_ok]
        # The record that stands for each config that works, the best first.
        self.standing = {entry.record.config.key: entry.record for entry in ranked(entries)}
        self.best: Record | None = next(iter(self.standing.values()), None)

    @property
    def at(self) -> str:
        return spell_point(self.input.at)

    @cached_property
    def task(self) -> Task | None:
        """None for a user's workload that was not imported, or has changed since."""
        try:
            task = self.input.task
            return task if task.digest == self.input.definition else None
        except WorkloadError:
            return None

    @property
    def default(self) -> Record | None:
        """A search measures it first. A lone record is more likely a compacted log's best."""
        if not self.is_whole or not self.trials or len(self.trials) + len(self.standing) <= 2:
            return None
        return self.standing.get(self.trials[0].config.key)

    @property
    def gain(self) -> float | None:
        return self.default.seconds / self.best.seconds if self.default and self.best else None

    @property
    def gflops(self) -> float | None:
        return self.task.timed.definition.flops / self.best.seconds / 1e9 or None if self.task and self.best else None

    @cached_property
    def curve(self) -> list[tuple[int, float]]:
        """Each trial that was the fastest so far, and the last: its number, and the speed as a share of the final."""
        steps, fastest = [], math.inf
        for number, record in enumerate(self.trials, 1):
            if record.is_ok and record.seconds < fastest and record.config.key in self.standing:
                fastest = record.seconds
                steps.append((number, fastest))
        if not self.is_whole or not steps or len(self.trials) < 2:
            return []
        return [(number, fastest / seconds) for number, seconds in (*steps, (len(self.trials), fastest))]


class RangeSearch:
    def __init__(self, points: list[Search]) -> None:
        self.points = sorted(points, key=lambda each: order(each.input.at))
        self.input = self.points[-1].input
        self.trials = sorted((trial for each in points for trial in each.trials), key=lambda trial: trial.result.time)
        gains = [each.gain for each in points if each.gain]
        self.gain = statistics.geometric_mean(gains) if gains else None
        winners = filter(None, (each.best for each in points))
        self.cover = handovers(winners, lambda each: each.input.at, lambda each: each.config.key)

    @cached_property
    def curve(self) -> list[tuple[int, float]]:
        """As a search's, with the mean of the points' shares. A point has none until its first trial."""
        numbers = {id(trial): number for number, trial in enumerate(self.trials, 1)}
        tried = [each for each in self.points if any(trial.config.key in each.standing for trial in each.trials)]
        rises: dict[int, float] = defaultdict(float)
        for point in tried:
            for (_, before), (number, share) in pairwise([(0, 0), *(point.curve or [(1, 1)])]):
                rises[numbers[id(point.trials[number - 1])]] += (share - before) / len(tried)
        if not self.points[0].is_whole or not rises or len(self.trials) < 2:
            return []
        steps = sorted({*rises, len(self.trials)})
        return list(zip(steps, accumulate(rises[number] for number in steps), strict=True))


def by_workload(searches: Iterable[Search]) -> list[Search | RangeSearch]:
    """Of one device model."""
    groups: dict[object, list[Search]] = defaultdict(list)
    for search in searches:
        groups[search.input.workload, search.input.definition].append(search)
    return [RangeSearch(own) if own[0].input.at else own[0] for own in groups.values()]


def searches_by_model(entries: Iterable[Entry], cut: Collection[Path] = ()) -> dict[Target, list[Search]]:
    """A range comes once for each point. Of the logs in `cut`, `entries` has only the end."""
    models: dict[object, list[Search]] = defaultdict(list)
    logs = LogIndex(entries)
    for own in (own for workload in logs.workloads() for own in logs.groups(workload)):
        search = Search(own, is_whole=not any(entry.path in cut for entry in own))
        models[search.input.target.model].append(search)
    return {own[0].input.target: own for own in models.values()}
