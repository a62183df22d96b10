"""Checks a range's configs at the ragged sizes that they would serve, each once in a night."""

from collections.abc import Callable
from dataclasses import replace

from autotune.dispatch.points import ragged, reaches
from autotune.jobs.nightly.control import Compare
from autotune.measure.protocol import Measurement, Problem
from autotune.operators.task import Task, spell_point
from autotune.schedule.space import Candidate


class RaggedCheck:
    def __init__(self, task: Task, compare: Compare, problem_at: Callable[[Task], Problem]) -> None:
        self._points, self._compare, self._problem_at = list(map(task.pointed, ragged(task))), compare, problem_at
        self.problems: dict[Task, Problem] = {}
        self._results: dict[tuple[object, Task], Measurement] = {}

    def failure(self, candidate: Candidate) -> Measurement | None:
        """At a size up to the candidate's point."""
        for point in self._points:
            if not reaches(candidate.plan.point or {}, sizes := point.point or {}):
                continue
            if (candidate.key, point) not in self._results:
                problem = self.problems[point] = self.problems.get(point) or self._problem_at(point)
                [self._results[candidate.key, point]] = self._compare(problem, [candidate.plan.unbound().at(sizes)])
            if (result := self._results[candidate.key, point]).status != "ok":
                return replace(result, message=f"at {spell_point(sizes)}: {result.message}")
        return None
