"""Tests the cost model on a log. Logs hold no predictions, so it is fitted again, never on the config it predicts."""

import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from autotune.codegen.profile import Illegal
from autotune.jobs.report.searches import Search
from autotune.schedule.space import Space
from autotune.search.cost_model import CostModel
from autotune.spec.device import DeviceInfo

FOLDS = 4
LEAST_CONFIGS = 8
_MOST_CONFIGS = 2000
_MOST_WORKLOADS = 50


class Point(NamedTuple):
    """Times are multiples of the workload's best. In seconds, the workloads' sizes alone would make a fine line."""

    workload: int
    measured: float
    predicted: float
    roofline: float


def held_out(searches: Sequence[Search], device: DeviceInfo) -> list[Point]:
    """For a fair sample of the configs, in the workloads that have enough of them."""
    rng = random.Random(0)
    usable = [(s, s.task, s.best) for s in searches if len(s.standing) >= LEAST_CONFIGS and s.task and s.best]
    chosen = rng.sample(usable, min(len(usable), _MOST_WORKLOADS))
    samples = []
    for number, (search, task, best) in enumerate(chosen):
        space, records = Space(task, device), list(search.standing.values())
        for record in rng.sample(records, min(len(records), _MOST_CONFIGS // len(chosen))):
            with suppress(Illegal):
                plan = space.restore(record.config.schedule, record.config.knobs).plan
                samples.append((number, plan, record.seconds, best.seconds))
    points = []
    for fold in range(FOLDS if len(samples) >= LEAST_CONFIGS else 0):
        model, unseen = CostModel(seed=0), samples[fold::FOLDS]
        for position, (_, plan, seconds, _) in enumerate(samples):
            if position % FOLDS != fold:
                model.add(plan, seconds)
        model.fit()
        predictions = model.predict([plan for _, plan, _, _ in unseen])
        for (number, plan, seconds, unit), predicted in zip(unseen, predictions, strict=True):
            points.append(Point(number, seconds / unit, predicted / unit, plan.estimated_seconds / unit))
    return points


def share_in_order(points: Sequence[Point], guess: str) -> float | None:
    """Of the pairs of one workload's configs, those that `guess` orders rightly; a tie is half right."""
    by_workload = defaultdict(list)
    for point in points:
        by_workload[point.workload].append((point.measured, getattr(point, guess)))
    shares = []
    for own in by_workload.values():
        measured, guessed = (np.sign(np.subtract.outer(times, times)) for times in np.transpose(own))
        if measured.any():
            shares.append((1 + float((measured * guessed)[measured != 0].mean())) / 2)
    return statistics.fmean(shares) if shares else None
