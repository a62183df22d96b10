"""Decides what the hub holds: checks each standing best, and lets challengers take its place."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from autotune.codegen.profile import Illegal
from autotune.jobs.nightly.control import Control
from autotune.jobs.nightly.outcomes import REGRESSIONS, Verdict, WorkloadOutcome
from autotune.jobs.nightly.ragged import RaggedCheck
from autotune.jobs.nightly.stores import History, Hub
from autotune.logs.record import Record
from autotune.measure.protocol import Measurement, Measurer, Problem
from autotune.operators.task import Task
from autotune.schedule.space import Candidate
from autotune.search.task_search import LEAST_GAIN, TaskSearch, beats, quartiles
from autotune.spec.program import Program

LEAST_SLOWDOWN = 1.15
SLOW_TIMINGS = 3  # in a row, before a standing best is called slower
_CHALLENGERS = 3
_CLOSING_SECONDS = 1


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
        self.withdrawn: dict[tuple[str, object], str] = {}  # as in `History.wrong`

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

    def judge(self, search: TaskSearch, problem: Problem, ragged: RaggedCheck | None = None) -> None:
        """A point of a range comes with its `ragged` check."""
        task = search.space.task
        with self._lock, suppress(TimeoutError):
            if task not in self._cases:
                self._cases[task] = _Case(self, search, self._outcomes[task], ragged)
            self._cases[task].judge(problem)

    def withdraw_likewise(self, point: Task) -> None:
        """A config that is wrong at one point of a range goes from all, even if there is no time to judge them."""
        published, outcome = self.hub.best(point), self._outcomes[point]
        if published and (message := self.withdrawn.get((str(point), published.config.key))) is not None:
            outcome.verdict, outcome.note, outcome.after, outcome.schedule = "wrong", message, None, None
            self.hub.replace(point, None)

    def close(self) -> None:
        """Ends a judgement that is still running on another thread, so that the outcomes tell what the hub holds."""
        self._deadline = 0
        if self._lock.acquire(timeout=_CLOSING_SECONDS):
            self._lock.release()


class _Case:
    """One workload, or one point of a range."""

    def __init__(
        self, referee: Referee, search: TaskSearch, outcome: WorkloadOutcome, ragged: RaggedCheck | None
    ) -> None:
        self._referee, self._search, self._outcome, self._ragged = referee, search, outcome, ragged
        self._task = search.space.task
        self._standing: Candidate | None = None  # the published config, while it is known to work
        self._is_checked = False
        self._device_slowdown = 1.0  # at the latest failure
        self.judged_trials = -1

    def judge(self, problem: Problem) -> None:
        if not self._is_checked and (published := self._referee.hub.best(self._task)):
            self._check(problem, published)
        self._is_checked = True
        self._withdraw_if_wrong()
        for challenger in self._challengers():
            self._challenge(problem, challenger)
            if self._task.point and self._standing:  # the search has chosen few configs for the whole range
                break
        self.judged_trials = self._search.trials

    def _time(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Record]:
        results = self._referee.compare(problem, [candidate.plan.program() for candidate in candidates])
        if self._ragged:
            results = [self._ragged.failure(each) or result for each, result in zip(candidates, results, strict=True)]
        records = self._search.records_of(candidates, results, confirmed=True)
        # A failure revokes a config, so first the device has to show that it is well.
        self._device_slowdown = 1.0
        if not all(record.is_ok for record in records):
            published = self._referee.hub.best(self._task)
            self._device_slowdown = self._referee.control.slowdown((published and published.result.control) or ())
        if not any(map(self._is_excused, records)):
            self._search.log(self._referee.history, candidates, records, is_round=len(candidates) > 1)
        return records

    def _is_excused(self, record: Record) -> bool:
        return record.result.status == "timeout" and self._device_slowdown > LEAST_SLOWDOWN

    def _rule(self, verdict: Verdict, note: str = "") -> None:
        self._outcome.verdict, self._outcome.note = verdict, note

    def _check(self, problem: Problem, published: Record) -> None:
        try:
            self._standing = standing = self._search.space.restore(published.config.schedule, published.config.knobs)
        except Illegal as reason:
            return self._rule("broken", f"it no longer builds: {reason}")
        baseline, control, device_slowdown = published.result.control or (), self._referee.control, 1.0
        for _ in range(SLOW_TIMINGS):
            [now] = self._time(problem, [standing])
            if not now.is_ok:
                return self._fail(now)
            self._outcome.standing = self._outcome.after = now.seconds
            if published.config.source not in ("", now.config.source):  # edited, so the old time is another kernel's
                baseline = ()
            slowdown = quartiles(now)[0] / published.seconds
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
        if self._is_excused(record):
            return self._rule("busy", f"it timed out, with the control kernels at {self._device_slowdown:.2f}x")
        self._standing = self._outcome.after = None
        return self._rule("broken", f"{status}: {record.result.message or 'no message'}")

    def _withdraw_if_wrong(self) -> None:
        """In any timing of this run, the search's own included: a race need not show every time."""
        config = str(self._task), self._standing and self._standing.key
        if (message := self._referee.history.wrong.get(config)) is not None:
            self._referee.control.time()  # raises if the device gets even a copy wrong
            self._standing = self._outcome.after = self._outcome.schedule = None
            self._rule("wrong", message)
            self._referee.withdrawn[config] = message
            self._referee.hub.replace(self._task, None)

    def _challengers(self) -> list[Candidate]:
        """The winner of the search's finals comes first. What would run untuned is one, as finals may be cut off."""
        search = self._search
        winner = search.result()
        first = [] if winner.error else [search.candidates[winner.schedule, frozenset(winner.knobs.items())]]
        return list({each.key: each for each in (*first, *search.fastest(_CHALLENGERS), *search.incumbents)}.values())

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
                if self._standing and not (record.is_ok and defence.is_ok and beats(record, defence)):
                    return
            if self._standing and self._outcome.standing and self._outcome.after:
                # On the scale of this timing, so that its ratio to `after` is one that was measured side by side.
                self._outcome.standing *= defence.seconds / self._outcome.after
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
