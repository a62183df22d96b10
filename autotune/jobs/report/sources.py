"""Reads what a report is about: records, and the nights of any nightly history."""

import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.jobs.nightly import archive
from autotune.jobs.nightly.outcomes import WorkloadOutcome
from autotune.jobs.nightly.summary import Night
from autotune.jobs.report import long_logs
from autotune.jobs.report.recovered import recover
from autotune.logs.files import Entry, log_files, read_logs
from autotune.logs.record import Record
from autotune.spec.errors import AutotuneError, AutotuneWarning, LogError, attempt

_MARKS = ("nightly.lock", "nightly.json", f"{archive.FOLDER}/{archive.PATTERN}")
_SLACK_SECONDS = 10  # a night lasts a little longer than its jobs


class RecoveredNight(Night):
    """Worked out from records, as it left no results."""


@dataclass
class Sources:
    entries: list[Entry] = field(default_factory=list)
    cut: set[Path] = field(default_factory=set)  # the logs of which `entries` has only the end
    nights: list[Night] = field(default_factory=list)


class _Spans:
    """The times at which some nights ran."""

    def __init__(self, nights: Iterable[Night]) -> None:
        self._nights = sorted(nights, key=lambda night: night.start)
        self._starts = [night.start.timestamp() for night in self._nights]
        self._lengths = [sum(job.seconds for job in night.jobs) + _SLACK_SECONDS for night in self._nights]

    def at(self, time: float) -> Night | None:
        index = bisect_right(self._starts, time) - 1
        return self._nights[index] if index >= 0 and time <= self._starts[index] + self._lengths[index] else None

    def holds(self, first: float, last: float) -> bool:
        """Whether one night spans both. Results with no `run` do not count: they lack the driver and the version."""
        return (night := self.at(first)) is not None and bool(night.run) and night is self.at(last)

    def outside(self, records: Iterable[Record]) -> Iterable[Record]:
        if not any(night.run for night in self._nights):
            return records
        return (each for each in records if not ((night := self.at(each.result.time)) and night.run))


def read_sources(paths: Sequence[Path], reads_all_trials: bool) -> Sources:
    results, logs = _results(path.expanduser() for path in paths)
    sources = Sources()
    recovered: list[Night] = []
    spans = _Spans(results)
    for given in logs:
        files = log_files([given])
        histories = [log for log in files if given.is_dir() and _is_history(log)]
        sources.entries += read_logs([log for log in files if log not in histories] if histories else [given])
        for log in histories:
            with attempt(f"read the log {log}", LogError):
                records = _read_history(log, sources, spans, reads_all_trials)
                recovered += recover(spans.outside(records), log.name, results)
    sources.nights = sorted([*results, *_placed(recovered, results, spans)], key=lambda each: (each.start, each.run))
    return sources


def _read_history(log: Path, sources: Sources, known: _Spans, reads_all_trials: bool) -> Iterable[Record]:
    """Adds its entries to `sources`, and returns the records that may tell of nights."""
    if not reads_all_trials and long_logs.is_long(log):
        sources.cut.add(log)
        sources.entries += long_logs.latest(log)
        return long_logs.confirmations(log, known.holds)
    entries = list(read_logs([log]))
    sources.entries += entries
    records = sorted((entry.record for entry in entries), key=lambda record: record.result.time)
    is_compacted = len({(each.input.workload, each.input.point) for each in records}) == len(records)
    return [] if is_compacted else records


def _is_history(log: Path) -> bool:
    folder = log.parent.resolve()
    is_marked = folder.name.endswith("-history") or any(any(folder.glob(mark)) for mark in _MARKS)
    return is_marked and log.name.endswith("cu.jsonl")  # as `hub_file` names it


def _results(paths: Iterable[Path]) -> tuple[list[Night], list[Path]]:
    """Each night once, the earliest first, and the paths that are left to be read as logs."""
    nights, logs = [], []
    for path in paths:
        if path.is_dir():
            for file in sorted(path.rglob(archive.PATTERN)):
                try:
                    nights.append(archive.read_night(file))
                except AutotuneError as error:
                    warnings.warn(f"skipped: {error}", AutotuneWarning, stacklevel=2)
        elif path.suffix.lower() == ".json":
            with suppress(AutotuneError):  # a log may have such a name too
                nights.append(archive.read_night(path))
                continue
        logs.append(path)
    # A copy that was taken while a night ran gives way to a later one.
    nights.sort(key=lambda night: (night.start, night.run, night.is_finished, sum(job.seconds for job in night.jobs)))
    return list({(night.start, night.run): night for night in nights}.values()), logs


def _placed(recovered: Iterable[Night], results: Sequence[Night], spans: _Spans) -> Iterator[Night]:
    """A workload goes to the jobs that first name it. A night that has results only lends them what they lack."""
    owners: dict[tuple[str, str], tuple[Night, list[str]]] = {}
    for night in results if recovered else ():
        for job in night.jobs:
            log = job.log
            for each in job.workloads:
                if (first := owners.setdefault((log, each.workload), (night, [])))[0] is night:
                    first[1].append(job.name)
    for night in recovered:
        [found] = night.jobs
        log = found.log
        if told := spans.at(night.start.timestamp()):
            told.autotune_version = night.autotune_version
            alike = [job for job in told.jobs if job.log == log]
            for job in alike:
                job.driver = found.driver
            if alike:
                continue
        by_job: dict[str, list[WorkloadOutcome]] = defaultdict(list)
        for each in found.workloads:
            for name in owners.get((log, each.workload), (night, [""]))[1]:
                by_job[name].append(each)
        jobs = [replace(found, name=name, workloads=own) for name, own in by_job.items()]
        yield RecoveredNight(night.started, jobs, True, night.autotune_version)
