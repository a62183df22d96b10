"""Which record is the best."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from autotune.language.task import Task
from autotune.logs.files import Entry
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import WorkloadError


def ranked(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each config that still stands, the best first. All are of one workload and device.

    A config's latest confirmation stands for it, or else its fastest trial. Confirmed configs come first.
    A later wrong result revokes a config, and so does a confirmation that failed in any way.
    """
    standing: dict[object, Entry] = {}
    for entry in sorted(entries, key=lambda entry: entry.record.result.time):
        record = entry.record
        key = record.config.key
        if record.revokes:
            standing.pop(key, None)
        elif record.is_ok and (record.result.confirmed or key not in standing or _rank(entry) < _rank(standing[key])):
            standing[key] = entry
    return sorted(standing.values(), key=_rank)


def _rank(entry: Entry) -> tuple[bool, float, float]:
    return not entry.record.result.confirmed, entry.record.seconds, entry.record.result.time


class LogIndex:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_workload: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._by_workload[entry.record.input.workload].append(entry)

    def entries(self, task: Task, device: DeviceInfo) -> list[Entry]:
        """Without those of an earlier form of the task's definition."""
        own = self._by_workload.get(str(task), ())
        return [
            e for e in own if e.record.input.target.is_model_of(device) and e.record.input.definition == task.digest
        ]

    def tasks(self) -> list[Task]:
        """Those whose operator this process knows."""
        known = []
        for workload in self._by_workload:
            with suppress(WorkloadError):
                task = Task.parse(workload)
                _ = task.digest
                known.append(task)
        return known

    def workloads(self) -> Iterable[str]:
        return self._by_workload.keys()

    def groups(self, workload: str) -> Iterable[list[Entry]]:
        """Its entries, apart for each device model and form of the definition."""
        groups: dict[object, list[Entry]] = defaultdict(list)
        for entry in self._by_workload.get(workload, ()):
            groups[entry.record.input.definition, entry.record.input.target.model].append(entry)
        return groups.values()

    def best(self) -> list[Entry]:
        """For each workload and device model."""
        return [best for workload in self._by_workload for group in self.groups(workload) for best in ranked(group)[:1]]
