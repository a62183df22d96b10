"""Works out nights that left no results from their records, by retracing the referee's steps.

After a search's finals it times the published config alone, and three times running before it calls it slower. A
challenger wins by two comparisons, which are logged as challenger, standing, standing, challenger. Records
that have a `round` have the faster one first.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from autotune.jobs.nightly.outcomes import REGRESSIONS, JobOutcome, WorkloadOutcome
from autotune.jobs.nightly.referee import LEAST_SLOWDOWN, SLOW_TIMINGS
from autotune.jobs.nightly.summary import Night
from autotune.logs.record import Config, Record
from autotune.search.task_search import beats, quartiles

_LONGEST_PAUSE, _LONGEST_NIGHT = 3600, 24 * 3600
_END_OF_DATES = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


@dataclass
class _Published:
    config: Config | None  # results do not name it
    seconds: float
    slower_seconds: float = 0.0  # if its last night called it slower


def recover(records: Iterable[Record], log: str, results: Sequence[Night]) -> Iterator[Night]:
    """From one device's records. Both those and the known `results` are in the order of time.

    Each night has one job, with no name.
    """
    hub: dict[str, _Published] = {}
    starts, passed = [night.start.timestamp() for night in results], 0
    for first, by_workload in _nights(records, starts):
        earlier, passed = passed, bisect_right(starts, first.result.time)
        for job in (job for night in results[earlier:passed] if night.run for job in night.jobs if job.log == log):
            for each in job.workloads:
                if each.after and (seconds := each.after if each.is_replaced else each.before or each.after) > 0:
                    hub[each.workload] = _Published(None, seconds)
        outcomes = [_judged(workload, own, hub) for workload, own in by_workload.items()]
        target, started = first.input.target, datetime.fromtimestamp(first.result.time, UTC).isoformat()
        job = JobOutcome("", "done", target.device, log, workloads=outcomes, driver=target.driver)
        yield Night(started, [job], True, first.autotune_version)


def _nights(records: Iterable[Record], starts: Sequence[float]) -> Iterator[tuple[Record, dict[str, list[Record]]]]:
    """Each one's first record, and all of them by workload."""
    first, last, end = None, 0.0, 0.0
    own: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        time, given = record.result.time, record.input
        if given.at or not 0 < time < _END_OF_DATES:  # a range is judged point by point, in other steps
            continue
        if (
            first is None
            or time >= end
            or abs(time - last) > _LONGEST_PAUSE
            or given.target.driver != first.input.target.driver
            or record.autotune_version != first.autotune_version
        ):
            if first:
                yield first, own
            following = bisect_right(starts, time)
            first, own, end = record, defaultdict(list), min([time + _LONGEST_NIGHT, *starts[following:][:1]])
        own[given.workload].append(record)
        last = time
    if first:
        yield first, own


def _judged(workload: str, records: list[Record], hub: dict[str, _Published]) -> WorkloadOutcome:
    outcome, held = WorkloadOutcome(workload), hub.get(workload)
    timings = [each for each in records if each.result.confirmed]
    if held and not held.config and timings:
        held.config = _timed_alone(timings).config
    places = [at for at, each in enumerate(timings) if each.config == held.config] if held else []
    if held and places:
        outcome.before = held.seconds
        _check(outcome, held, timings, places)
        if outcome.verdict == "wrong":
            del hub[workload]
        if not outcome.after and (successor := next((each for each in timings[places[-1] :] if each.is_ok), None)):
            _publish(outcome, successor, hub)
    elif sound := [each for each in timings if each.is_ok]:
        outcome.verdict = "new"
        _publish(outcome, _timed_alone(sound), hub)
    elif not held and not any(each.is_ok for each in records):
        outcome.verdict, outcome.note = "failed", _cause(records[0])
    if outcome.after and len(timings) >= 4:
        _retrace_challenges(outcome, timings, hub)
    return outcome


def _timed_alone(timings: list[Record]) -> Record:
    """Finalists differ from each other, so with no rounds it is the first config that comes again."""
    if any(each.result.round for each in timings):
        return next((each for each in timings if not each.result.round), timings[0])
    again = (each for at, each in enumerate(timings) if any(each.config == other.config for other in timings[:at]))
    return next(again, timings[-1] if timings[0].is_ok else timings[0])


def _cause(record: Record) -> str:
    return f"{record.result.status}: {record.result.message or 'no message'}"


def _publish(outcome: WorkloadOutcome, record: Record, hub: dict[str, _Published]) -> None:
    hub[outcome.workload] = _Published(record.config, record.seconds)
    outcome.after, outcome.is_replaced = record.seconds, outcome.before is not None


def _check(outcome: WorkloadOutcome, held: _Published, timings: list[Record], places: list[int]) -> None:
    """`places` are those of the published config's timings."""
    now, slower_before, held.slower_seconds = timings[places[-1]], held.slower_seconds, 0.0
    for at in places:
        if timings[at].result.status == "wrong_result":
            outcome.verdict, outcome.note = "wrong", _cause(timings[at])
            return
    if not now.is_ok:
        outcome.verdict, outcome.note = "broken", _cause(now)
        return
    outcome.verdict, outcome.after = "kept", (seconds := now.seconds)
    if seconds * LEAST_SLOWDOWN < held.seconds:
        held.seconds = seconds
    elif seconds > LEAST_SLOWDOWN * held.seconds and quartiles(now)[0] > LEAST_SLOWDOWN * held.seconds:
        if any(last - at == SLOW_TIMINGS - 1 for at, last in zip(places, places[SLOW_TIMINGS - 1 :], strict=False)):
            outcome.verdict, outcome.note = "slower", f"{seconds / held.seconds:.2f}x its time"
            held.slower_seconds = seconds
        elif seconds < LEAST_SLOWDOWN * slower_before:  # no longer doubted, so it was accepted
            held.seconds = seconds
        else:
            outcome.verdict = "busy"


def _retrace_challenges(outcome: WorkloadOutcome, timings: list[Record], hub: dict[str, _Published]) -> None:
    standing = hub[outcome.workload].config
    checked = next((at for at, each in enumerate(timings) if not each.result.round), len(timings))
    for at in range(checked, len(timings) - 3):
        if timings[at + 1].config != standing:
            continue
        first, defence, second_defence, second, *later = timings[at : at + 5]
        if first.result.round:
            second, second_defence = second_defence, second
            if not first.result.round == defence.result.round != second.result.round == second_defence.result.round:
                continue
        elif later and later[0].config == standing:  # only the end of the finals, the check and one comparison
            continue
        if not first.config == second.config != second_defence.config == standing:
            continue
        pairs = (first, defence), (second, second_defence)
        if all(challenger.is_ok and held.is_ok and beats(challenger, held) for challenger, held in pairs):
            _publish(outcome, second, hub)
            standing = second.config
            if outcome.verdict not in (*REGRESSIONS, "new"):
                outcome.verdict = "improved"
