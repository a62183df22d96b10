"""Measures at sizes of a range, and checks its configs between the points where they were timed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from autotune.dispatch.points import highest_point, ragged, reaches, smaller
from autotune.measure.protocol import Measurement, Problem
from autotune.operators.task import Task, spell_point
from autotune.schedule.space import Candidate
from autotune.search.round import Shared
from autotune.spec.errors import DeviceMemoryError
from autotune.spec.sizes import Sizes

_CHECK_SECONDS = 0.2  # by the estimate: a config for small sizes may be too slow to try at the highest
_SHORTAGES = (DeviceMemoryError, MemoryError)


class Job(NamedTuple):
    point: Task
    futures: int  # that `submit` returns
    submit: Callable[[Problem], list[Future[Any]]]
    take: Callable[[list[Any]], None]  # each future's result, or the error where memory ran short


def measure(shared: Shared, jobs: Iterable[Job]) -> None:
    """One problem is made while the last is measured, unless that would disturb it."""
    begun = deque[tuple[Job, Problem, list[Future[Any]]]]()

    def outcome(future: Future[Any]) -> Any:
        return error if isinstance(error := future.exception(), _SHORTAGES) else future.result()

    def finish() -> None:
        job, problem, futures = begun.popleft()
        job.take(list(map(outcome, futures)))
        shared.measurer.forget(problem)

    for job in jobs:
        try:
            begun.append((job, problem := shared.problem(job.point), job.submit(problem)))
        except _SHORTAGES as error:
            job.take([error] * job.futures)
        if len(begun) > (not shared.measurer.shares_host):
            finish()
    while begun:
        finish()


class _Miss(NamedTuple):
    config: Candidate
    sizes: Sizes
    cause: str


class RangeCheck:
    """At both ends and at ragged sizes. Where memory is short, the largest ragged sizes that fit stand in."""

    def __init__(self, task: Task, shared: Shared) -> None:
        self._task, self._shared = task, shared
        self.failures: dict[object, Measurement] = {}
        self.unchecked: dict[object, str] = {}  # the configs that not even the lowest sizes fit, and why

    def run(self, configs: Sequence[Candidate]) -> None:
        """Each is planned at the highest point that it serves."""
        misses = self._try(
            (each, sizes)
            for sizes in (*ragged(self._task), highest_point(self._task))
            for each in configs
            if reaches(each.plan.point or {}, sizes) or each.at(sizes).plan.estimated_seconds < _CHECK_SECONDS
        )
        # Once more, since a shortage may pass: another program's memory, or a worker that was killed.
        misses = self._try((each.config, each.sizes) for each in misses)
        for sizes in {spell_point(each.sizes): each.sizes for each in misses}.values():
            self._step_down([each for each in misses if each.sizes == sizes])

    def _step_down(self, misses: list[_Miss]) -> None:
        """All are at the same sizes, and go down together so that they share each reference."""
        _, sizes, cause = misses[0]
        missed = spell_point(sizes)
        while configs := [each.config for each in misses if each.config.key not in {*self.failures, *self.unchecked}]:
            if (lower := smaller(self._task, sizes)) == sizes:
                self.unchecked |= {each.config.key: each.cause for each in misses}
                return
            sizes, misses = lower, self._try((each, lower) for each in configs)
            if len(misses) < len(configs):
                message = f"a config of {self._task} was checked at {spell_point(sizes)} in place of {missed}: {cause}"
                self._shared.journal.warn_once(message, message)

    def _try(self, pairs: Iterable[tuple[Candidate, Sizes]]) -> list[_Miss]:
        """Returns those for which memory was short."""
        shared, misses, by_point = self._shared, list[_Miss](), defaultdict[Task, list[Candidate]](list)
        for each, sizes in pairs:
            by_point[self._task.pointed(sizes)].append(each)

        def job(point: Task, configs: list[Candidate]) -> Job:
            sizes = point.point or {}

            def submit(problem: Problem) -> list[Future[Measurement]]:
                return shared.measurer.submit(problem, shared.programs([each.at(sizes) for each in configs]))

            def take(results: list[Measurement | Exception]) -> None:
                for each, result in zip(configs, results, strict=True):
                    if isinstance(result, Exception):
                        misses.append(_Miss(each, sizes, str(result) or "out of memory"))
                    elif result.status != "ok":
                        self.failures[each.key] = replace(result, message=f"at {spell_point(sizes)}: {result.message}")

            return Job(point, len(configs), submit, take)

        measure(shared, (job(*pair) for pair in by_point.items()))
        return misses
