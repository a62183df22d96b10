"""One device model's two files: the published best records, and the history of all trials."""

from collections import defaultdict
from pathlib import Path

from autotune.language.task import Task
from autotune.logs.best import LogIndex, ranked
from autotune.logs.files import Entry, LogWriter, read_logs, write_log
from autotune.logs.hub import hub_file
from autotune.logs.record import Record, Target
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import LogError

_RECALLED = 400  # records of a workload: rebuilding them all would in the end take up a whole night


class Hub:
    def __init__(self, folder: Path, device: DeviceInfo) -> None:
        self.path, self._device = hub_file(folder, Target.of(device)), device
        damaged: set[Path] = set()
        self.entries = list(read_logs([self.path], damaged)) if self.path.exists() else []
        if damaged:
            raise LogError(f"{self.path} has lines that could not be read, and would lose them: mend or remove those")
        for draft in folder.glob(f".{self.path.name}.*.tmp"):  # of a run that was killed
            draft.unlink(missing_ok=True)

    def _is_of(self, task: Task, entry: Entry) -> bool:
        return entry.record.input.workload == str(task) and entry.record.input.target.is_model_of(self._device)

    def best(self, task: Task) -> Record | None:
        own = LogIndex(entry for entry in self.entries if self._is_of(task, entry)).entries(task, self._device)
        return next((entry.record for entry in ranked(own)), None)

    def replace(self, task: Task, record: Record | None) -> None:
        """Publishes at once, so that it holds however the run ends."""
        entries = [entry for entry in self.entries if not self._is_of(task, entry)]
        entries += [Entry(record, self.path, 0)] if record else []
        entries.sort(key=lambda entry: entry.record.input.workload)  # so that a diff shows only what changed
        write_log(self.path, (entry.record for entry in entries))
        self.entries = entries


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
        recalled: dict[str, list[Entry]] = defaultdict(list)
        for entry in read_logs([self.path]):
            own = recalled[entry.record.input.workload]
            own.append(entry)
            if len(own) > _RECALLED:
                latest = own[-_RECALLED // 2 :]
                current = [each for each in own if each.record.input.definition == entry.record.input.definition]
                own[:] = [each for each in ranked(current)[: _RECALLED // 4] if each.line < latest[0].line] + latest
        return recalled
