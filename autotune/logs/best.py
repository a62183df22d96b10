"""Which record is the best."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from autotune.logs.files import Entry
from autotune.logs.record import Record
from autotune.operators.task import Task
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import WorkloadError

_LONGEST_PAUSE = 2  # seconds between two records of one comparison


def ranked(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each config that still stands, the best first. All are of one workload and device.

    Times of different comparisons say nothing about each other, so the latest comparison's configs come first, then
    those of earlier ones, and then mere trials. A config that is timed alone keeps the place that a comparison gave
    it, or else joins the latest. A later wrong result revokes a config, and so does any failed confirmation.
    """
    ordered = sorted(entries, key=lambda entry: entry.record.result.time)
    rounds, latest = _rounds(ordered), -1
    standing: dict[object, tuple[bool, int, float, int]] = {}
    for position, (record, _, _) in enumerate(ordered):
        key = record.config.key
        if record.revokes:
            standing.pop(key, None)
        elif record.is_ok:
            held, is_trial = standing.get(key), not record.result.confirmed
            latest = max(latest, rounds.get(position, -1))
            rank = is_trial, 0 if is_trial else -rounds.get(position, latest), record.seconds, position
            if not held or position in rounds or (rank < held if is_trial else held[-1] not in rounds):
                standing[key] = rank
    return [ordered[rank[-1]] for rank in sorted(standing.values())]


def best_of(entries: Iterable[Entry]) -> Record | None:
    return next((entry.record for entry in ranked(entries)), None)


def _rounds(ordered: list[Entry]) -> dict[int, int]:
    """For the position of each record of a comparison, that of the comparison's first record."""
    marked: dict[int, list[int]] = defaultdict(list)
    # Older records have no `round`. A comparison is then a run of confirmations with no trial, pause or repeat in it.
    runs: list[list[int]] = [[]]
    seen = set()  # joined logs may hold a record twice

    def when(position: int) -> float:
        return ordered[position].record.result.time

    for position, (record, _, _) in enumerate(ordered):
        if not record.is_ok:
            continue
        key, run = record.config.key, runs[-1]
        if not record.result.confirmed:
            runs += [[]] if run else []
        elif record.result.round:
            marked[record.result.round].append(position)
        elif (identity := (key, when(position), record.seconds)) not in seen:
            seen.add(identity)
            if run and when(position) - when(run[-1]) > _LONGEST_PAUSE:
                runs.append(run := [])
            run.append(position)
            if (first := [ordered[each].record.config.key for each in run].index(key)) < len(run) - 1:
                pauses = [when(later) - when(earlier) for earlier, later in pairwise(run[first:])]
                cut = first + pauses.index(max(pauses)) + 1
                runs[-1:] = run[:cut], run[cut:]
    return {each: own[0] for own in (*marked.values(), *(run for run in runs if len(run) > 1)) for each in own}


class LogIndex:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_workload: dict[str, list[Entry]] = defaultdict(list)
        self.ranges: dict[str, None] = {}  # the workloads that are ranges
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        self._by_workload[entry.record.input.workload].append(entry)
        if entry.record.input.at:
            self.ranges[entry.record.input.workload] = None

    def __len__(self) -> int:
        return len(self._by_workload)

    def __contains__(self, workload: str) -> bool:
        return workload in self._by_workload

    def entries(self, task: Task, device: DeviceInfo) -> list[Entry]:
        """Without those of an earlier form of its definition. A range with no point has those of all its points."""
        own = [e for e in self._by_workload.get(str(task), ()) if not task.point or e.record.input.at == task.point]
        return [
            e for e in own if e.record.input.target.is_model_of(device) and e.record.input.definition == task.digest
        ]

    def tasks(self) -> list[Task]:
        """Those whose operator this process knows. A range comes once for each point."""
        known = []
        for workload in self._by_workload:
            with suppress(WorkloadError):
                task = Task.parse(workload)
                _ = task.digest
                known += self._pointed(task, self._by_workload[workload]) if task.ranges else [task]
        return known

    def points(self, task: Task, device: DeviceInfo) -> list[Task]:
        """Those of a range that have records."""
        return self._pointed(task, self.entries(task, device))

    @staticmethod
    def _pointed(task: Task, entries: list[Entry]) -> list[Task]:
        points = {entry.record.input.point: entry.record.input.at for entry in entries}.values()
        return [task.pointed(at) for at in points if at.keys() == task.ranges.keys() and task.holds(at)]

    def workloads(self) -> Iterable[str]:
        return self._by_workload.keys()

    def groups(self, workload: str) -> Iterable[list[Entry]]:
        """Its entries, apart for each device model, form of the definition and point."""
        groups: dict[object, list[Entry]] = defaultdict(list)
        for entry in self._by_workload.get(workload, ()):
            given = entry.record.input
            groups[given.definition, given.target.model, given.point].append(entry)
        return groups.values()

    def best(self) -> list[Entry]:
        """For each workload, point and device model."""
        return [best for workload in self._by_workload for group in self.groups(workload) for best in ranked(group)[:1]]
