"""One XGBoost model for all tasks. It learns how far a plan's time lies from its estimate, or the prior's."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.codegen.plan import Plan
from autotune.dispatch.prior import Prior, feature_matrix

_MOST_SAMPLES = 3000  # the latest; this bounds the time of a fit
_LEAST_SAMPLES = 6
_FAILURE_SLOWDOWN = 10
_ROUNDS = 120
_PARAMETERS = {
    "max_depth": 6,
    "eta": 0.1,
    "subsample": 0.8,
    "colsample_bynode": 0.4,
    "min_child_weight": 0.3,
    "lambda": 0.5,
    "max_bin": 64,
    "nthread": 1,  # more would spin against the compilers, which have every core
    "verbosity": 0,
}


class _Sample(NamedTuple):
    features: dict[str, float]
    task: object
    estimate: float
    seconds: float | None


class CostModel:
    def __init__(self, seed: int, prior: Prior | None = None) -> None:
        self._seed, self._prior = seed % (1 << 31), prior
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._fitted: tuple[Any, dict[str, int]] | None = None
        self.unseen = 0  # samples since the last fit

    def add(self, plan: Plan, seconds: float | None) -> None:
        """No `seconds` means that the trial failed."""
        [estimate] = self._estimates([plan])
        self._samples.append(_Sample(plan.features, (id(plan.definition), str(plan.point)), estimate, seconds))
        self.unseen += 1

    def _estimates(self, plans: Sequence[Plan]) -> NDArray[np.float64]:
        return self._prior.seconds(plans) if self._prior else np.array([plan.estimated_seconds for plan in plans])

    def fit(self) -> None:
        """Safe on another thread: `predict` keeps the last model until this one is whole."""
        samples, self.unseen = self._samples.copy(), 0
        best: dict[object, float] = {}
        for sample in samples:
            best[sample.task] = min(best.get(sample.task, math.inf), sample.seconds or math.inf)
        timed = [(s, s.seconds or _FAILURE_SLOWDOWN * best[s.task]) for s in samples if best[s.task] < math.inf]
        if len(timed) < _LEAST_SAMPLES:
            return
        import xgboost  # only now, since it takes longer than a search of a few trials

        names = dict.fromkeys(name for sample, _ in timed for name in sample.features)
        columns = {name: column for column, name in enumerate(names)}
        data = xgboost.DMatrix(
            feature_matrix([sample.features for sample, _ in timed], columns),
            label=[math.log(seconds / sample.estimate) for sample, seconds in timed],
            weight=[max(0.1, best[sample.task] / seconds) ** 1.5 for sample, seconds in timed],  # the fast ones matter
            nthread=1,
        )
        self._fitted = xgboost.train(_PARAMETERS | {"seed": self._seed}, data, _ROUNDS), columns

    def predict(self, plans: Sequence[Plan]) -> list[float]:
        """Seconds. Before the first fit, the estimates themselves."""
        estimates = self._estimates(plans)
        if plans and (fitted := self._fitted):
            booster, columns = fitted
            estimates *= np.exp(booster.inplace_predict(feature_matrix([plan.features for plan in plans], columns)))
        return estimates.tolist()
