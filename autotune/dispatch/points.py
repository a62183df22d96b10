"""The points of a range at which configs are chosen, compared and checked."""

import itertools
import math
import random
from collections.abc import Callable, Iterable
from typing import TypeVar

from autotune.operators.task import Task
from autotune.spec.sizes import Sizes, factor_of, highest, lowest

_ANCHOR_STEP = 4  # times less work
_MOST_ANCHORS = 7
_FINEST = 64  # parts of a range that its points tell apart, but for the smallest sizes
_FINER = {2: 8, 3: 2}  # by significant bits: among small sizes, one such part is a large share of the work

_Winner = TypeVar("_Winner")


def highest_point(task: Task) -> Sizes:
    return {name: highest(size) for name, size in task.ranges.items()}


def reaches(point: Sizes, sizes: Sizes) -> bool:
    return all(sizes[name] <= value for name, value in point.items())


def order(point: Sizes) -> tuple[int, ...]:
    """A point comes after all that it reaches."""
    return math.prod(max(1, value) for value in point.values()), *point.values()


def handovers(
    winners: Iterable[_Winner], point: Callable[[_Winner], Sizes], config: Callable[[_Winner], object]
) -> list[_Winner]:
    """In order, less each whose sizes the next would serve with the same config."""
    kept: list[_Winner] = []
    for each in sorted(winners, key=lambda each: order(point(each))):
        if kept and config(kept[-1]) == config(each) and reaches(point(each), point(kept[-1])):
            kept.pop()
        kept.append(each)
    return kept


def _inside(size: int, value: float) -> int:
    unit = factor_of(size)
    return min(highest(size), max(lowest(size), round(value / unit) * unit))


def _distinct(points: Iterable[Sizes]) -> list[Sizes]:
    return list({tuple(point.values()): point for point in points}.values())


def _span(size: int) -> float:
    """In doublings."""
    return math.log2(max(1, highest(size)) / max(1, lowest(size)))


def anchors(task: Task) -> list[Sizes]:
    """From the highest sizes to the lowest in even steps of their logarithms, on powers of two."""
    steps = min(_MOST_ANCHORS - 1, math.ceil(sum(map(_span, task.ranges.values())) / math.log2(_ANCHOR_STEP)))

    def value(size: int, step: int) -> int:
        doublings = math.log2(max(1, highest(size))) - _span(size) * step / steps
        return lowest(size) if step == steps else _inside(size, 2 ** round(doublings))

    lower = ({name: value(size, step) for name, size in task.ranges.items()} for step in range(1, steps + 1))
    return _distinct([highest_point(task), *lower])


def _round_values(size: int) -> list[int]:
    """By their significant bits, and then the largest first: tiles end on round numbers."""
    values, high = [highest(size)], highest(size)
    for bits in range(1, _FINEST.bit_length()):
        least = high // (_FINEST * _FINER.get(bits, 1)) * (bits > 1)
        shifts = [shift for shift in range(high.bit_length()) if 1 << shift >= least]
        own = (odd << shift for odd in range((1 << bits - 1) | 1, 1 << bits, 2) for shift in shifts)
        values += sorted(own, key=lambda value: (-(value & -value), -value))
    return [value for value in dict.fromkeys(values) if value == _inside(size, value)]


def survey(task: Task, count: int) -> list[Sizes]:
    """The anchors, and other points up to `count`. A larger count only adds to them."""
    values, rng = {name: _round_values(size) for name, size in task.ranges.items()}, random.Random(0)
    if len(values) == 1:
        others = [{name: value} for name, own in values.items() for value in own]
    else:
        others = [{n: own[int(len(own) * rng.random() ** 3)] for n, own in values.items()} for _ in range(4 * count)]
    return _distinct(anchors(task) + others)[: max(count, len(anchors(task)))]


def smaller(task: Task, sizes: Sizes) -> Sizes:
    """Ragged sizes somewhat below these. Only the lowest stay as they are."""

    def value(size: int, now: int) -> int:
        units = (lowest(size) + (now - lowest(size)) * 5 // 7) // factor_of(size)
        return _inside(size, (units - 1 | 1) * factor_of(size))

    return {name: value(size, sizes[name]) for name, size in task.ranges.items()}


def ragged(task: Task) -> list[Sizes]:
    """The lowest sizes, an odd number of units below each other anchor, and each key alone at its highest."""
    *upper, _ = anchors(task)
    ranges = task.ranges.items()
    odd = (
        {n: _inside(size, (at[n] // factor_of(size) * 5 // 7 | 1) * factor_of(size)) for n, size in ranges}
        for at in upper
    )
    low, high = {name: lowest(size) for name, size in ranges}, highest_point(task)
    corners = ({**low, name: high[name]} for name in low if len(low) > 1)
    return _distinct(itertools.chain([low], odd, corners))
