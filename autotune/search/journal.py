"""A search's log: the records that it held at the start, those that other tuners add, and each new measurement."""

import warnings
from collections.abc import Callable, Sequence

from autotune.logs.best import LogIndex
from autotune.logs.files import Entry, LogWriter, read_logs
from autotune.logs.record import Record
from autotune.measure.protocol import Measurement
from autotune.operators.task import Task
from autotune.schedule.space import Candidate
from autotune.search.learner import Learner
from autotune.search.peers import Peers
from autotune.search.task_search import TaskSearch
from autotune.spec.errors import AutotuneWarning


def _trial_name(search: TaskSearch, candidate: Candidate) -> str:
    return f"{search.space.device.name} {search.space.task.title} {candidate.schedule.name} {candidate.knobs}"


class Journal:
    def __init__(
        self, log: LogWriter, earlier: Sequence[Entry] | None, learner: Learner, report: Callable[[TaskSearch], None]
    ) -> None:
        """With `earlier` records, it starts from those and never reads the log."""
        self._log, self._learner, self._report = log, learner, report
        self.peers, self._is_shared = Peers(log.path), earlier is None
        self.earlier = list(read_logs([log.path]) if earlier is None else earlier)
        self.history = LogIndex(self.earlier)
        self.searches: dict[Task, TaskSearch] = {}
        self._told: set[object] = set()

    def catch_up(self) -> None:
        """With what other tuners have added to the log."""
        news = LogIndex(entries := self.peers.news() if self._is_shared else [])
        for entry in entries:
            self.history.add(entry)
        for search in filter(None, map(self.searches.get, news.tasks())):
            known = len(search.restored)
            search.read(news.entries(search.space.task, search.space.device))
            for candidate, record in search.restored[known:]:
                self._learner.add(candidate, record)

    def claim(self, search: TaskSearch, candidate: Candidate) -> bool:
        if self.peers.claim(name := _trial_name(search, candidate)):
            self.catch_up()  # a claim ends only after its record is written
            if candidate.key not in search.candidates:
                return True
            self.peers.release(name)
        search.needs_finals |= not search.seconds  # it needs a result even if others take every trial
        return False

    def record_trial(self, search: TaskSearch, candidate: Candidate, measurement: Measurement) -> None:
        self.record(search, [candidate], [measurement], confirmed=False)
        self.peers.release(_trial_name(search, candidate))

    def record(
        self, search: TaskSearch, candidates: list[Candidate], results: list[Measurement], confirmed: bool
    ) -> list[Record]:
        records = search.records_of(candidates, results, confirmed)
        search.log(self._log, candidates, records, is_round=confirmed)
        for candidate, result, record in zip(candidates, results, records, strict=True):
            self._learner.add(candidate, record)
            # Else a sketch would win, and nobody would learn that their own kernel is broken.
            if not record.is_ok and not candidate.schedule.is_generated:
                name = candidate.schedule.name
                message = f"{name} with {candidate.knobs}: {result.status}: {result.message}"
                self.warn_once((name, result.status), f"{message}\nFurther such failures are only logged.")
        self._report(search)
        return records

    def warn_once(self, topic: object, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            warnings.warn(message, AutotuneWarning, stacklevel=1)
