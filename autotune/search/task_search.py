"""The state of one task's search: what has been measured, what is best, and what it still needs."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from autotune.codegen.kernels.source import source_digest
from autotune.codegen.profile import Illegal
from autotune.dispatch.records import restored, unedited
from autotune.logs.best import best_of, ranked
from autotune.logs.files import Entry, LogWriter
from autotune.logs.record import Record
from autotune.measure.protocol import Measurement
from autotune.operators.task import Task
from autotune.schedule.knobs import KnobValue
from autotune.schedule.space import Candidate, Space
from autotune.search.options import Options

_FINALISTS = 5
_CONTENDERS = 3  # each may pack its own copy of a network's weights
EXPECTED_GAIN = 0.1  # of a round, before any has been seen
LEAST_GAIN = 1.02
_FINALIST_MARGIN = 1.15
NOT_REACHED = "no trial ended in time"


@dataclass(frozen=True)
class TuneResult:
    """The best config of a task. `trials` counts those of earlier runs in the log too.

    For a range it is that of the highest sizes, and `cover` has the result at each point where a config hands over.
    """

    task: Task
    schedule: str = ""
    knobs: dict[str, KnobValue] = field(default_factory=dict)
    seconds: float = float("inf")
    trials: int = 0
    default_seconds: float | None = None
    error: str | None = None
    cover: tuple["TuneResult", ...] = ()


def quartiles(record: Record) -> tuple[float, float]:
    low, high = np.percentile(record.result.seconds, (25, 75))
    return float(low), float(high)


def beats(challenger: Record, standing: Record) -> bool:
    """Beyond their noise."""
    return quartiles(challenger)[1] * LEAST_GAIN < quartiles(standing)[0]


def _identity(record: Record) -> object:
    return record.config.key, record.result.time, record.result.confirmed


def _standing(space: Space, entries: list[Entry]) -> tuple[Candidate, Record] | None:
    for record, _, _ in ranked(entries):
        with suppress(Illegal):
            return restored(space, record), record
    return None


def _result(task: Task, best: Record, trials: int, default: float | None = None) -> TuneResult:
    return TuneResult(task, best.config.schedule, best.config.knobs, best.seconds, trials, default)


def logged_result(task: Task, entries: list[Entry], space: Callable[[Task], Space], is_restricted: bool) -> TuneResult:
    """For a task that the time budget never reached. There may be thousands, so it builds as little as it can."""
    if entries and (is_restricted or any(entry.record.config.source for entry in entries)):
        entries = unedited(own := space(task), entries)
        best = standing[1] if (standing := _standing(own, entries)) else None
    else:
        best = best_of(entries)
    trials = sum(not entry.record.result.confirmed for entry in entries)
    if best:
        return _result(task, best, trials)
    return TuneResult(task, trials=trials, error=f"no valid kernel for {task}: {NOT_REACHED}")


class TaskSearch:
    def __init__(self, space: Space, history: list[Entry], count: int = 1, whole: Space | None = None) -> None:
        """`whole` is the task's space without the user's restrictions."""
        self.space, self.count, self.whole = space, count, whole or space
        self.rounds = 0
        self.recent_gain = 0.0  # the share of its time that its last round took off
        self.is_spent = False  # it has no config left to try
        self.trials = 0
        self.uncounted = 0  # trials that do not count towards the limit
        self.limit: int | None = None  # of trials, for a point of a range
        self.trials_since_gain = 0
        self.needs_finals = False
        self.error: str | None = None
        self.candidates: dict[object, Candidate] = {}
        self.seconds: dict[object, float] = {}  # the latest time of each config that is right
        self.best_seconds = float("inf")
        self.starts: list[Candidate] = []  # tried first
        self.incumbents: list[Candidate] = []  # would run but for this search, and so are in all its finals
        self.excluded: Candidate | None = None  # would too, but the restrictions rule it out
        self._entries: list[Entry] = []
        self._known: set[object] = set()
        self._confirmed: set[object] = set()
        self.restored: list[tuple[Candidate, Record]] = []  # from other runs, and within its space
        self.read(history)

    def read(self, entries: list[Entry]) -> None:
        """Takes in records of other runs."""
        new = [entry for entry in entries if _identity(entry.record) not in self._known]
        for entry in sorted(unedited(self.whole, new), key=lambda entry: entry.record.result.time):
            candidate = None
            with suppress(Illegal):  # another schedule's, or no longer buildable
                candidate = restored(self.space, entry.record)
                self.restored.append((candidate, entry.record))
            self._add(candidate, entry)

    def trials_left(self, options: Options) -> int:
        patience = (options.early_stopping or math.inf) - self.trials_since_gain
        limit = options.trials + self.uncounted if self.limit is None else self.limit
        return int(min(limit - self.trials, patience))

    def start_from(self, untuned: Sequence[Candidate]) -> None:
        """`untuned` are the configs that would run if the log had no record of the task."""
        for candidate in untuned:
            if self._allows(candidate):
                self.incumbents.append(candidate)
            else:
                self.excluded = self.excluded or candidate
        self.starts = list(filter(None, (self.space.adapt(each.schedule.name, each.knobs) for each in untuned)))
        if self.seconds and any(each.key not in self._confirmed for each in self._distinct(self.incumbents)):
            self.needs_finals = True
        if standing := _standing(self.whole, self._entries):
            self.incumbents.append(standing[0])

    def _allows(self, candidate: Candidate) -> bool:
        with suppress(Illegal):
            return self.space is self.whole or bool(self.space.restore(candidate.schedule.name, candidate.knobs))
        return False

    def records_of(
        self, candidates: Sequence[Candidate], results: Sequence[Measurement], confirmed: bool
    ) -> list[Record]:
        task, device = self.space.task, self.space.device
        return [
            Record.of(task, device, each.schedule.name, each.knobs, result, confirmed, source_digest(each.plan.stages))
            for each, result in zip(candidates, results, strict=True)
        ]

    def log(self, log: LogWriter, candidates: Sequence[Candidate], records: Sequence[Record], is_round: bool) -> None:
        """The fastest first, so that a comparison that is cut off still has its winner."""
        now = time.time_ns() // 1000
        pairs = zip(candidates, records, strict=True)
        for candidate, record in sorted(pairs, key=lambda pair: pair[1].seconds if pair[1].is_ok else 0):
            if is_round:
                record.result.round = now
            log.append(record)
            is_inside = not record.result.confirmed or self._allows(candidate)
            self._add(candidate if is_inside else None, Entry(record, log.path, 0))
        if is_round:  # a failed finalist makes room for the next
            self.needs_finals = not all(record.is_ok for record in records)

    def _add(self, candidate: Candidate | None, entry: Entry) -> None:
        record = entry.record
        self._entries.append(entry)
        self._known.add(_identity(record))
        if not candidate:
            return
        self.candidates[candidate.key] = self.candidates[record.config.key] = candidate
        if record.result.confirmed:
            self._confirmed.add(candidate.key)
            self.needs_finals = not record.is_ok
        else:
            self.trials += 1
            self.trials_since_gain += 1
            self.needs_finals |= record.is_ok
        if record.is_ok:
            self.seconds[candidate.key] = record.seconds
            if record.seconds < self.best_seconds:
                self.best_seconds, self.trials_since_gain = record.seconds, 0
        else:
            self.seconds.pop(candidate.key, None)

    @property
    def promise(self) -> float:
        """The time that another round may save. A round without gain lowers it, but never to nothing."""
        return self.count * self.best_seconds * (self.recent_gain + EXPECTED_GAIN / max(1, self.rounds) ** 2)

    def fastest(self, count: int) -> list[Candidate]:
        return [self.candidates[key] for key in sorted(self.seconds, key=self.seconds.__getitem__)[:count]]

    def times(self, count: int) -> dict[Candidate, float]:
        return {candidate: self.seconds[candidate.key] for candidate in self.fastest(count)}

    def finalists(self) -> list[Candidate]:
        """What would run otherwise, the standing winner, the fastest few and the default, for one timing."""
        fastest = self.fastest(_FINALISTS)
        close = [each for each in fastest if self.seconds[each.key] <= _FINALIST_MARGIN * self.seconds[fastest[0].key]]
        # The log's winner, also beyond the restrictions: else any finals would take its place unopposed.
        standing = (found[0] for space in {self.whole: 0, self.space: 0} if (found := _standing(space, self._entries)))
        return self._distinct([*self.incumbents, *standing, *close, self.space.default])

    def contenders(self) -> list[Candidate]:
        """The winner, and the finalists that came closest. In a network, one of those may be the faster."""
        found = [record for record, _, _ in ranked(self._entries) if record.config.key in self.candidates]
        close = (
            each for each in found[1:] if each.result.confirmed and each.seconds <= _FINALIST_MARGIN * found[0].seconds
        )
        return self._distinct([self.candidates[each.config.key] for each in (*found[:1], *close)])[:_CONTENDERS]

    def rematch(self, finalists: Sequence[Candidate], records: Sequence[Record]) -> list[Candidate]:
        """The fastest of many may just have been lucky. Unless its lead over the incumbents is clear, it wins twice."""
        timed = {each.key: record for each, record in zip(finalists, records, strict=True) if record.is_ok}
        holders = [timed[each.key] for each in self.incumbents if each.key in timed]
        winner = min(
            (each for each in finalists if each.key in timed), key=lambda c: timed[c.key].seconds, default=None
        )
        if not winner or timed[winner.key] in holders or all(beats(timed[winner.key], each) for each in holders):
            return []
        return self._distinct([winner, self.space.default, *self.incumbents])

    def _distinct(self, candidates: list[Candidate]) -> list[Candidate]:
        """Less those that have failed."""
        latest = {entry.record.config.key: entry.record for entry in self._entries}
        sound = (each for each in candidates if each.key not in latest or latest[each.key].is_ok)
        return list({each.key: each for each in sound}.values())

    @property
    def winner(self) -> Candidate | None:
        return standing[0] if (standing := _standing(self.space, self._entries)) else None

    @property
    def confirmed_seconds(self) -> dict[object, float]:
        return {key: seconds for key, seconds in self.seconds.items() if key in self._confirmed}

    def result(self, with_default: bool = True) -> TuneResult:
        task = self.space.task
        if standing := _standing(self.space, self._entries):
            return _result(task, standing[1], self.trials, self._default_beside(standing[1]) if with_default else None)
        return TuneResult(
            task, trials=self.trials, error=self.error or f"no valid kernel for {task}: {self._failures()}"
        )

    def _default_beside(self, best: Record) -> float | None:
        """A device drifts. So where the best was timed again alone, their ratio is that of their last comparison."""
        default, rounds = self.space.default.key, dict[int, dict[object, float]]()
        for record, _, _ in self._entries:
            if record.is_ok and record.result.round:
                rounds.setdefault(record.result.round, {})[record.config.key] = record.seconds
        for _, seconds in sorted(rounds.items(), reverse=True) if default in self.seconds else ():
            if {default, best.config.key} <= seconds.keys():
                return seconds[default] * (best.seconds / seconds[best.config.key])
        return self.seconds.get(default)

    def _failures(self) -> str:
        results = [own.result for own, _, _ in self._entries if not own.is_ok and own.config.key in self.candidates]
        if not results:
            return NOT_REACHED
        counts = ", ".join(
            f"{count} {status}" for status, count in Counter(result.status for result in results).items()
        )
        return f"{counts}; the first: {' '.join(str(results[0].message or 'no message').split())[:300]}"
