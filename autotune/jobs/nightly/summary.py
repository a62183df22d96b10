"""A night's results, as JSON and as Markdown for a pull-request comment."""

import json
import re
from collections import Counter
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from autotune.jobs.nightly.outcomes import BAD_NEWS, VERDICTS, JobOutcome, WorkloadOutcome
from autotune.spec.durations import format_seconds

MOST_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_LONGEST_TEXT = 300
_COLUMNS = ("workload", "result", "before", "after", "vendor", "relative speed", "ours beside it")


@dataclass
class Night:
    started: str
    jobs: list[JobOutcome]
    is_finished: bool = False
    autotune_version: str = ""
    run: str = ""  # tells apart runs that start in one second, and sorts them

    @property
    def start(self) -> datetime:
        given = datetime.fromisoformat(self.started)
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def as_markdown(self) -> str:
        """Where all rows would not fit in a comment, the least eventful are left out."""
        rows = {id(each): _row(each) for job in self.jobs for each in job.workloads}
        room = MOST_CHARACTERS - sum(len(_heading(job)) + 200 for job in self.jobs)
        for each in sorted((each for job in self.jobs for each in job.workloads), key=_rank):
            if (room := room - len(rows[id(each)]) - 1) < 0:
                del rows[id(each)]
        lines = [f"## Nightly tuning, {self.started}{'' if self.is_finished else ' (not finished)'}"]
        has_vendor = any(each.relative_speed for job in self.jobs for each in job.workloads)
        columns = _COLUMNS if has_vendor else _COLUMNS[:-1]
        head = [f"| {' | '.join(columns)} |", f"|---|---|{'--:|' * (len(columns) - 2)}"]
        for job in self.jobs:
            shown = [rows[id(each)] for each in sorted(job.workloads, key=_rank) if id(each) in rows]
            lines += ["", _heading(job), *(["", *head, *shown] if shown else [])]
            if left_out := len(job.workloads) - len(shown):
                lines += ["", f"{left_out} more rows are in nightly.json."]
        if any(each.points for job in self.jobs for each in job.workloads):
            lines += ["", "A range's times are geometric means over its sizes."]
        if has_vendor:
            lines += [
                "",
                "Relative speed is the vendor library's time over ours, side by side: above 1, ours is faster.",
            ]
        return "\n".join(lines) + "\n"


def _rank(outcome: WorkloadOutcome) -> int:
    return VERDICTS.index(outcome.verdict)


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    words = " ".join(text.replace("`", "'").split())
    return f"`{words[:_LONGEST_TEXT]}{'...' * (len(words) > _LONGEST_TEXT)}`"


def _cell(text: str) -> str:
    """A bar ends a cell even inside a code span."""
    return re.sub(r"\\*\|", r"\\|", _code(text))


def _heading(job: JobOutcome) -> str:
    verdicts = Counter(each.verdict for each in sorted(job.workloads, key=_rank))
    counts = ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in verdicts.items())
    trials = sum(each.trials for each in job.workloads)
    sentences = [
        "" if job.status == "done" else f"**{job.status.replace('_', ' ').capitalize()}.**",
        counts and f"{counts}, after {trials} trials in {job.seconds:.0f} s.",
        job.note and _code(job.note),
    ]
    where = f" on {_code(job.device)}" if job.device else ""
    return f"### {_code(job.name)}{where}\n\n{' '.join(filter(None, sentences))}"


def _row(outcome: WorkloadOutcome) -> str:
    result, before = outcome.verdict.replace("_", " "), outcome.before
    if outcome.verdict in BAD_NEWS:
        result = f"**{result}**{', replaced' * outcome.is_replaced}"
    elif outcome.verdict == "improved" and outcome.standing and outcome.after:
        result += f" {outcome.standing / outcome.after:.2f}x"
        before = outcome.standing  # the published time is of another night
    times = [format_seconds(each) if each else "-" for each in (before, outcome.after, outcome.vendor_seconds)]
    cells = [
        _cell(outcome.workload),
        f"{result}: {_cell(outcome.note)}" if outcome.note else result,
        *times[:2],
        f"{times[2]} {_cell(outcome.vendor)}" if outcome.vendor else "-",
        f"{outcome.relative_speed:.2f}" if outcome.relative_speed else "-",
    ]
    if outcome.relative_speed and outcome.vendor_seconds:
        cells.append(format_seconds(outcome.vendor_seconds / outcome.relative_speed))
    return f"| {' | '.join(cells)} |"
