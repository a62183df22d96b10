"""What a night came to. The JSON results are these classes' fields."""

from dataclasses import dataclass, field
from typing import Literal

# The worst first.
Verdict = Literal["wrong", "broken", "slower", "failed", "improved", "new", "busy", "kept", "not_reached"]
REGRESSIONS = ("wrong", "broken", "slower")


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


@dataclass
class JobOutcome:
    name: str
    status: Literal["done", "failed", "interrupted", "not_run"] = "not_run"
    device: str | None = None
    hub: str | None = None
    seconds: float = 0.0
    note: str = ""
    workloads: list[WorkloadOutcome] = field(default_factory=list)

    @property
    def needs_attention(self) -> bool:
        return self.status == "failed" or any(each.verdict in (*REGRESSIONS, "failed") for each in self.workloads)
