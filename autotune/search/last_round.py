"""What ends the tuning of a network. Each of its records is a comparison of its own, and so stands in the log."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import TypeVar

from autotune.measure.protocol import Measurement, Problem
from autotune.operators.task import Task
from autotune.schedule.space import Candidate
from autotune.search.options import Budget
from autotune.search.round import Shared
from autotune.search.task_search import TaskSearch
from autotune.spec.errors import DeviceError, DeviceMemoryError
from autotune.spec.program import Program

_TURNS = 3

_Item = TypeVar("_Item")

InPlace = Callable[[Mapping[Task, Sequence[Program]], Callable[[], bool]], Mapping[Task, int]]  # `Finals` on a target


def _in_time(items: Iterable[_Item], budget: Budget) -> Iterator[_Item]:
    """There may be thousands of tasks to set up."""
    return takewhile(lambda _: not budget.is_late, items)


class LastRound:
    def __init__(self, shared: Shared, search_of: Callable[[Task], TaskSearch]) -> None:
        self._shared, self._search_of, self._budget = shared, search_of, shared.budget

    def run(self, networks: Sequence[InPlace], tasks: Sequence[Task], rivals: Collection[Task]) -> None:
        """A join is chosen by its sides' times in the log, which must be of one moment. So no pick comes after them."""
        budget = self._budget.share(0.5) if rivals else self._budget
        for network in networks:
            self._pick_in_place(network, tasks, budget)
        winners = {task: best for task in _in_time(rivals, self._budget) if (best := self._search_of(task).winner)}
        self._confirm(winners, _TURNS)

    def _pick_in_place(self, network: InPlace, tasks: Iterable[Task], budget: Budget) -> None:
        searches = sorted(map(self._search_of, _in_time(tasks, budget)), key=lambda own: -own.count * own.best_seconds)
        finalists = {search.space.task: own for search in _in_time(searches, budget) if (own := search.contenders())}
        programs = {
            task: [each.plan.program(for_views=True) for each in finalists[task]]
            for task in _in_time(finalists, budget)
        }
        try:
            picks = network(programs, lambda: budget.is_late)
        except (DeviceError, MemoryError) as error:
            self._shared.journal.warn_once(network, f"the finalists were not compared within their network: {error}")
            return
        for task, place in picks.items():
            self._confirm({task: finalists[task][place]}, 1)

    def _confirm(self, configs: Mapping[Task, Candidate], turns: int) -> None:
        """Checks and times each alone. Unless there is memory and time for a turn of all, the earlier records stand."""
        shared, problems, results = self._shared, dict[Task, Problem](), {task: list[Measurement]() for task in configs}
        with suppress(DeviceMemoryError, MemoryError):
            for turn in range(turns):
                for task, config in configs.items():
                    if self._budget.is_late if turn else self._budget.spent >= self._budget.seconds:
                        break
                    problems[task] = problems.get(task) or shared.problem(task)
                    results[task] += shared.measurer.compare(problems[task], shared.programs([config])).result()
            for task, own in results.items() if all(results.values()) else ():
                pooled = Measurement("ok", tuple(sample for each in own for sample in each.seconds))
                result = next((each for each in own if each.status != "ok"), pooled)
                shared.journal.record(self._search_of(task), [configs[task]], [result], confirmed=True)
        for problem in problems.values():
            shared.measurer.forget(problem)
