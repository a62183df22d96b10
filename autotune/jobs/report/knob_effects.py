"""How much each knob mattered, from trials that differ in that knob alone."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from autotune.jobs.report.searches import Search


class Effect(NamedTuple):
    knob: str
    ratio: float  # of the slower time to the faster: the geometric mean over the pairs
    pairs: int
    winners: list[tuple[object, int]]  # the values in the best configs, and how often


def knob_effects(searches: Sequence[Search]) -> dict[str, list[Effect]]:
    """For each schedule that won a workload. The most frequent winner comes first, and so does the largest effect."""
    changes: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for search in searches:
        for schedule, knob, change in _changes(search):
            changes[schedule][knob].append(change)
    best = [search.best.config for search in searches if search.best]
    wins = Counter(config.schedule for config in best)

    def effect(schedule: str, knob: str) -> Effect:
        own = changes[schedule][knob]
        values = Counter(each.knobs[knob] for each in best if each.schedule == schedule and knob in each.knobs)
        return Effect(knob, math.exp(statistics.fmean(own)), len(own), list(values.most_common(3)))

    return {
        schedule: sorted((effect(schedule, knob) for knob in changes[schedule]), key=lambda each: -each.ratio)
        for schedule, _ in wins.most_common()
        if schedule in changes
    }


def _changes(search: Search) -> Iterator[tuple[str, str, float]]:
    siblings: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    bits: dict[object, int] = defaultdict(lambda: 1 << len(bits))  # a set of settings is then one number
    for (schedule, settings), record in search.standing.items():
        whole, time = sum(map(bits.__getitem__, settings)), math.log(record.seconds)
        for setting in settings:
            siblings[schedule, setting[0], whole - bits[setting]].append(time)
    for (schedule, knob, _), times in siblings.items():
        if len(times) > 1:
            yield from ((schedule, knob, abs(one - other)) for one, other in combinations(times, 2))
