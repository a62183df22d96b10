"""Nights, sorted into one series for each job and workload, and what is news in each."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from autotune.jobs.nightly.outcomes import BAD_NEWS, VERDICTS, JobOutcome, WorkloadOutcome
from autotune.jobs.nightly.referee import LEAST_SLOWDOWN
from autotune.jobs.nightly.summary import Night
from autotune.jobs.report.sources import RecoveredNight

Series = NDArray[np.float64]  # a value for each of a job's nights, or NaN

RECENT, MONTH = 7, 30  # nights
# The worst first. The first three open the page.
Group = Literal["open", "recent", "drifted", "earlier", "improved", "steady", "gone"]
GROUPS = get_args(Group)
ALARMING = GROUPS[:3]
_UNJUDGED = ("busy", "not_reached")


class Run(NamedTuple):
    """One job on one night."""

    start: datetime
    version: str
    outcome: JobOutcome
    is_recovered: bool


class Change(NamedTuple):
    night: int
    number: int
    parts: list[tuple[str, str, str]]  # what changed, from what, and to what


class Episode(NamedTuple):
    """Nights of bad news with no good one between them."""

    first: int
    last: int
    nights: int
    outcome: WorkloadOutcome  # of the last
    good: int  # the last night before them that was judged, or -1


class Drift(NamedTuple):
    before: int  # the last night on which it was near its best
    after: int  # the next that has a value
    then: float
    now: float


def _series(values: Iterable[float | None]) -> Series:
    series = np.array(list(values), dtype=float)
    return np.where((series > 0) & (series < math.inf), series, math.nan)


def _drift(series: Series) -> Drift | None:
    """A rise within the last month. Medians of three, so that no single night decides."""
    nights = np.flatnonzero(~np.isnan(series))
    nights = nights[nights >= len(series) - MONTH]
    if len(nights) < 4:
        return None
    medians = np.median(np.lib.stride_tricks.sliding_window_view(series[nights], 3), axis=1)
    if min(medians[-1], series[nights[-1]]) <= LEAST_SLOWDOWN * medians.min():
        return None
    near = np.flatnonzero(series[nights[:-1]] <= math.sqrt(medians.min() * min(medians[-1], series[nights[-1]])))[-1]
    return Drift(int(nights[near]), int(nights[near + 1]), float(medians.min()), float(medians[-1]))


class Trend:
    """One workload of one job."""

    def __init__(self, workload: str, outcomes: list[WorkloadOutcome | None], listed_since: int) -> None:
        """It has left the job if no night from `listed_since` on has it."""
        self.workload, self.outcomes = workload, outcomes
        self.verdicts = [each and each.verdict for each in outcomes]
        self.is_gone = not any(self.verdicts[listed_since:])
        # A busy night's times are those of the disturbance.
        calm = [each if each and each.verdict != "busy" else None for each in outcomes]
        self.seconds = _series(each.after if each else None for each in calm)
        self.ratios = _series(each.relative_speed if each else None for each in calm)
        self.vendor = next((each.vendor for each in reversed(outcomes) if each and each.vendor), None)
        self.judged = [night for night, verdict in enumerate(self.verdicts) if verdict and verdict not in _UNJUDGED]

    @cached_property
    def episodes(self) -> list[Episode]:
        found: list[Episode] = []
        for before, night in zip([-1, *self.judged], self.judged, strict=False):
            if (outcome := self.outcomes[night]) and outcome.verdict in BAD_NEWS:
                if found and found[-1].last == before:
                    found[-1] = found[-1]._replace(last=night, nights=found[-1].nights + 1, outcome=outcome)
                else:
                    found.append(Episode(night, night, 1, outcome, before))
        return found

    @cached_property
    def slowing(self) -> Drift | None:
        return _drift(self.seconds)

    @cached_property
    def falling_behind(self) -> Drift | None:
        return (drift := _drift(1 / self.ratios)) and drift._replace(then=1 / drift.then, now=1 / drift.now)

    @cached_property
    def improvements(self) -> list[int]:
        return [night for night, verdict in enumerate(self.verdicts) if verdict == "improved"]

    @cached_property
    def group(self) -> Group:
        recent = len(self.outcomes) - RECENT
        if self.is_gone:
            return "gone"
        if self.episodes and self.episodes[-1].last == self.judged[-1]:
            return "open"
        if self.episodes and self.episodes[-1].last >= recent:
            return "recent"
        if self.slowing or self.falling_behind:
            return "drifted"
        if self.episodes:
            return "earlier"
        return "improved" if self.improvements and self.improvements[-1] >= recent else "steady"

    @cached_property
    def since_good(self) -> float | None:
        """Its latest time over that before the last episode."""
        episode, timed = self.episodes[-1], np.flatnonzero(~np.isnan(self.seconds))
        if episode.good not in timed or timed[-1] < episode.last:
            return None
        return float(self.seconds[timed[-1]] / self.seconds[episode.good])

    @property
    def onset(self) -> tuple[int, int]:
        """The nights between which its worst news began."""
        if drift := self.group == "drifted" and (self.slowing or self.falling_behind):
            return drift.before, drift.after
        return self.episodes[-1].good, self.episodes[-1].first

    @cached_property
    def overall(self) -> float | None:
        """Its latest time over its first."""
        known = self.seconds[~np.isnan(self.seconds)]
        return float(known[-1] / known[0]) if len(known) > 1 else None

    @property
    def rank(self) -> tuple[float, ...]:
        """The worst first."""
        place = GROUPS.index(self.group)
        if self.group == "open":
            return place, VERDICTS.index(self.episodes[-1].outcome.verdict), -(self.since_good or 1)
        if self.group in ("recent", "earlier"):
            return place, -self.episodes[-1].last
        if drift := self.group == "drifted" and (self.slowing or self.falling_behind):
            return place, -abs(math.log(drift.now / drift.then))
        return place, -self.improvements[-1] if self.group == "improved" else -(self.overall or 1)


def _held(rows: Sequence[Series], trends: Sequence[Trend]) -> NDArray[np.float64]:
    """Logarithms. A workload keeps its last value over nights that lack one, until it leaves the job."""
    values = np.log(rows)
    nights = np.arange(values.shape[1])
    last = np.maximum.accumulate(np.where(np.isnan(values), 0, nights), axis=1)
    held = np.take_along_axis(values, last, axis=1)
    held[np.array([each.is_gone for each in trends])[:, None] & (nights > last[:, -1:])] = math.nan
    return held


def _means(values: NDArray[np.float64]) -> Series:
    return np.nansum(values, axis=0) / np.maximum(1, np.sum(~np.isnan(values), axis=0))


@dataclass(eq=False)
class JobTrend:
    """One job on one device model."""

    runs: list[Run]
    left_out: int  # earlier nights
    is_stale: bool  # it stopped a month before the others

    @property
    def last(self) -> JobOutcome:
        return self.runs[-1].outcome

    @property
    def title(self) -> str:
        device = next((run.outcome.device for run in reversed(self.runs) if run.outcome.device), None)
        return " on ".join(filter(None, (self.last.name or "Unnamed job", device)))

    @cached_property
    def trends(self) -> list[Trend]:
        series: dict[str, list[WorkloadOutcome | None]] = {}
        for night, run in enumerate(self.runs):
            for each in run.outcome.workloads:
                if each.workload not in series:
                    series[each.workload] = [None] * len(self.runs)
                series[each.workload][night] = each
        # Only results list the workloads that were not reached.
        lists = [night for night, run in enumerate(self.runs) if run.outcome.workloads and not run.is_recovered]
        since = lists[-1] if lists else max(0, len(self.runs) - MONTH)
        return sorted((Trend(name, own, since) for name, own in series.items()), key=lambda each: each.rank)

    def of(self, *groups: Group) -> list[Trend]:
        return [each for each in self.trends if each.group in groups]

    @property
    def alarms(self) -> list[Trend]:
        return [] if self.is_stale else self.of(*ALARMING)

    @property
    def has_stopped_short(self) -> bool:
        return not self.is_stale and self.last.status != "done"

    @cached_property
    def changes(self) -> list[Change]:
        found: list[Change] = []
        known: dict[str, str] = {}
        for night, run in enumerate(self.runs):
            now = {what: each for what, each in (("driver", run.outcome.driver), ("version", run.version)) if each}
            if parts := [(what, known[what], each) for what, each in now.items() if known.get(what, each) != each]:
                found.append(Change(night, len(found) + 1, parts))
            known |= now
        return found

    def suspects(self, *trends: Trend) -> list[Change]:
        """The changes that came with their bad news."""
        onsets = {each.onset for each in trends}
        return [each for each in self.changes if any(0 <= good < each.night <= bad for good, bad in onsets)]

    @cached_property
    def counts(self) -> list[dict[str, int]]:
        """Of each night's verdicts, the worst first."""
        counters = (Counter(each.verdict for each in run.outcome.workloads) for run in self.runs)
        return [{verdict: own[verdict] for verdict in VERDICTS if own[verdict]} for own in counters]

    def _where_timed(self, rows: Sequence[Series], means: Series) -> Series:
        return np.where(np.isnan(rows).all(axis=0), math.nan, np.exp(means))

    @cached_property
    def seconds(self) -> Series:
        """As a multiple of the first night's. It is chained, so a workload that joins or leaves moves nothing."""
        if not (rows := [each.seconds for each in self.trends]):
            return np.full(len(self.runs), math.nan)
        return self._where_timed(rows, np.r_[0, np.cumsum(_means(np.diff(_held(rows, self.trends))))])

    @cached_property
    def ratios(self) -> Series:
        if not (rows := [each.ratios for each in self.trends]):
            return np.full(len(self.runs), math.nan)
        return self._where_timed(rows, _means(_held(rows, self.trends)))


def job_trends(nights: Sequence[Night], most_nights: int) -> list[JobTrend]:
    """From nights in the order of time. The job with the worst news comes first."""
    runs: dict[tuple[str, str], list[Run]] = {}
    # A job that failed before it had a device counts on the one that it had last, or else on its first.
    logs = {job.name.lower(): job.log for night in reversed(nights) for job in night.jobs if job.hub}
    for night in nights:
        for job in night.jobs:
            name = job.name.lower()
            logs[name] = job.log or logs.get(name, "")
            run = Run(night.start, night.autotune_version, job, isinstance(night, RecoveredNight))
            runs.setdefault((name, logs[name]), []).append(run)
    jobs = [
        JobTrend(
            own[-most_nights:], max(0, len(own) - most_nights), nights[-1].start - own[-1].start > timedelta(MONTH)
        )
        for own in runs.values()
    ]
    return sorted(
        jobs,
        key=lambda job: (job.is_stale, not job.has_stopped_short, job.alarms[0].rank if job.alarms else (math.inf,)),
    )
