"""Reductions of any type, and scans."""

import math
from collections.abc import Sequence
from typing import Any

from autotune.language.expr import POSITIONS, Axis, Expr, Reduce, call, converted
from autotune.networks.definitions.elements import is_nan
from autotune.networks.definitions.joining import concat
from autotune.networks.definitions.positions import replaced
from autotune.networks.graph import Graph, Readable, Value
from autotune.operators.network.reduce import REDUCTIONS
from autotune.spec.dtypes import DTYPES, FLOATS


def _widened(x: Expr, dtype: str) -> Expr:
    return x if dtype in FLOATS else converted(x, DTYPES[dtype].accumulator)


def reduced(graph: Graph, x: Value, axes: Sequence[int], kind: str, dtype: str = "") -> Value:
    """By `sum`, `max`, `min` or, of floats, `mean`. The axes stay, with a length of one."""
    shape, dtype = [1 if axis in axes else length for axis, length in enumerate(x.shape)], dtype or x.dtype
    if not axes:
        return x
    if x.dtype in FLOATS:
        return graph.add("reduce", [x], shape, dtype, axes=tuple(axes), kind=kind)
    assert kind != "mean"
    return as_definition(graph, x, axes, kind, dtype)


def as_definition(graph: Graph, x: Value, axes: Sequence[int], kind: str, dtype: str) -> Value:
    """The same as a `compute` node, which can take in others."""

    def element(own: Readable, *at: Expr) -> Expr:
        inner = {axis: Axis(x.shape[axis]) for axis in axes}
        read = own[tuple(inner.get(axis, i) for axis, i in enumerate(at))]
        result = Reduce(_widened(read, dtype), tuple(inner.values()), REDUCTIONS[kind])
        return result / result.length if kind == "mean" else result

    return graph.compute([x], [1 if axis in axes else n for axis, n in enumerate(x.shape)], dtype, element)


def position_of(graph: Graph, x: Value, axis: int, kind: str, last: bool = False) -> Value:
    """By `argmax` or `argmin`: the first such position, or the last. The axis stays, with a length of one."""
    length = x.shape[axis]

    def element(own: Readable, *at: Expr) -> Expr:
        j = Axis(length)
        found = Reduce(_widened(own[replaced(at, axis, length - 1 - j if last else j)], x.dtype), (j,), kind)
        return length - 1 - found if last else found

    assert kind in POSITIONS
    return graph.compute([x], replaced(x.shape, axis, 1), "int64", element)


def cumsum(graph: Graph, x: Value, axis: int, exclusive: bool = False, reverse: bool = False, dtype: str = "") -> Value:
    """Each element is a sum of its own, so the work grows with the square of the length."""
    dtype = dtype or x.dtype

    def element(own: Readable, *at: Expr) -> Expr:
        j = Axis(x.shape[axis])
        earlier, later = (at[axis], j) if reverse else (j, at[axis])
        counts = earlier < later if exclusive else earlier <= later
        return Reduce(call("where", counts, _widened(own[replaced(at, axis, j)], dtype), 0), (j,))

    return graph.compute([x], x.shape, dtype, element)


def top_positions(graph: Graph, x: Value, axis: int, count: int, largest: bool = True) -> Value:
    """In order, with NaN first and the earlier of equals before the later. Each place takes two passes."""
    low, high = (-math.inf, math.inf) if DTYPES[x.dtype].is_float else DTYPES[x.dtype].limits
    shape, found, previous = replaced(x.shape, axis, 1), [], list[Value]()

    def same(left: Expr, right: Expr) -> Expr:
        return call("equal", left, right) | (is_nan(left) & is_nan(right))

    def candidates(own: Readable, given: Sequence[Any]) -> tuple[Axis, Expr, Expr]:
        """`given` has the value and the position of the place before, if there is one, and then the indices."""
        at, j = given[len(given) - len(shape) :], Axis(x.shape[axis])
        value = _widened(own[replaced(at, axis, j)], x.dtype)
        if len(given) == len(shape):
            return j, value, j >= 0
        last, place = given[0][at], given[1][at]
        is_worse = (value < last if largest else value > last) | (is_nan(last) & ~is_nan(value))
        return j, value, is_worse | (same(value, last) & (j > place))

    def best(own: Readable, *given: Any) -> Expr:
        j, value, is_left = candidates(own, given)
        return Reduce(
            call("where", is_left, value, low if largest else high), (j,), "maximum" if largest else "minimum"
        )

    def first(own: Readable, wanted: Readable, *given: Any) -> Expr:
        j, value, is_left = candidates(own, given)
        return Reduce(call("where", is_left & same(value, wanted[given[-len(shape) :]]), 1, 0), (j,), "argmax")

    for _ in range(count):
        value = graph.compute([x, *previous], shape, str(DTYPES[x.dtype].accumulator), best)
        found.append(graph.compute([x, value, *previous], shape, "int64", first))
        previous = [value, found[-1]]
    return concat(graph, found, axis)
