"""Times the tuned config, the fallback, the default one and the vendor libraries, here or on a server."""

import warnings
from dataclasses import dataclass, field, replace
from functools import lru_cache

from autotune.dispatch.choice import completed, fallback, logged
from autotune.dispatch.cover import Cover, logged_cover
from autotune.dispatch.points import highest_point, order, ragged
from autotune.jobs.breakdown import KernelTime
from autotune.jobs.peer import has_peers
from autotune.jobs.side_by_side import time_side_by_side
from autotune.logs.best import LogIndex
from autotune.measure.remote.measurer import RemoteMeasurer
from autotune.measure.remote.wire import PeerTime
from autotune.operators.task import Task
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
    vendors: dict[str, float] = field(default_factory=dict)  # of which `peer` is the fastest
    at: dict[str, int] = field(default_factory=dict)  # in a range
    kernels: list[KernelTime] = field(default_factory=list)  # of a whole model


def timed_points(task: Task) -> list[Task]:
    """A range at its ends and at ragged sizes: the round ones that it was tuned at would flatter it."""
    if not task.ranges:
        return [task]
    return list(dict.fromkeys(map(task.pointed, sorted([*ragged(task), highest_point(task)], key=order))))


def bench(task: Task, where: Target | RemoteMeasurer, logs: LogIndex, with_torch_compile: bool = False) -> Row:
    """For a fixed task, or a point of a range."""
    device = describe(where) if isinstance(where, Target) else where.device
    schedule, programs = (_contenders_at_point if task.point else _contenders)(task, device, logs)
    if device.has_dependent_launch:
        ours = next(programs[name] for name in ("tuned", "fallback", "default") if name in programs)
        programs["serial"] = ours.without_dependent_launch()
    row = row_of(task, schedule, *_times(task.timed, where, programs, with_torch_compile))
    return replace(row, at=dict(task.point or {}))


def _times(
    task: Task, where: Target | RemoteMeasurer, programs: dict[str, Program], with_torch_compile: bool
) -> tuple[dict[str, float], list[PeerTime]]:
    problem = random_problem(task.definition, seed=1)
    if isinstance(where, Target):
        return time_side_by_side(task, where, problem, programs, with_torch_compile)
    try:
        reply = where.compare_with_peers(problem, list(programs.values()), str(task) if has_peers(task) else "")
    finally:
        where.forget(problem)
    results = dict(zip(programs, reply.measurements, strict=True))
    for name, result in results.items():
        if result.status != "ok":
            raise NoKernelError(f"the {name} config of {task} ends in {result.status}: {result.message}")
    if reply.note:
        warnings.warn(f"no vendor time for {task}: {reply.note}", AutotuneWarning, stacklevel=2)
    return {name: result.median for name, result in results.items()}, reply.peers


def _contenders(task: Task, device: DeviceInfo, logs: LogIndex) -> tuple[str, dict[str, Program]]:
    """The name of the schedule that would run, and our programs to time."""
    space = Space(task, device)
    tuned, _ = logged(space, (logs,)) or (None, None)
    untuned = fallback(space, () if tuned else (logs,)).candidate
    ours, contenders = tuned or untuned, {"default": space.default, "tuned": tuned}
    contenders |= {"fallback": untuned} if untuned.key != space.default.key else {}
    programs = {name: candidate.plan.program() for name, candidate in contenders.items() if candidate}
    return ours.schedule.name, programs


def _contenders_at_point(task: Task, device: DeviceInfo, logs: LogIndex) -> tuple[str, dict[str, Program]]:
    sizes = task.point or {}
    covers = _covers(task.whole, device, logs).items()
    serving = {name: own for name, cover in covers if (own := cover.serving(sizes))}
    programs = {name: each.plan.unbound().at(sizes) for name, each in serving.items()}
    return serving.get("tuned", serving["fallback"]).schedule.name, programs


@lru_cache(maxsize=1)
def _covers(task: Task, device: DeviceInfo, logs: LogIndex) -> dict[str, Cover]:
    tuned = logged_cover(task, device, (logs,))
    untuned, _ = completed(Cover(task, []), device, () if tuned.parts else (logs,))
    return {"tuned": tuned, "fallback": untuned}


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
        vendors={peer.name: peer.seconds for peer in peers if peer.is_vendor},
    )
