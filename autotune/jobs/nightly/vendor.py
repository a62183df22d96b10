"""Times the published kernels beside the vendor libraries, in the time that tuning has left."""

import time
from collections.abc import Mapping

from autotune.jobs.bench import bench, bench_remotely
from autotune.jobs.nightly.outcomes import WorkloadOutcome
from autotune.jobs.nightly.stores import Hub
from autotune.jobs.peer import has_peers
from autotune.language.task import Task
from autotune.logs.best import LogIndex
from autotune.measure.protocol import Measurer
from autotune.measure.remote.measurer import RemoteMeasurer
from autotune.runtime.targets import resolve

_FIRST_SECONDS = 12  # allowed for one workload, libraries' start included, until one has been seen to take longer
_LARGEST_SHARE = 0.25


def time_to_set_aside(budget: float, workloads: int) -> float:
    seconds = min(_LARGEST_SHARE * budget, _FIRST_SECONDS * (workloads + 1))
    return seconds if seconds >= _FIRST_SECONDS else 0


def time_vendors(
    outcomes: Mapping[Task, WorkloadOutcome], hub: Hub, measurer: Measurer, target: str | None, end: float
) -> str:
    """Fills in the outcomes, and returns a note if some were left out."""
    logs, needed = LogIndex(hub.entries), float(_FIRST_SECONDS)
    waiting = [task for task, outcome in outcomes.items() if outcome.after and has_peers(task)]
    waiting.sort(key=lambda task: outcomes[task].verdict == "kept")  # what changed comes first
    for done, task in enumerate(waiting):
        start, outcome = time.monotonic(), outcomes[task]
        if start + needed > end:
            return f"no time was left to time the vendor library on {len(waiting) - done} workloads"
        try:
            if isinstance(measurer, RemoteMeasurer):
                row = bench_remotely(task, measurer, logs)
            else:
                row = bench(task, resolve(target), logs)
            outcome.vendor, outcome.vendor_seconds, outcome.relative_speed = row.peer, row.peer_seconds, row.ratio
        except Exception as error:  # another library's fault says nothing about what was published
            outcome.note = "; ".join(filter(None, (outcome.note, f"no vendor time: {error}")))
        needed = max(needed, time.monotonic() - start)
    return ""
