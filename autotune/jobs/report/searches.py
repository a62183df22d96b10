"""The records of a log, sorted into one search for each device model and workload."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from autotune.language.task import Task
from autotune.logs.best import ranked
from autotune.logs.files import Entry
from autotune.logs.record import Record, Target
from autotune.spec.errors import WorkloadError


class Search:
    def __init__(self, entries: list[Entry]) -> None:
        records = sorted((entry.record for entry in entries), key=lambda record: record.result.time)
        self.input = records[0].input
        self.trials = [record for record in records if not record.result.confirmed]
        self.failures = [record for record in records if not record.is_ok]
        # The record that stands for each config that works, the best first.
        self.standing = {entry.record.config.key: entry.record for entry in ranked(entries)}
        self.best: Record | None = next(iter(self.standing.values()), None)

    @cached_property
    def task(self) -> Task | None:
        """None for a user's workload that was not imported, or has changed since."""
        try:
            task = Task.parse(self.input.workload)
            return task if task.digest == self.input.definition else None
        except WorkloadError:
            return None

    @property
    def default(self) -> Record | None:
        """A search measures it first. A lone record is more likely a compacted log's best."""
        if not self.trials or len(self.trials) + len(self.standing) <= 2:
            return None
        return self.standing.get(self.trials[0].config.key)

    @property
    def gain(self) -> float | None:
        return self.default.seconds / self.best.seconds if self.default and self.best else None

    @property
    def gflops(self) -> float | None:
        return self.task.definition.flops / self.best.seconds / 1e9 or None if self.task and self.best else None

    @cached_property
    def curve(self) -> list[tuple[int, float]]:
        """Each trial that was the fastest so far, and the last: its number, and the speed as a share of the final."""
        steps, fastest = [], math.inf
        for number, record in enumerate(self.trials, 1):
            if record.is_ok and record.seconds < fastest and record.config.key in self.standing:
                fastest = record.seconds
                steps.append((number, fastest))
        if not steps or len(self.trials) < 2:
            return []
        return [(number, fastest / seconds) for number, seconds in (*steps, (len(self.trials), fastest))]


def searches_by_model(entries: Iterable[Entry]) -> dict[Target, list[Search]]:
    groups: dict[Target, dict[object, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        given = entry.record.input
        model = Target(given.target.kind, given.target.device, given.target.compute_units)
        groups[model][given.workload, given.definition].append(entry)
    return {model: list(map(Search, own.values())) for model, own in groups.items()}
