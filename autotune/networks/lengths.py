"""Lengths in a model's shapes, which may be sizes.

A size's own bounds can be loose, and one length has many formulas. A model has few variables, so what the formulas
leave open is settled by trying every value.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from autotune.operators.keys import joined, places
from autotune.operators.task import OPERATORS, Task, task_of
from autotune.spec.errors import WorkloadError
from autotune.spec.index import Index, as_index
from autotune.spec.sizes import Sizes, between, factor_of, highest, lowest, smaller, variables, varies

_MOST_TRIED = 1 << 22  # combinations of values
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "div": operator.floordiv,
    "mod": operator.mod,
    "mul": operator.mul,
    "min": np.minimum,
    "less": operator.lt,
}


@lru_cache(maxsize=4096, typed=True)
def extremes(length: int) -> tuple[int, int]:
    """Its least and its greatest value."""
    own = {name: range(lowest(v), highest(v) + 1, factor_of(v)) for name, v in variables(length).items()}
    is_plain = len(as_index(length).terms) < 2 and not any(atom.args for atom in as_index(length).terms)
    is_huge = max(-lowest(length), highest(length)) >> 62
    if is_plain or is_huge or math.prod(map(len, own.values())) > _MOST_TRIED:
        return lowest(length), highest(length)
    grid = dict(zip(own, np.ix_(*own.values()), strict=True))

    def values(index: Index) -> Any:
        return index.constant + sum(
            factor * (reduce(_OPERATIONS[a.op], map(values, a.args)) if a.args else grid[a.name] // a.unit)
            for a, factor in index.terms.items()
        )

    tried = values(as_index(length))
    return int(tried.min()), int(tried.max())


def settled(length: int) -> int:
    """A number, if it has only one value."""
    low, high = extremes(length)
    return low if low == high else length


def same(left: int, right: int) -> bool:
    return left == right or extremes(left - right) == (0, 0)


def least(left: int, right: int) -> int:
    """One of the two, where it is the lesser throughout."""
    low, high = extremes(left - right)
    return left if high <= 0 else right if low >= 0 else smaller(left, right)


def most(left: int, right: int) -> int:
    return -least(-left, -right)


def is_negative(number: int) -> bool:
    low, high = extremes(number)
    if low < 0 <= high:
        raise ValueError(f"{number!r} is negative at some sizes and not at others")
    return high < 0


def same_shapes(left: Sequence[int], right: Sequence[int]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """A length that varies never counts as one."""
    if not variables(*(length for shape in shapes for length in shape)):
        return np.broadcast_shapes(*shapes)
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        first, *others = [shape[axis] for shape in shapes if -axis <= len(shape) and shape[axis] != 1] or [1]
        if not all(same(first, other) for other in others):
            raise ValueError(f"the shapes {' and '.join(map(str, map(tuple, shapes)))} do not broadcast at every size")
        result.append(first)
    return tuple(result)


def placed_task(op: str, keys: Mapping[str, Any]) -> tuple[Task, Sizes]:
    """Of keys that may hold a model's sizes: the task, and the size that stands for each of its variables.

    A variable takes the bounds and the factor of its size, and knows nothing else of it.
    """
    own, given = OPERATORS[op], {name: tuple(v) if isinstance(v, list) else v for name, v in keys.items()}
    varying = [name for name, value in given.items() if variables(*(value if isinstance(value, tuple) else [value]))]
    if not varying:
        return task_of(op, keys), {}
    values = {name: key.default for name, key in own.keys.items()}
    for name, value in given.items():
        if name in varying:
            values[name] = _each(settled, value)
        elif value is not None:
            values[name] = own.keys[name].parse(joined(value) if isinstance(value, tuple) else str(value).lower())
    try:
        own.normalize(values)  # here it sees which axes step as one
    except ValueError as error:
        raise WorkloadError(f"in {op}: {error}") from None
    task = Task.parse(str(Task(own, values | {name: _each(_range, values[name]) for name in own.varying})))
    sizes = places(own, values)
    assert sizes.keys() == task.ranges.keys()
    return task, sizes


def _each(function: Callable[[int], int], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_each(function, each) for each in value)
    return function(value) if varies(value) else value


def _range(size: int) -> int:
    return between("", *extremes(size), factor_of(size))
