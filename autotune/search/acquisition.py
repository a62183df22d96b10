"""The acquisition function: the cost model's time for a config, less what one task's trials leave open.

The model cannot say how sure it is. A Gaussian process over its errors can, since configs that share most knobs
have much the same error.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from autotune.schedule.space import Candidate
from autotune.search.cost_model import CostModel

_CORRELATION = 0.75  # that is left for each knob in which two configs differ
_NOISE = 0.01  # of a trial, as a share of the errors' variance
_EXPLORATION = 0.15  # what a config unlike any trial is allowed off the logarithm of its time


class _Errors:
    """What is believed of the model's error on each config. It calls no BLAS, whose threads would disturb timings."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        names = {name for candidate in candidates for name in candidate.knobs}
        codes: dict[object, int] = {}
        values = [[codes.setdefault(each.knobs.get(name), len(codes)) for name in names] for each in candidates]
        self._knobs = np.array(values)
        self._explained = np.zeros((0, len(candidates)))  # rows of the covariance's Cholesky factor
        self.mean, self.variance = np.zeros(len(candidates)), np.ones(len(candidates))

    def observe(self, position: int, error: float | None = None) -> None:
        """With no `error`, it turns out as expected."""
        correlation = _CORRELATION ** (self._knobs != self._knobs[position]).sum(axis=1)
        covariance = correlation - np.einsum("i,ij->j", self._explained[:, position], self._explained)
        spread = math.sqrt(self.variance[position] + _NOISE)
        row = covariance / spread
        if error is not None:
            self.mean += row * (error - self.mean[position]) / spread
        self.variance = (self.variance - row**2).clip(0)
        self._explained = np.vstack([self._explained, row])


def by_acquisition(
    untried: Sequence[Candidate], measured: Mapping[Candidate, float], awaited: Sequence[Candidate], model: CostModel
) -> Iterator[Candidate]:
    """An `awaited` trial, and each config once it is yielded, will settle its surroundings, so the next looks away."""
    candidates, tried = [*measured, *awaited, *untried], len(measured) + len(awaited)
    predicted, seconds = np.log(model.predict([each.plan for each in candidates])), np.array(list(measured.values()))
    found = np.log(seconds) - predicted[: len(measured)]
    found -= np.average(found, weights=(seconds.min() / seconds) ** 3)  # what all the fast ones share tells nothing
    errors = _Errors(candidates)
    for position in range(tried):
        errors.observe(position, found[position] if position < len(measured) else None)
    predicted[:tried] = np.inf
    for _ in untried:
        best = int(np.argmin(predicted + errors.mean - _EXPLORATION * np.sqrt(errors.variance)))
        yield candidates[best]
        predicted[best] = np.inf
        errors.observe(best)
