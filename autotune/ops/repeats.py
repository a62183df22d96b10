"""Remembers what was worked out for a call, under a key that is cheap to make again."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, TypeVar

from autotune.ops.arrays import Array, kind_of
from autotune.ops.constant import Constant

_MOST_CALLS = 512
_Value = TypeVar("_Value")


class _Glances(dict[type, Callable[[Array], Hashable]]):
    """For each type of argument, a function that reads what its signature depends on, with no Python frame."""

    def __missing__(self, array_type: type) -> Callable[[Array], Hashable]:
        def first_glance(array: Array) -> Hashable:
            self[array_type] = attrgetter(*kind_of(array).identifying)
            return self[array_type](array)

        return first_glance


GLANCES = _Glances({type(None): type, Constant: attrgetter("_glance")})


def remember(calls: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    """The oldest entry goes when there are too many."""
    for stale in list(calls)[: max(0, len(calls) + 1 - _MOST_CALLS)]:
        calls.pop(stale, None)
    calls[key] = value
    return value
