"""A series as a small chart and as lines of numbers. A page may have 200,000 nights of workloads, so bytes count."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from autotune.jobs.nightly.outcomes import BAD_NEWS
from autotune.jobs.report.trends import JobTrend, Series, Trend
from autotune.spec.durations import format_seconds

_HEIGHT = 99
_LEAST_SPAN = math.log(1.5)  # so that noise looks flat
_SIGNS = {"wrong": "\N{MULTIPLICATION SIGN}", "broken": "\N{MULTIPLICATION SIGN}", "failed": "\N{MULTIPLICATION SIGN}"}
_SIGNS |= {"slower": "▲", "improved": "▽", "busy": "○"}
_SIGN_PLACES = 30  # across a chart: more would overlap on a phone
_MOST_NOTES, _LONGEST_NOTE = 8, 160  # in one list of nights
_NOTE_WIDTH = 36  # what a phone has room for


class Line(NamedTuple):
    """In a box that is `_HEIGHT` high, with night i at x = i. The scale is logarithmic."""

    path: str
    end: str  # the path of its last point
    last: float
    bottom: float
    top: float
    one: int | None  # the height of 1, if that is in the box


def line(series: Series) -> Line | None:
    nights = np.flatnonzero(~np.isnan(series))
    if not len(nights):
        return None
    logs = np.log(series[nights])
    span = max(float(np.ptp(logs)), _LEAST_SPAN)
    top = (logs.min() + logs.max() + span) / 2
    heights = np.rint((top - logs) / span * _HEIGHT).astype(int)
    steps = "".join(f" {x} {y}" for x, y in zip(np.diff(nights).tolist(), np.diff(heights).tolist(), strict=True))
    path = f"m{nights[0]} {heights[0]}{steps}".replace(" -", "-")
    one = round(top / span * _HEIGHT) if 0 <= top <= span else None
    return Line(path, f"M{nights[-1]} {heights[-1]}h0", series[nights[-1]], math.exp(top - span), math.exp(top), one)


def place(night: int, nights: int) -> str:
    return f"{100 * (night + 0.5) / nights:.3g}%"


def signs(verdicts: Sequence[str | None]) -> dict[str, list[str]]:
    """The places of each sign, at the first of several nights alike. Of those that would overlap, the worst stands."""
    order, room = list(_SIGNS), len(verdicts) / _SIGN_PLACES
    firsts = [
        (order.index(verdict), -night)
        for night, (before, verdict) in enumerate(pairwise([None, *verdicts]))
        if verdict in _SIGNS and (verdict != before or room <= 1)
    ]
    taken: set[int] = set()
    places: dict[str, list[str]] = {}
    for rank, back in sorted(firsts):
        if -back not in taken:
            taken.update(range(-back - int(room), -back + int(room) + 1))
            places.setdefault(_SIGNS[order[rank]], []).append(place(-back, len(verdicts)))
    return places


def bars(counts: Sequence[int]) -> str:
    """A path that shades each night as high as its count."""
    path, night, most = "", 0, max(counts)
    for count, alike in groupby(counts):
        length = len(list(alike))
        if count:
            path += f"M{night} {_HEIGHT}v-{math.ceil(_HEIGHT * count / most)}h{length}V{_HEIGHT}"
        night += length
    return path


def bad_nights(trend: Trend) -> list[int]:
    return [verdict in BAD_NEWS for verdict in trend.verdicts]


def bad_workloads(job: JobTrend) -> list[int]:
    return [sum(counts.get(verdict, 0) for verdict in BAD_NEWS) for counts in job.counts]


def statuses(job: JobTrend) -> list[str]:
    return [run.outcome.status for run in job.runs]


def ticks(job: JobTrend) -> list[int]:
    return sorted({round(step * (len(job.runs) - 1) / 2) for step in range(3)})


def day(night: int, job: JobTrend) -> str:
    return job.runs[night].start.date().isoformat()


@lru_cache(maxsize=1)
def _margins(job: JobTrend) -> list[tuple[int, str, str]]:
    """For each night: its year, and what stands before and after its numbers."""
    per_day = Counter(run.start.date() for run in job.runs)
    changes = {each.night: f" [{each.number}]" for each in job.changes}
    return [
        (
            run.start.year,
            f"{run.start:%m-%d}",
            "*" * run.is_recovered
            + f" at {run.start:%H:%M}" * (per_day[run.start.date()] > 1)
            + changes.get(night, ""),
        )
        for night, run in enumerate(job.runs)
    ]


def _listed(job: JobTrend, nights: Iterable[tuple[int, str, str]]) -> str:
    """From each night's numbers and note, the latest first. Only the latest few notes are given."""
    lines, margins, latest_year, notes = [], _margins(job), 0, _MOST_NOTES
    for night, numbers, note in nights:
        year, before, after = margins[night]
        if year != latest_year:
            lines.append(str(latest_year := year))
        lines.append(f"{before} {numbers}{after}")
        if note and (notes := notes - 1) >= 0:
            lines += (f"      {each}" for each in textwrap.wrap(brief(note), _NOTE_WIDTH))
    return "\n".join(lines)


def brief(note: str) -> str:
    words = " ".join(note.split())
    return words[:_LONGEST_NOTE] + "..." * (len(words) > _LONGEST_NOTE)


def workload_numbers(trend: Trend, job: JobTrend) -> str:
    nights, shown = [], None
    for night, each in reversed(list(enumerate(trend.outcomes))):
        if each:
            time = format_seconds(each.after) if each.after else "-"
            ratio = f"{each.relative_speed:.2f}" if each.relative_speed else "-"
            verdict = each.verdict.replace("_", " ") + ", replaced" * (each.is_replaced and each.verdict in BAD_NEWS)
            # Of nights with one verdict, the last speaks for all.
            is_told = each.verdict == "busy" or (each.verdict, bool(each.note)) == shown
            nights.append((night, f"{time:>8} {ratio:>4} {verdict}", "" if is_told else each.note))
            shown = each.verdict, bool(each.note)
    return _listed(job, nights)


def spell_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in counts.items())


def job_numbers(job: JobTrend) -> str:
    nights = []
    for night, run in reversed(list(enumerate(job.runs))):
        time, ratio = ("-" if math.isnan(each[night]) else f"{each[night]:.3f}" for each in (job.seconds, job.ratios))
        status = "" if run.outcome.status == "done" else f"job {run.outcome.status.replace('_', ' ')}"
        verdicts = "; ".join(filter(None, (status, spell_counts(job.counts[night]))))
        nights.append((night, f"{time:>5} {ratio:>5} {verdicts}", run.outcome.note if status else ""))
    return _listed(job, nights)


_CHARTS = (line, place, signs, bars, bad_nights, bad_workloads, statuses, ticks)
_TEXTS = (day, brief, spell_counts, workload_numbers, job_numbers)
FILTERS: dict[str, Any] = {each.__name__: each for each in (*_CHARTS, *_TEXTS)}
