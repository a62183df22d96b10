"""The tuning loop. It decides whose round is next, and keeps a measurer busy with a few rounds at a time."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from functools import partial
from typing import Any

from autotune.dispatch.choice import fallback, from_ranges
from autotune.dispatch.points import highest_point
from autotune.dispatch.records import from_logs
from autotune.dispatch.scope import logs_in_force
from autotune.logs.best import LogIndex
from autotune.logs.files import Entry, LogWriter, read_logs
from autotune.measure.protocol import Measurer, Problem
from autotune.operators.task import Task
from autotune.schedule.space import Candidate, Space
from autotune.search.journal import Journal
from autotune.search.last_round import InPlace, LastRound
from autotune.search.learner import Learner
from autotune.search.options import Budget, Options
from autotune.search.problems import RangeProblems, random_problem
from autotune.search.range_search import RangeSearch
from autotune.search.round import Round, Shared
from autotune.search.task_search import EXPECTED_GAIN, TaskSearch, TuneResult, logged_result
from autotune.search.tuners import TUNERS
from autotune.spec.errors import NoKernelError

_FIRST_ROUND = 5  # trials, when tasks take turns
_ROUND = 16
_MOST_TASKS_AT_ONCE = 3
_MOST_TURNS_AT_ONCE = 8  # a short round mostly waits for a compiler
_SHARE_OF_NETWORKS = 0.1  # of a time budget
_LEAST_BUDGET_FOR_NETWORKS = 30  # seconds; the share of a shorter one would not load a network


class Session:
    def __init__(
        self,
        measurer: Measurer,
        log: LogWriter,
        options: Options,
        report: Callable[[TaskSearch], None] = lambda _: None,
        review: Callable[[TaskSearch, Problem], None] | None = None,
    ) -> None:
        """`review` runs on another thread after each round's finals, while the measurer still holds the problem."""
        self._measurer, self._log, self._options, self._report, self._review = measurer, log, options, report, review
        self.budget, self.learner = Budget(options.time_budget), Learner(measurer, options.seed)
        self._is_restricted = bool(options.schedules or options.knobs)
        self._rounds: list[Round] = []
        self._started: set[Task] = set()

    def run(
        self,
        tasks: Mapping[Task, int],
        earlier: Sequence[Entry] | None = None,
        rivals: Collection[Task] = (),
        networks: Sequence[InPlace] = (),
    ) -> list[TuneResult]:
        """`tasks` says how often each one occurs. It goes on from the `earlier` records, or else from its log.

        The `rivals` among them and the `networks` have a last round. Restrictions rule that out, as its records
        would take an unrestricted winner's place unopposed.
        """
        rivals, networks = ((), ()) if self._is_restricted else (rivals, networks)
        saves_time = networks and self.budget.seconds >= _LEAST_BUDGET_FOR_NETWORKS
        budget = self.budget.share(1 - _SHARE_OF_NETWORKS) if saves_time else self.budget
        self._counts, self._in_force = tasks, logs_in_force()
        journal = self._journal = Journal(self._log, earlier, self.learner, self._report)
        # A task is set up only when its turn comes: that would take thousands of them longer than most budgets.
        waiting = sorted((self._first_priority(task), at, task) for at, task in enumerate(tasks) if not task.ranges)
        ranges = [task for task in tasks if task.ranges]
        if TUNERS[self._options.tuner].uses_model:
            logs = LogIndex([*read_logs(self._options.warm_start), *journal.earlier])
            self.learner.warm_start(logs, [*(task for *_, task in waiting), *ranges], self._log.path, self.budget)
        with closing(journal.peers):
            try:
                self._loop(waiting, budget.share(len(waiting) / len(tasks)) if ranges else budget)
                results = self._tune_ranges(ranges, budget)
                if (rivals or networks) and any(search.rounds for search in journal.searches.values()):
                    last = LastRound(self._shared(self.budget), partial(self.search_of, starts=False))
                    last.run(networks, [task for task in tasks if not task.ranges], rivals)
            except KeyboardInterrupt:
                for each in self._rounds:
                    each.save_finished()
                raise
        self.learner.finish()
        return [
            results[task]
            if task.ranges
            else search.result()
            if (search := journal.searches.get(task))
            else logged_result(task, self._own(task), self._space, self._is_restricted)
            for task in tasks
        ]

    def _tune_ranges(self, ranges: list[Task], budget: Budget) -> dict[Task, TuneResult]:
        """Under a time budget, each first gets the one trial that lets it serve. Then the costliest come first.

        Half of the time is shared equally, and half by cost.
        """
        costs, results = dict.fromkeys(ranges, 0.0), {}
        for task in ranges if self._options.time_budget and len(ranges) > 1 else ():
            if budget.is_late:
                break
            self._range_problems = RangeProblems(task, self._options.seed)
            top = self.search_of(task.pointed(highest_point(task)), starts=False)
            if not top.trials and self._options.trials:
                self._tune_points({top.space.task: 1}, budget)
            costs[task] = self._counts[task] * top.best_seconds if top.seconds else 0
        total = sum(costs.values()) or 1
        weights = {task: 1 / len(costs) + cost / total for task, cost in costs.items()}
        for task in sorted(costs, key=lambda each: -costs[each]):
            results[task] = self._tune_range(task, budget.share(weights[task] / sum(weights.values())))
            del weights[task]
        return results

    def _tune_points(self, limits: Mapping[Task, int], budget: Budget) -> None:
        for point, limit in limits.items():
            self.search_of(point).limit = limit
        self._loop([(-math.inf, place, point) for place, point in enumerate(limits)], budget)

    def _tune_range(self, task: Task, budget: Budget) -> TuneResult:
        self._range_problems = RangeProblems(task, self._options.seed)
        search_of, tune_points = partial(self.search_of, starts=False), partial(self._tune_points, budget=budget)
        return RangeSearch(task, self._shared(budget), search_of, tune_points).run()

    def _shared(self, budget: Budget) -> Shared:
        given = (self._journal, self.learner, self._problem, self._programs, self._review)
        return Shared(self._measurer, self._options, budget, *given)

    def _loop(self, waiting: list[tuple[float, int, Task]], budget: Budget) -> None:
        measurer, options, rounds, shared = self._measurer, self._options, self._rounds, self._shared(budget)
        journal, places = self._journal, itertools.count(len(waiting))
        own = {task for *_, task in waiting}  # a round that outlasted an earlier budget only comes to its end here
        at_once = 1 if measurer.shares_host else _MOST_TASKS_AT_ONCE
        takes_turns = options.time_budget and len(waiting) > at_once
        if takes_turns and not measurer.shares_host:
            at_once = max(at_once, min(_MOST_TURNS_AT_ONCE, measurer.parallelism // 2))
        while (waiting or rounds) and budget.spent < budget.seconds:
            while waiting and len(rounds) < at_once:
                task = heapq.heappop(waiting)[-1]
                is_in_time = task in journal.searches or not budget.is_late
                if is_in_time and self._has_work(search := self.search_of(task), budget):
                    turn = _ROUND if search.trials else _FIRST_ROUND
                    rounds.append(Round(search, turn if takes_turns else options.trials, shared))
            for each in list(rounds):
                each.advance(len(rounds))
                if not each.futures:
                    rounds.remove(each)
                    priority = -each.search.promise if options.time_budget else 0
                    if (task := each.search.space.task) in own:
                        heapq.heappush(waiting, (priority, next(places), task))
            left = (budget.seconds if budget.is_late else budget.for_trials) - budget.spent
            wait([future for each in rounds for future in each.futures], min(60, max(0, left)), FIRST_COMPLETED)
            for each in rounds:
                each.collect()

    def _first_priority(self, task: Task) -> float:
        """Under a time budget: first a round for every task, then rounds where they should save the most."""
        if not self._options.time_budget or self._options.trials_are_new:
            return -math.inf
        records = [entry.record for entry in self._own(task)]
        if sum(not record.result.confirmed for record in records) >= self._options.trials:
            return 0
        fastest = min((each.seconds for each in records if each.is_ok), default=math.inf)
        return -self._counts[task] * EXPECTED_GAIN * fastest

    def _has_work(self, search: TaskSearch, budget: Budget) -> bool:
        has_trials = search.trials_left(self._options) > 0 and not budget.is_late
        if not search.is_spent and (has_trials or search.needs_finals):
            try:
                return bool(search.space.default)
            except NoKernelError as error:
                search.error, search.is_spent = str(error), True
        return False

    def _own(self, task: Task) -> list[Entry]:
        return self._journal.history.entries(task, self._measurer.device)

    def _space(self, task: Task) -> Space:
        return Space(task, self._measurer.device, self._options.schedules, self._options.knobs)

    def search_of(self, task: Task, starts: bool = True) -> TaskSearch:
        """Of one of the tasks that `run` was given, or a point of one. Only trials need its `starts`."""
        searches = self._journal.searches
        if task not in searches:
            self._journal.catch_up()
            whole = Space(task, self._measurer.device) if self._is_restricted else None
            search = searches[task] = TaskSearch(self._space(task), self._own(task), self._counts[task.whole], whole)
            search.uncounted = search.trials if self._options.trials_are_new else 0
            self.learner.study(search)
            self._report(search)
        if starts and self._options.trials and task not in self._started:
            self._started.add(task)
            searches[task].start_from(self._untuned(searches[task]))
        return searches[task]

    def _untuned(self, search: TaskSearch) -> list[Candidate]:
        """What a call runs now, and what it would with no record of the task, with this log applied or without."""
        space, logs, history = search.whole, self._in_force, self._journal.history
        donors = [logs] if self._own(space.task) or not history.workloads() else [logs, (history, *logs)]
        try:
            fallbacks = [fallback(space, each).candidate for each in donors]
        except NoKernelError:
            return []
        found = None if space.task.point else from_ranges(space, (history, *logs))
        ranged = space.adapt(found[0].schedule.name, found[0].knobs) if found else None
        return list(filter(None, [from_logs(space, logs, most_warnings=0), ranged, *fallbacks]))

    def _problem(self, task: Task) -> Problem:
        return self._range_problems.at(task) if task.point else random_problem(task.definition, self._options.seed)

    def _programs(self, candidates: Sequence[Candidate]) -> list[Any]:
        return [candidate.plan.program() for candidate in candidates]
