"""Where a range still loses time, and which of its configs earn their place."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from autotune.dispatch.points import reaches
from autotune.operators.task import Task
from autotune.spec.sizes import Sizes, highest, lowest

_SAMPLES = 256
_UNSEEN_LOSS = 0.04  # that even the best points may have
_MOST_CONFIGS = 20
_LEAST_GAIN = 0.001  # of the mean time, for one more config
_LEAST_GAIN_AT_A_POINT = 0.05


def shares(task: Task, points: Sequence[Sizes]) -> list[float]:
    """Of the calls that each point serves, if half are spread evenly over the sizes and half over their logarithms."""
    steps = max(4, round(_SAMPLES ** (1 / len(task.ranges))))
    parts, found = (np.arange(steps) + 0.5) / steps, [0.0] * len(points)
    ends = [(lowest(size), highest(size)) for size in task.ranges.values()]
    even = [low + (high - low) * parts for low, high in ends]
    logarithmic = [low - 1 + (high - low + 1) ** parts for low, high in ends]
    for values in (*itertools.product(*even), *itertools.product(*logarithmic)):
        sizes = dict(zip(task.ranges, map(round, values), strict=True))
        found[next(at for at, point in enumerate(points) if reaches(point, sizes))] += 0.5 / steps ** len(ends)
    return found


def losses(timed: Sequence[tuple[int, float]]) -> list[float]:
    """For each pair of work and seconds, the share of its time that lies above the lower convex hull of them all."""
    hull: list[tuple[int, float]] = []
    for work, seconds in sorted(timed):
        while len(hull) > 1 and hull[-1][1] >= np.interp(hull[-1][0], (hull[-2][0], work), (hull[-2][1], seconds)):
            hull.pop()
        hull += [] if hull and hull[-1][0] == work else [(work, seconds)]
    works, times = zip(*hull, strict=True) if hull else ((), ())
    return [1 + _UNSEEN_LOSS - float(np.interp(work, works, times)) / seconds for work, seconds in timed]


def worth_keeping(configs: set[object], points: Sequence[tuple[float, Mapping[object, float]]]) -> set[object]:
    """Each point has its share, and the seconds of the configs that were timed there."""
    kept = set(configs)

    def loss_without(config: object) -> tuple[float, float]:
        """On average, and at the worst point."""
        mean = worst = 0.0
        for share, times in points:
            if config in times:
                other = min((own for each, own in times.items() if each in kept and each != config), default=math.inf)
                slowdown = max(0, other / times[config] - 1)
                mean, worst = mean + max(1e-9, share) * slowdown, max(worst, slowdown)
        return mean, worst

    while True:
        spare = {
            config: mean
            for config, (mean, worst) in zip(kept, map(loss_without, kept), strict=True)
            if (mean < math.inf if len(kept) > _MOST_CONFIGS else mean < _LEAST_GAIN and worst < _LEAST_GAIN_AT_A_POINT)
        }
        if not spare:
            return kept
        kept.remove(min(spare, key=spare.__getitem__))
