"""What a night came to. The JSON results are these classes' fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Literal, get_args

from autotune.operators.task import spell_point

# The worst first.
Verdict = Literal["wrong", "broken", "slower", "failed", "improved", "new", "busy", "kept", "not_reached"]
VERDICTS = get_args(Verdict)
REGRESSIONS = ("wrong", "broken", "slower")
BAD_NEWS = (*REGRESSIONS, "failed")


@dataclass
class WorkloadOutcome:
    """Times are in seconds."""

    workload: str
    verdict: Verdict = "not_reached"
    before: float | None = None  # as published when the job began
    standing: float | None = None  # that config, timed again
    after: float | None = None  # the config that is published now, timed in this run
    schedule: str | None = None
    is_replaced: bool = False
    trials: int = 0
    vendor: str | None = None
    vendor_seconds: float | None = None
    relative_speed: float | None = None  # the vendor's time over ours, side by side
    note: str = ""
    at: dict[str, int] = field(default_factory=dict)  # of one of a range's `points`
    points: list["WorkloadOutcome"] = field(default_factory=list)

    def sum_up(self) -> None:
        """A range has the worst result of its points, and the geometric means of their times."""
        worst = min(self.points, key=lambda each: VERDICTS.index(each.verdict))
        alike = [each for each in self.points if each.verdict == worst.verdict]
        self.verdict, self.note = worst.verdict, ""
        if worst.note or len(alike) < len(self.points):
            where = f"at {len(alike)} of {len(self.points)} points, as at {spell_point(worst.at)}"
            self.note = ": ".join(filter(None, (where, worst.note)))
        if worst.verdict != "not_reached" and (left := sum(each.verdict == "not_reached" for each in self.points)):
            self.note += f"; {left} not reached"
        # So that the means are of the same points, and their ratio means something.
        timed = [each for each in self.points if each.after]
        compared = [each for each in timed if each.standing] or timed
        self.before = mean([each.before for each in compared or self.points])
        self.standing, self.after = mean([each.standing for each in compared]), mean([each.after for each in compared])
        self.schedule = self.points[-1].schedule
        self.is_replaced = any(each.is_replaced for each in self.points)


def mean(values: Sequence[float | None]) -> float | None:
    known = list(filter(None, values))
    return geometric_mean(known) if len(known) > 1 else next(iter(known), None)


@dataclass
class JobOutcome:
    name: str
    status: Literal["done", "failed", "interrupted", "not_run"] = "not_run"
    device: str | None = None
    hub: str | None = None
    seconds: float = 0.0
    note: str = ""
    workloads: list[WorkloadOutcome] = field(default_factory=list)
    driver: str = ""

    @property
    def log(self) -> str:
        """The name of its device model's file, in the hub and in the history alike."""
        return Path(self.hub or "").name

    @property
    def needs_attention(self) -> bool:
        return self.status == "failed" or any(each.verdict in BAD_NEWS for each in self.workloads)
