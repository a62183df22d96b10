"""Looks for the config that the shipped model rates best, among as many as a choice has time to plan."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autotune.dispatch.prior import Prior
from autotune.schedule.knobs import KnobValue
from autotune.schedule.space import Candidate, Space

_MOST_PLANS = 110  # a plan counts once for each of its stages
_REACH = 2
_LEAST_GAIN = 1.005


class Rated(NamedTuple):
    seconds: float
    candidate: Candidate
    start: Candidate  # that led to it


def descend(space: Space, prior: Prior, starts: Sequence[Candidate]) -> Rated:
    """Each step tries the neighbours of the best config whose launch shape has had no step."""
    rated: dict[object, Rated] = {}

    def rate(candidates: Sequence[Candidate], start: Candidate | None = None) -> list[Rated]:
        fresh = [each for each in candidates if each.key not in rated]
        for each, seconds in zip(fresh, prior.seconds([each.plan for each in fresh]), strict=True):
            rated.setdefault(each.key, Rated(seconds, each, start or each))  # of equal starts, the first counts
        return [rated[each.key] for each in candidates]

    rate(starts)
    spent, step, stepped = _work(starts), 0, set[object]()
    while spent + step <= _MOST_PLANS:
        if not (left := [each for each in rated.values() if _launch_shape(each.candidate) not in stepped]):
            break
        seconds, parent, start = min(left, key=_seconds)
        stepped.add(_launch_shape(parent))
        near = space.neighbours(parent, _REACH)
        gains = sorted((each for each in rate(near, start) if each.seconds * _LEAST_GAIN < seconds), key=_seconds)
        rate(joint := _together(space, parent, (each.candidate for each in gains)), start)
        spent += (step := _work(near + joint))
    return min(rated.values(), key=_seconds)


def _seconds(rated: Rated) -> float:
    return rated.seconds


def _work(candidates: Iterable[Candidate]) -> int:
    return sum(len(each.plan.stages) for each in candidates)


def _launch_shape(candidate: Candidate) -> object:
    return candidate.schedule.name, candidate.plan.launch_shape


def _together(space: Space, parent: Candidate, moves: Iterable[Candidate]) -> list[Candidate]:
    """Most gains add up, so the best two are taken at once, then the best three, and so on."""
    changes: dict[str, KnobValue] = {}
    found = []
    for move in moves:
        own = {name: value for name, value in move.knobs.items() if value != parent.knobs.get(name)}
        if changes and own.keys() - changes.keys():
            found.append(space.adapt(parent.schedule.name, parent.knobs | own | changes))
        changes = own | changes
    return list(filter(None, found))
