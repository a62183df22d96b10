"""What a search is asked to do, and the time that it has left."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.logs.files import PathLike
from autotune.schedule.knobs import Restrictions


@dataclass(frozen=True)
class Options:
    trials: int
    seed: int = 0
    tuner: str = "xgb"
    time_budget: float | None = None
    early_stopping: int | None = None
    schedules: Sequence[str] = ()
    knobs: Restrictions | None = None
    warm_start: Sequence[PathLike] = ()
    trials_are_new: bool = False  # `trials` come on top of the log's, and every task gets a round before any gets two


class Budget:
    def __init__(self, seconds: float | None) -> None:
        self.seconds, self._start = seconds or math.inf, time.monotonic()
        self.for_trials = self.seconds - min(0.15 * self.seconds, 2)  # the rest is for finals

    def share(self, part: float) -> "Budget":
        """Of what is left."""
        return Budget(None if self.seconds == math.inf else max(1e-9, (self.seconds - self.spent) * part))

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def is_late(self) -> bool:
        return self.spent >= self.for_trials
