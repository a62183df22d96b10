"""The configs that serve a range between them. A size goes to the first point that is at least as large."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from autotune.dispatch.points import handovers, highest_point, reaches
from autotune.dispatch.records import from_logs
from autotune.execute.switch import switched
from autotune.logs.best import LogIndex
from autotune.operators.task import Task
from autotune.schedule.space import Candidate, Space
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import WorkloadError
from autotune.spec.program import Program
from autotune.spec.sizes import Sizes

_WORTH_COMPILING = 1.1  # times faster by the estimate, for one more untuned config


def _point(candidate: Candidate) -> Sizes:
    assert candidate.plan.point
    return candidate.plan.point


class Cover:
    def __init__(self, task: Task, winners: Sequence[Candidate]) -> None:
        """Each of the `winners` is planned at its point."""
        self.task, self.parts = task, handovers(winners, _point, lambda each: each.key)

    def serving(self, sizes: Sizes) -> Candidate | None:
        return next((each for each in self.parts if reaches(_point(each), sizes)), None)

    @property
    def is_whole(self) -> bool:
        return self.serving(highest_point(self.task)) is not None

    def program(self, for_views: bool = False) -> Program:
        """Beyond its points it launches nothing."""
        plans = {each.key: each.plan for each in self.parts}
        programs = {key: plan.for_views() if for_views else plan.unbound() for key, plan in plans.items()}
        return switched(self.task.ranges, [(_point(each), programs[each.key]) for each in self.parts])


@lru_cache(maxsize=256)
def logged_cover(task: Task, device: DeviceInfo, logs: tuple[LogIndex, ...]) -> Cover:
    points = dict.fromkeys(point for log in logs for point in log.points(task, device))
    return Cover(task, list(filter(None, (from_logs(Space(point, device), logs) for point in points))))


def logged_ranges(logs: Sequence[LogIndex]) -> Iterator[Task]:
    """Within a log the narrowest first, whose kernels know the most."""
    for log in logs:
        tasks = []
        for workload in log.ranges:
            with suppress(WorkloadError):
                tasks.append(Task.parse(workload))
        yield from sorted(tasks, key=lambda task: math.prod(highest_point(task).values()))


def fewest(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Of configs at descending points, those that promise enough over the last one kept.

    They keep to one packing, since each would be another copy of the weights.
    """
    kept = list(candidates[:1])
    for each in candidates[1:]:
        if kept[-1].plan.at(_point(each)).estimated_seconds > _WORTH_COMPILING * each.plan.estimated_seconds:
            packings = {part.plan.unbound().prepare for part in (*kept, each)} - {()}
            kept += [each] * (len(packings) <= 1)
    return kept
