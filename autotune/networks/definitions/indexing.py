"""Reads by indices from data. A negative index counts from the end, and one out of range reads zero."""

from collections.abc import Sequence
from typing import Any

from autotune.language.expr import Expr
from autotune.language.indices import from_the_front
from autotune.networks.definitions.elements import broadcast_read
from autotune.networks.definitions.positions import replaced
from autotune.networks.graph import Graph, Readable, Value
from autotune.networks.lengths import broadcast_shapes


def take(graph: Graph, x: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    """`x[..., i, j, ...]` in NumPy, with index tensors for neighbouring axes from `axis` on. One is an embedding."""
    picked, count = broadcast_shapes(*(each.shape for each in indices)), len(indices)

    def element(own: Readable, *given: Any) -> Expr:
        at, end = given[count:], axis + len(picked)
        read = (broadcast_read(each, index.shape, at[axis:end]) for each, index in zip(given, indices, strict=False))
        return own[(*at[:axis], *map(from_the_front, read, x.shape[axis:]), *at[end:])]

    return graph.compute([x, *indices], (*x.shape[:axis], *picked, *x.shape[axis + count :]), x.dtype, element)


def take_along(graph: Graph, x: Value, indices: Value, axis: int) -> Value:
    """An index for each element of the result, as in `torch.gather`."""

    def element(own: Readable, index: Readable, *at: Expr) -> Expr:
        return own[replaced(at, axis, from_the_front(index[at], x.shape[axis]))]

    return graph.compute([x, indices], indices.shape, x.dtype, element)


def take_points(graph: Graph, x: Value, points: Value, batch: int = 0) -> Value:
    """The last axis of `points` holds coordinates in the axes of `x` that follow the `batch` which the two share."""
    *outer, count = points.shape

    def element(own: Readable, point: Readable, *at: Expr) -> Expr:
        picked = (from_the_front(point[(*at[: len(outer)], n)], x.shape[batch + n]) for n in range(count))
        return own[(*at[:batch], *picked, *at[len(outer) :])]

    return graph.compute([x, points], (*outer, *x.shape[batch + count :]), x.dtype, element)
