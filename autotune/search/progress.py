"""A progress bar on stderr, with the best time so far."""

import math
import sys

from tqdm import tqdm

from autotune.search.task_search import TaskSearch
from autotune.spec.durations import format_seconds


class Progress:
    def __init__(self, tasks: int, trials: int, is_shown: bool) -> None:
        self._trials, self._has_result = trials, False
        self._done: dict[TaskSearch, int] = {}
        interval = 0.1 if sys.stderr.isatty() else 10  # an unattended job's output stays short
        self._bar = tqdm(
            total=tasks * trials,
            unit="trial",
            disable=not is_shown,
            leave=False,
            dynamic_ncols=True,
            mininterval=interval,
        )

    def __call__(self, search: TaskSearch) -> None:
        done = min(search.trials, self._trials)
        if search.best_seconds < math.inf:
            is_first, self._has_result = not self._has_result, True
            workload = search.space.task.title
            self._bar.set_postfix_str(f"best {format_seconds(search.best_seconds)} for {workload}", refresh=is_first)
        self._bar.update(done - self._done.get(search, 0))
        self._done[search] = done

    def close(self) -> None:
        self._bar.close()
