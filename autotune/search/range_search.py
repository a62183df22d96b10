"""Tunes a range: which points get trials, where each config takes over, and whether it is right at other sizes.

1. Each anchor gets a short search.
2. A survey times the winners so far against each other at many points. That costs no trial and no compile.
3. The other trials go, a few at a time, to the points that lose the most, and their winners are surveyed in turn.
4. Configs that add little are dropped, and the rest are checked at the ends and at ragged sizes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.dispatch.cover import Cover
from autotune.dispatch.points import anchors, order, survey
from autotune.operators.task import Task
from autotune.schedule.space import Candidate
from autotune.search.range_check import Job, RangeCheck, measure
from autotune.search.range_losses import losses, shares, worth_keeping
from autotune.search.round import Shared
from autotune.search.task_search import NOT_REACHED, TaskSearch, TuneResult
from autotune.spec.sizes import Sizes, bound

_ANCHOR_SHARE = 0.4  # of the trials
_TRIALS_FOR_A_POINT = 5  # of the survey
_ROUND = 5
_POINTS_AT_ONCE = 5
_SURVEYS = 2  # after the first
_RIVALS = 5  # that the cost model adds at a point, to the winners of its neighbours
_HOPELESS = 1.3  # times the best prediction


class RangeSearch:
    def __init__(
        self,
        task: Task,
        shared: Shared,
        search_of: Callable[[Task], TaskSearch],
        tune_points: Callable[[Mapping[Task, int]], None],
    ) -> None:
        """`tune_points` takes each point up to a number of trials."""
        self._task, self._shared, self._search_of, self._tune_points = task, shared, search_of, tune_points
        logged = shared.journal.history.points(task, shared.measurer.device)
        planned = map(task.pointed, survey(task, shared.options.trials // _TRIALS_FOR_A_POINT))
        points = sorted({*logged, *planned}, key=lambda each: order(each.point or {}))
        self._searches = list(map(search_of, points))
        self._weights = dict(zip(self._searches, shares(task, list(map(_point, self._searches))), strict=True))
        self._rounds: Counter[TaskSearch] = Counter()
        self._checked: set[object] = set()
        self._unchecked: dict[object, str] = {}
        self._limit = shared.options.trials + sum(search.uncounted for search in self._searches)

    @property
    def _trials(self) -> int:
        return sum(search.trials for search in self._searches)

    @property
    def _left(self) -> int:
        return 0 if self._shared.budget.is_late else max(0, self._limit - self._trials)

    def run(self) -> TuneResult:
        before, is_unfinished = self._trials, any(not each.confirmed_seconds for each in self._searches)
        self._start_at_anchors()
        if self._trials > before or is_unfinished or self._left:
            self._survey()
            for surveys in range(_SURVEYS, 0, -1):
                if self._refine(self._left - self._left // surveys):
                    self._survey()
            self._thin()
            while self._check():
                self._survey()
        return self._result()

    def _start_at_anchors(self) -> None:
        """The highest comes first, since it can serve every size."""
        points, limits, left = list(map(self._task.pointed, anchors(self._task))), dict[Task, int](), self._left
        quota = max(1, round(_ANCHOR_SHARE * self._shared.options.trials / len(points)))
        for point in points[:1] + points[:0:-1]:
            search = self._search_of(point)
            limits[point] = search.trials + (more := min(left, max(0, quota - search.trials)))
            left -= more
        self._tune_points({point: limit for point, limit in limits.items() if limit})

    def _refine(self, spared: int) -> bool:
        """Whether it made any trial."""
        before = self._trials
        while (left := self._left - spared) > 0:
            lost, limits, trials = self._losses(), dict[Task, int](), self._trials
            hopeful = (each for each in self._searches if not each.is_spent and self._is_patient(each))
            for search in sorted(hopeful, key=lambda each: -lost.get(each, math.inf) / (1 + self._rounds[each]) ** 2):
                if len(limits) < _POINTS_AT_ONCE and (more := min(left, _ROUND)):
                    limits[search.space.task], left = search.trials + more, left - more
                    self._rounds[search] += 1
            self._tune_points(limits)
            if self._trials == trials:
                break
        return self._trials > before

    def _is_patient(self, search: TaskSearch) -> bool:
        return search.trials_since_gain < (self._shared.options.early_stopping or math.inf)

    def _losses(self) -> dict[TaskSearch, float]:
        definition = self._task.definition
        timed = {
            each: (bound(definition.flops or definition.nbytes, _point(each)), each.seconds[winner.key])
            for each in self._searches
            if (winner := each.winner) and winner.key in each.seconds
        }
        return {each: self._weights[each] * lost for each, lost in zip(timed, losses([*timed.values()]), strict=True)}

    def _survey(self) -> None:
        self._shared.learner.finish()
        if self._shared.options.tuner == "xgb":
            self._shared.learner.model.fit()
        pool = {each.key: each for search in self._searches for each in search.fastest(2 if search.trials else 1)}
        winners = [search.winner for search in self._searches]
        rounds = {}
        for at, search in enumerate(self._searches):
            nearby = [*_first(winners[at::-1], 2), *_first(winners[at + 1 :], 1)]
            likely = self._likely(search, pool.values())
            rivals = _sound(search, [*nearby, *likely]) if likely else []
            times = search.confirmed_seconds
            if fresh := [each for each in rivals if each.key not in times]:
                rounds[search] = _sound(search, [*_first([winners[at]], 1), *fresh])
        self._compare(rounds)

    def _likely(self, search: TaskSearch, pool: Iterable[Candidate]) -> list[Candidate]:
        here = _sound(search, pool)
        predicted = self._shared.learner.model.predict([each.plan for each in here])
        ranked = sorted(zip(predicted, here, strict=True), key=lambda pair: pair[0])
        return [each for seconds, each in ranked[:_RIVALS] if seconds <= _HOPELESS * ranked[0][0]]

    def _thin(self) -> None:
        """Each config takes time to compile, and on a CPU memory for the weights that it packs."""
        times = {each: own for each in self._searches if (own := each.confirmed_seconds)}
        winners: set[object] = {winner.key for each in times if (winner := each.winner)}
        kept = worth_keeping(winners, [(self._weights[each], own) for each, own in times.items()])
        losers = (each for each in times if (winner := each.winner) and winner.key not in kept)
        self._compare({each: [c for c in each.fastest(len(each.seconds)) if c.key in kept][:2] for each in losers})

    def _compare(self, rounds: Mapping[TaskSearch, list[Candidate]]) -> None:
        shared = self._shared

        def job(search: TaskSearch, rivals: list[Candidate]) -> Job:
            def take(results: list[Any]) -> None:
                if isinstance(outcome := results[0], Exception):
                    shared.journal.warn_once(self._task, f"{self._task} was not measured at every point: {outcome}")
                else:
                    shared.journal.record(search, rivals, outcome, confirmed=True)

            return Job(search.space.task, 1, lambda at: [shared.measurer.compare(at, shared.programs(rivals))], take)

        in_time = (pair for pair in rounds.items() if pair[1] and shared.budget.spent < shared.budget.seconds)
        measure(shared, (job(*pair) for pair in in_time))

    def _check(self) -> bool:
        """Whether a config was wrong, and so has gone from every point."""
        # The last of each config is at its highest point.
        winners = {each.key: each for each in self._cover().parts if each.key not in self._checked}
        self._checked |= winners.keys()
        check = RangeCheck(self._task, self._shared)
        check.run(list(winners.values()))
        self._unchecked |= check.unchecked
        for search in self._searches:
            if wrong := [search.candidates[key] for key in check.failures if key in search.seconds]:
                self._shared.journal.record(search, wrong, [check.failures[each.key] for each in wrong], confirmed=True)
        return bool(check.failures)

    def _cover(self) -> Cover:
        return Cover(self._task, list(filter(None, (search.winner for search in self._searches))))

    def _result(self) -> TuneResult:
        top, cover = self._searches[-1], self._cover()
        if not top.winner:
            error = (
                top.result().error if top.trials or top.error else f"no valid kernel for {self._task}: {NOT_REACHED}"
            )
            return TuneResult(self._task, trials=self._trials, error=error)
        if cause := next(filter(None, (self._unchecked.get(each.key) for each in cover.parts)), None):
            error = f"cannot check {self._task} between its points: {cause}. Tune it with more trials before using it"
            return TuneResult(self._task, trials=self._trials, error=error)
        parts = (self._search_of(self._task.pointed(each.plan.point or {})).result(False) for each in cover.parts)
        return replace(top.result(), task=self._task, trials=self._trials, cover=tuple(parts))


def _point(search: TaskSearch) -> Sizes:
    return search.space.task.point or {}


def _first(candidates: Sequence[Candidate | None], count: int) -> list[Candidate]:
    return list({each.key: each for each in candidates if each}.values())[:count]


def _sound(search: TaskSearch, candidates: Iterable[Candidate]) -> list[Candidate]:
    """At that search's point, less those that have failed there."""
    distinct = {
        each.key: each for each in candidates if each.key in search.seconds or each.key not in search.candidates
    }
    return [each.at(_point(search)) for each in distinct.values()]
