"""Times the tuned config, the fallback, the default one and the vendor libraries, here or on a server."""

import warnings
from dataclasses import dataclass, field

from autotune.jobs.peer import has_peers
from autotune.jobs.side_by_side import time_side_by_side
from autotune.language.task import Task
from autotune.logs.best import LogIndex
from autotune.measure.remote.measurer import RemoteMeasurer
from autotune.measure.remote.wire import PeerTime
from autotune.ops.dispatch import fallback, from_logs
from autotune.runtime.targets import Target, describe
from autotune.schedule.space import Space
from autotune.search.problems import random_problem
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneWarning, NoKernelError
from autotune.spec.program import Program


@dataclass
class Row:
    """Times are in seconds. `ratio` is the fastest vendor peer's time over ours: tuned, or else fallback."""

    workload: str
    schedule: str
    tuned: float | None
    fallback: float  # what runs with no log of one's own
    default: float | None
    without_dependent_launch: float | None
    peer: str | None
    peer_seconds: float | None
    ratio: float | None
    others: dict[str, float] = field(default_factory=dict)


def bench(task: Task, target: Target, logs: LogIndex, with_torch_compile: bool = False) -> Row:
    schedule, programs = _contenders(task, describe(target), logs)
    problem = random_problem(task.definition, seed=1)
    return row_of(task, schedule, *time_side_by_side(task, target, problem, programs, with_torch_compile))


def bench_remotely(task: Task, measurer: RemoteMeasurer, logs: LogIndex) -> Row:
    schedule, programs = _contenders(task, measurer.device, logs)
    problem = random_problem(task.definition, seed=1)
    try:
        reply = measurer.compare_with_peers(problem, list(programs.values()), str(task) if has_peers(task) else "")
    finally:
        measurer.forget(problem)
    results = dict(zip(programs, reply.measurements, strict=True))
    for name, result in results.items():
        if result.status != "ok":
            raise NoKernelError(f"the {name} config of {task} ends in {result.status}: {result.message}")
    if reply.note:
        warnings.warn(f"no vendor time for {task}: {reply.note}", AutotuneWarning, stacklevel=2)
    return row_of(task, schedule, {name: result.median for name, result in results.items()}, reply.peers)


def _contenders(task: Task, device: DeviceInfo, logs: LogIndex) -> tuple[str, dict[str, Program]]:
    """The name of the schedule that would run, and our programs to time."""
    space = Space(task, device)
    tuned = from_logs(space, (logs,))
    untuned = fallback(space, () if tuned else (logs,)).candidate
    ours, contenders = tuned or untuned, {"default": space.default, "tuned": tuned}
    contenders |= {"fallback": untuned} if untuned.key != space.default.key else {}
    programs = {name: candidate.plan.program() for name, candidate in contenders.items() if candidate}
    if device.has_dependent_launch:
        programs["serial"] = ours.plan.program().without_dependent_launch()
    return ours.schedule.name, programs


def row_of(workload: object, schedule: str, times: dict[str, float], peers: list[PeerTime]) -> Row:
    untuned = times.get("fallback") or times["default"]
    fastest = min((peer for peer in peers if peer.is_vendor), key=lambda peer: peer.seconds, default=None)
    return Row(
        workload=str(workload),
        schedule=schedule,
        tuned=times.get("tuned"),
        fallback=untuned,
        default=times.get("default"),
        without_dependent_launch=times.get("serial"),
        peer=fastest.name if fastest else None,
        peer_seconds=fastest.seconds if fastest else None,
        ratio=fastest.seconds / times.get("tuned", untuned) if fastest else None,
        others={peer.name: peer.seconds for peer in peers if not peer.is_vendor},
    )
