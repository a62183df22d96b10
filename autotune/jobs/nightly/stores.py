"""One device model's two files: the published best records, and the history of all trials."""

from collections import defaultdict
from itertools import chain
from pathlib import Path

from autotune.dispatch.points import order
from autotune.logs.best import LogIndex, best_of, ranked
from autotune.logs.files import Entry, LogWriter, read_logs, write_log
from autotune.logs.hub import hub_file
from autotune.logs.record import Record, Target
from autotune.operators.task import Task
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import LogError

_RECALLED = 400  # records of a workload: rebuilding them all would in the end take up a whole night
_RECALLED_AT_A_POINT = 80


class Hub:
    def __init__(self, folder: Path, device: DeviceInfo) -> None:
        self.path, self._device = hub_file(folder, Target.of(device)), device
        damaged: set[Path] = set()
        self.entries = list(read_logs([self.path], damaged)) if self.path.exists() else []
        if damaged:
            raise LogError(f"{self.path} has lines that could not be read, and would lose them: mend or remove those")
        self._index = LogIndex(self.entries)
        for draft in folder.glob(f".{self.path.name}.*.tmp"):  # of a run that was killed
            draft.unlink(missing_ok=True)

    def _is_of(self, task: Task, entry: Entry) -> bool:
        """Those of an earlier form of its definition too, at whichever point."""
        given = entry.record.input
        if given.workload != str(task) or not given.target.is_model_of(self._device):
            return False
        return given.at == (task.point or {}) or given.definition != task.digest

    def points(self, task: Task) -> list[Task]:
        return self._index.points(task, self._device)

    def best(self, task: Task) -> Record | None:
        return best_of(self._index.entries(task, self._device))

    def replace(self, task: Task, record: Record | None) -> None:
        """Publishes at once, so that it holds however the run ends."""
        entries = [entry for entry in self.entries if not self._is_of(task, entry)]
        entries += [Entry(record, self.path, 0)] if record else []
        # So that a diff shows only what changed.
        entries.sort(key=lambda entry: (entry.record.input.workload, order(entry.record.input.at)))
        write_log(self.path, (entry.record for entry in entries))
        self.entries, self._index = entries, LogIndex(entries)


class History(LogWriter):
    def __init__(self, folder: Path, device: DeviceInfo) -> None:
        super().__init__(hub_file(folder, Target.of(device)))
        self.wrong: dict[tuple[str, object], str] = {}  # in this run: the message, by workload and config

    def append(self, record: Record) -> None:
        super().append(record)
        if record.result.status == "wrong_result":
            self.wrong[record.input.workload, record.config.key] = str(record.result.message or "")

    def recall(self) -> dict[str, list[Entry]]:
        """Each workload's best and latest records, the last one last."""
        by_point: dict[tuple[str, object], list[Entry]] = defaultdict(list)
        for entry in read_logs([self.path]):
            given = entry.record.input
            own, most = by_point[given.workload, given.point], _RECALLED_AT_A_POINT if given.at else _RECALLED
            own.append(entry)
            if len(own) > most:
                latest = own[-most // 2 :]
                current = [each for each in own if each.record.input.definition == given.definition]
                own[:] = [each for each in ranked(current)[: most // 4] if each.line < latest[0].line] + latest
        recalled: dict[str, list[Entry]] = defaultdict(list)
        for entry in sorted(chain(*by_point.values()), key=lambda entry: entry.line):
            recalled[entry.record.input.workload].append(entry)
        return recalled
