"""Remembers what was worked out for a call, under a key that is cheap to make again."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, TypeVar

from autotune.execute.arrays import Array, Kind, kind_of
from autotune.execute.constant import Constant
from autotune.ops.quantized import Quantized

_MOST_CALLS = 512
_Value = TypeVar("_Value")

Reader = Callable[[Array], Hashable]


class _Readers(dict[type, Reader]):
    """For each type of argument, a function that reads something of it with no Python frame."""

    def __init__(self, reader_for: Callable[[Kind], Reader], known: dict[type, Reader]) -> None:
        super().__init__(known)
        self._reader_for = reader_for

    def __missing__(self, array_type: type) -> Reader:
        def first_read(array: Array) -> Hashable:
            self[array_type] = self._reader_for(kind_of(array))
            return self[array_type](array)

        return first_read


# What a signature depends on.
GLANCES = _Readers(lambda kind: attrgetter(*kind.identifying), dict.fromkeys((type(None), int, float), type))
GLANCES.update(dict.fromkeys((Constant, Quantized), attrgetter("_glance")))
STRIDES = _Readers(attrgetter("read_strides"), {type(None): type})


def without_shapes(glances: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    return tuple([each[1:] if type(each) is tuple else each for each in glances])


def remember(calls: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    """The oldest entries go when there are too many, several at a time so that most calls skip that."""
    for stale in list(calls)[: _MOST_CALLS // 8] if len(calls) >= _MOST_CALLS else ():
        calls.pop(stale, None)
    calls[key] = value
    return value
