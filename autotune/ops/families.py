"""Calls that differ only in their sizes. Once those have changed a few times, one range's kernels serve them all."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from operator import contains
from typing import NamedTuple

from autotune.dispatch.choice import choose, choose_cover
from autotune.dispatch.cover import logged_cover, logged_ranges
from autotune.dispatch.scope import logs_for_calls, scopes
from autotune.execute.executor import Executor, executor_for
from autotune.logs.best import LogIndex
from autotune.logs.hub import shipped_logs
from autotune.operators.task import Task
from autotune.runtime.base import Device
from autotune.spec.errors import NoKernelError, WorkloadError
from autotune.spec.integers import power_of_two_in
from autotune.spec.program import Program
from autotune.spec.sizes import Sizes, between, highest, values_of

_FIXED_SIZES = 3  # that get kernels of their own
_ALIGNED = {"batch_matmul": ("n", "k")}  # keys whose factors keep the accesses wide

TaskAt = Callable[[Mapping[str, object]], Task]  # takes a value or a range for each key that may vary


class Bounds(NamedTuple):
    """What a caller knows beforehand of a size that will change."""

    low: int
    high: int | None
    likely: int  # a size to leave room for, where there is no `high`


class _Range(NamedTuple):
    task: Task
    values: dict[str, range]  # of all the keys that may vary

    def holds(self, sizes: Sizes) -> bool:
        return all(map(contains, self.values.values(), map(sizes.__getitem__, self.values)))


class Family:
    """With `bounds` for some keys it goes to a range at once, and only a user's record of a size compiles anew."""

    def __init__(
        self,
        task_at: TaskAt,
        first: Sizes,
        device: Device,
        target: str,
        bounds: Mapping[str, Bounds] | None = None,
        for_views: bool = False,
    ) -> None:
        self._task_at, self._device, self._target, self._bounds = task_at, device, target, bounds or {}
        self._logs, self._for_views = logs_for_calls(), for_views
        self._exact_logs = self._logs if bounds else (*self._logs, shipped_logs(device.info))
        self._is_strict, self._seen, self._op = scopes()[0].strict, list[Sizes](), task_at(first).op
        self._executors: dict[Task, Executor] = {}
        self._untuned: list[_Range] = []
        self._tuned: list[_Range] = []
        for each in (each for each in logged_ranges(self._logs) if each.op == self._op):
            with suppress(WorkloadError):
                is_ours = task_at({name: each.values[name] for name in first}) == each
                if is_ours and logged_cover(each, device.info, self._logs).is_whole:
                    self._tuned.append(_range(each, first))

    def executor(self, sizes: Sizes, layout: Sizes | None = None) -> Executor:
        """A family `for_views` needs their `layout`."""
        whole = self._serving(sizes)
        if whole:
            return self._executor_of(whole).at({**sizes, **layout} if layout else sizes)
        plan = choose(self._task_at(sizes), self._device.info, self._target)[1].plan
        executor = executor_for(self._device, plan.for_views() if self._for_views else plan.program())
        return executor.at(layout) if layout else executor

    def serving(self, sizes: Sizes) -> Task:
        """The range that runs them, or else their own task."""
        return self._serving(sizes) or self._task_at(sizes)

    def program(self, serving: Task) -> Program:
        """For a caller that links it with others."""
        if serving.ranges:
            return choose_cover(serving, self._device.info, self._target)[1].program(self._for_views)
        return choose(serving, self._device.info, self._target)[1].plan.program(self._for_views)

    def _serving(self, sizes: Sizes) -> Task | None:
        """The range that runs them, if any."""
        for found in self._tuned:
            if found.holds(sizes):
                return self._unless_exact(found.task, sizes, self._logs)
        for found in self._untuned:
            if found.holds(sizes):
                return self._unless_exact(found.task, sizes, self._exact_logs)
        return wider.task if (wider := self._widened(sizes)) else None

    def _unless_exact(self, whole: Task, sizes: Sizes, logs: tuple[LogIndex, ...]) -> Task | None:
        workload = whole.spelled_at(sizes)
        for log in logs:
            if workload in log and log.entries(Task.parse(workload), self._device.info):
                return None
        return whole

    def range_of(self, sizes: Sizes) -> Task | None:
        """The one to tune for them. It may not be running, where they have a record of their own."""
        found = next((each.task for each in self._tuned + self._untuned if each.holds(sizes)), None)
        return found or (self._task_at({**sizes, **self._within_bounds(sizes)}) if self._bounds else None)

    def _executor_of(self, whole: Task) -> Executor:
        if whole not in self._executors:
            _, cover = choose_cover(whole, self._device.info, self._target)
            self._executors[whole] = executor_for(self._device, cover.program(self._for_views))
        return self._executors[whole]

    def _widened(self, sizes: Sizes) -> _Range | None:
        """A range with room to spare around all the untuned sizes so far, once there are enough of them."""
        task, info = self._task_at(sizes), self._device.info
        if self._is_strict or any(log.entries(task, info) for log in self._exact_logs):
            return None
        self._seen += [sizes] * (sizes not in self._seen)
        for ranges in [self._within_bounds(sizes)] if self._bounds else self._guesses():
            with suppress(WorkloadError, NoKernelError):
                self._executor_of(whole := self._task_at({**sizes, **ranges}))
                self._untuned.insert(0, _range(whole, sizes))
                return self._untuned[0]
        return None

    def _guesses(self) -> Iterator[Sizes]:
        changed = {name: own for name in self._seen[0] if len(own := {each[name] for each in self._seen}) > 1}
        for is_from_one in (True, False) * (len(self._seen) > _FIXED_SIZES):  # an image must hold its window
            yield {name: self._around(name, own, len(changed), is_from_one) for name, own in changed.items()}

    def _within_bounds(self, sizes: Sizes) -> Sizes:
        ranges = {}
        for name, (low, high, likely) in self._bounds.items():
            seen = {each[name] for each in (*self._seen, sizes)}
            high = high or highest(self._around(name, {likely, *seen}, len(self._bounds), True))
            ranges[name] = between(name, min(low, *seen), max(high, *seen))
        return ranges

    def _around(self, name: str, values: set[int], count: int, is_from_one: bool) -> int:
        unit = power_of_two_in(math.gcd(*values), 8) if name in _ALIGNED.get(self._op, ()) else 1
        high, step = (4096, 16) if count == 1 and name == "m" else (64, 4)
        while high < 2 * max(values):
            high *= step
        return between(name, unit if is_from_one else min(values), high, unit)


def _range(task: Task, sizes: Sizes) -> _Range:
    return _Range(task, {name: values_of(task.values[name]) for name in sizes})
