"""Times the published kernels beside the vendor libraries, in the time that tuning has left."""

import time
from collections.abc import Mapping

from autotune.jobs.bench import bench, timed_points
from autotune.jobs.nightly.outcomes import WorkloadOutcome, mean
from autotune.jobs.nightly.stores import Hub
from autotune.jobs.peer import has_peers
from autotune.logs.best import LogIndex
from autotune.measure.protocol import Measurer
from autotune.measure.remote.measurer import RemoteMeasurer
from autotune.operators.task import Task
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
    waiting = [task for task, outcome in outcomes.items() if outcome.after and has_peers(task) and not task.point]
    waiting.sort(key=lambda task: outcomes[task].verdict == "kept")  # what changed comes first
    for done, task in enumerate(waiting):
        outcome, rows = outcomes[task], []
        for point in timed_points(task):
            if (start := time.monotonic()) + needed > end:
                return f"no time was left to time the vendor library on {len(waiting) - done} workloads"
            try:
                rows.append(bench(point, measurer if isinstance(measurer, RemoteMeasurer) else resolve(target), logs))
            except Exception as error:  # another library's fault says nothing about what was published
                outcome.note = "; ".join(filter(None, (outcome.note, f"no vendor time: {error}")))
                break
            finally:
                needed = max(needed, time.monotonic() - start)
        else:
            outcome.vendor = ", ".join(dict.fromkeys(row.peer for row in rows if row.peer)) or None
            outcome.vendor_seconds = mean([row.peer_seconds for row in rows])
            outcome.relative_speed = mean([row.ratio for row in rows])
    return ""
