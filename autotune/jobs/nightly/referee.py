"""Decides what the hub holds: checks each standing best, and lets challengers take its place."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from autotune.codegen.profile import Illegal
from autotune.jobs.nightly.control import Control
from autotune.jobs.nightly.outcomes import REGRESSIONS, Verdict, WorkloadOutcome
from autotune.jobs.nightly.stores import History, Hub
from autotune.language.task import Task
from autotune.logs.files import Entry
from autotune.logs.record import Record
from autotune.measure.protocol import Measurement, Measurer, Problem
from autotune.schedule.space import Candidate
from autotune.search.task_search import TaskSearch
from autotune.spec.program import Program

LEAST_GAIN = 1.02
LEAST_SLOWDOWN = 1.15
_SLOW_TIMINGS = 3  # in a row, before a standing best is called slower
_CHALLENGERS = 3
_CLOSING_SECONDS = 1


def _quartiles(record: Record) -> tuple[float, float]:
    low, high = np.percentile(record.result.seconds, (25, 75))
    return float(low), float(high)


def _beats(challenger: Record, standing: Record) -> bool:
    return _quartiles(challenger)[1] * LEAST_GAIN < _quartiles(standing)[0]


class Referee:
    """For one job. It waits for no timing beyond `deadline`, on the monotonic clock."""

    def __init__(
        self,
        measurer: Measurer,
        hub: Hub,
        history: History,
        outcomes: Mapping[Task, WorkloadOutcome],
        deadline: float,
        accepts_slower: bool,
    ) -> None:
        self._measurer, self.hub, self.history, self._outcomes = measurer, hub, history, outcomes
        self._deadline, self.accepts_slower = deadline, accepts_slower
        self.control = Control(measurer.device, self.compare)
        self._lock = threading.Lock()
        self._cases: dict[Task, _Case] = {}

    def compare(self, problem: Problem, programs: Sequence[Program]) -> list[Measurement]:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return self._measurer.compare(problem, programs).result(None if left == math.inf else left)

    def is_due(self, search: TaskSearch) -> bool:
        """Whether there is anything to judge that has not been."""
        with self._lock:
            if case := self._cases.get(search.space.task):
                return case.judged_trials != search.trials
            return bool(search.seconds or self.hub.best(search.space.task))

    def judge(self, search: TaskSearch, problem: Problem) -> None:
        task = search.space.task
        with self._lock, suppress(TimeoutError):
            if task not in self._cases:
                self._cases[task] = _Case(self, search, self._outcomes[task])
            self._cases[task].judge(problem)

    def close(self) -> None:
        """Ends a judgement that is still running on another thread, so that the outcomes tell what the hub holds."""
        self._deadline = 0
        if self._lock.acquire(timeout=_CLOSING_SECONDS):
            self._lock.release()


class _Case:
    """One workload."""

    def __init__(self, referee: Referee, search: TaskSearch, outcome: WorkloadOutcome) -> None:
        self._referee, self._search, self._outcome = referee, search, outcome
        self._task = search.space.task
        self._standing: Candidate | None = None  # the published config, while it is known to work
        self._is_checked = False
        self.judged_trials = -1

    def judge(self, problem: Problem) -> None:
        if not self._is_checked and (published := self._referee.hub.best(self._task)):
            self._check(problem, published)
        self._is_checked = True
        self._withdraw_if_wrong()
        for challenger in self._challengers():
            self._challenge(problem, challenger)
        self.judged_trials = self._search.trials

    def _time(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Record]:
        history, device = self._referee.history, self._search.space.device
        results = self._referee.compare(problem, [candidate.plan.program() for candidate in candidates])
        records = []
        for candidate, result in zip(candidates, results, strict=True):
            record = Record.of(self._task, device, candidate.schedule.name, candidate.knobs, result, confirmed=True)
            history.append(record)
            self._search.add(candidate, Entry(record, history.path, 0))
            records.append(record)
        return records

    def _rule(self, verdict: Verdict, note: str = "") -> None:
        self._outcome.verdict, self._outcome.note = verdict, note

    def _check(self, problem: Problem, published: Record) -> None:
        try:
            self._standing = standing = self._search.space.restore(published.config.schedule, published.config.knobs)
        except Illegal as reason:
            return self._rule("broken", f"it no longer builds: {reason}")
        baseline, control, device_slowdown = published.result.control or (), self._referee.control, 1.0
        for _ in range(_SLOW_TIMINGS):
            [now] = self._time(problem, [standing])
            if not now.is_ok:
                return self._fail(now)
            self._outcome.standing = self._outcome.after = now.seconds
            slowdown = _quartiles(now)[0] / published.seconds
            if slowdown <= LEAST_SLOWDOWN or not baseline:
                self._rule("kept")
                # A time from a busy night, or one with no control beside it, would hide later regressions.
                if now.seconds * LEAST_SLOWDOWN < published.seconds or not baseline:
                    self._publish(now)
                return None
            device_slowdown = max(device_slowdown, control.slowdown(baseline))
            # Squared, since a kernel may well suffer more from a disturbance than the controls do.
            if is_excused := slowdown <= LEAST_SLOWDOWN * device_slowdown**2:
                break
        note = f"{now.seconds / published.seconds:.2f}x its time, with the control kernels at {device_slowdown:.2f}x"
        if self._referee.accepts_slower:
            self._publish(now)
            return self._rule("kept", f"accepted at {note}")
        return self._rule("busy" if is_excused else "slower", note)

    def _fail(self, record: Record) -> None:
        """Only a wrong result takes a record out of the hub with no successor: other faults may be the machine's."""
        status = record.result.status
        if status == "wrong_result":
            return self._withdraw_if_wrong()
        published = self._referee.hub.best(self._task)
        device_slowdown = self._referee.control.slowdown((published and published.result.control) or ())
        if status == "timeout" and device_slowdown > LEAST_SLOWDOWN:
            return self._rule("busy", f"it timed out, with the control kernels at {device_slowdown:.2f}x")
        self._standing = self._outcome.after = None
        return self._rule("broken", f"{status}: {record.result.message or 'no message'}")

    def _withdraw_if_wrong(self) -> None:
        """In any timing of this run, the search's own included: a race need not show every time."""
        message = self._referee.history.wrong.get((str(self._task), self._standing.key)) if self._standing else None
        if message is not None:
            self._referee.control.time()  # raises if the device gets even a copy wrong
            self._standing = self._outcome.after = self._outcome.schedule = None
            self._rule("wrong", message)
            self._referee.hub.replace(self._task, None)

    def _challengers(self) -> list[Candidate]:
        """The winner of the search's finals comes first."""
        search = self._search
        winner = search.result()
        first = [] if winner.error else [search.candidates[winner.schedule, frozenset(winner.knobs.items())]]
        return list({each.key: each for each in (*first, *search.fastest(_CHALLENGERS))}.values())

    def _challenge(self, problem: Problem, challenger: Candidate) -> None:
        seconds, standing = self._search.seconds, self._standing
        if challenger.key not in seconds or (str(self._task), challenger.key) in self._referee.history.wrong:
            return
        if standing is None:
            [record] = self._time(problem, [challenger])
        elif seconds[challenger.key] * LEAST_GAIN >= seconds.get(standing.key, 0):
            return
        else:
            for order in (1, -1):  # a place in the turns, or in memory, must not decide it
                record, defence = self._time(problem, [challenger, standing][::order])[::order]
                if not defence.is_ok:
                    self._fail(defence)
                if self._standing and not (record.is_ok and defence.is_ok and _beats(record, defence)):
                    return
        if record.is_ok:
            self._publish(record)
            self._standing, outcome = challenger, self._outcome
            outcome.is_replaced = outcome.before is not None
            if outcome.verdict not in REGRESSIONS:
                self._rule("improved" if outcome.is_replaced else "new")

    def _publish(self, record: Record) -> None:
        record.result.control = self._referee.control.baseline()
        self._referee.hub.replace(self._task, record)
        self._outcome.after, self._outcome.schedule = record.seconds, record.config.schedule
