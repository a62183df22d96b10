"""Writes by indices from data, into a copy. Each element looks through the indices for those that name it.

`kind` is `add`, `maximum` or `minimum` to combine, or empty to replace, where the last of equal indices wins.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_

from autotune.language.expr import Axis, Expr, Reduce, call
from autotune.language.functions import equal, where
from autotune.language.indices import from_the_front
from autotune.networks.definitions.positions import replaced
from autotune.networks.graph import Graph, Readable, Value


def _combined(kind: str, old: Expr, is_named: Expr, update: Expr, j: Axis) -> Expr:
    if kind == "add":
        return old + Reduce(where(is_named, update, 0), (j,))
    return call(kind, old, Reduce(where(is_named, update, old), (j,), kind))


def put_along(graph: Graph, x: Value, indices: Value, updates: Value, axis: int, kind: str = "") -> Value:
    """An index for each update, as in `torch.scatter`."""

    def names(index: Readable, at: Sequence[Expr], j: Axis) -> Expr:
        inside = [at[n] < length for n, length in enumerate(indices.shape) if n != axis and length != x.shape[n]]
        return reduce(and_, inside, equal(from_the_front(index[replaced(at, axis, j)], x.shape[axis]), at[axis]))

    def combined(old: Readable, index: Readable, new: Readable, *at: Expr) -> Expr:
        j = Axis(indices.shape[axis])
        return _combined(kind, old[at], names(index, at, j), new[replaced(at, axis, j)], j)

    def last(index: Readable, *at: Expr) -> Expr:
        j = Axis(indices.shape[axis])
        return Reduce(where(names(index, at, j), j, -1), (j,), "maximum")

    def picked(old: Readable, writer: Readable, new: Readable, *at: Expr) -> Expr:
        j = writer[at]
        return where(j < 0, old[at], new[replaced(at, axis, j)])

    if kind:
        return graph.compute([x, indices, updates], x.shape, x.dtype, combined)
    return graph.compute([x, graph.compute([indices], x.shape, "int32", last), updates], x.shape, x.dtype, picked)


def put_points(graph: Graph, x: Value, points: Value, updates: Value, kind: str = "") -> Value:
    """The last axis of `points` holds coordinates in the first axes of `x`."""
    count, depth = math.prod(points.shape[:-1]), points.shape[-1]
    points = graph.view(points, lambda array: array.reshape((count, depth)))
    updates = graph.view(updates, lambda array: array.reshape((count, *x.shape[depth:])))

    def names(point: Readable, at: Sequence[Expr], j: Axis) -> Expr:
        return reduce(and_, (equal(from_the_front(point[j, n], x.shape[n]), at[n]) for n in range(depth)))

    def combined(old: Readable, point: Readable, new: Readable, *at: Expr) -> Expr:
        j = Axis(count)
        return _combined(kind, old[at], names(point, at, j), new[(j, *at[depth:])], j)

    def last(point: Readable, *at: Expr) -> Expr:
        j = Axis(count)
        return Reduce(where(names(point, at, j), j, -1), (j,), "maximum")

    def picked(old: Readable, writer: Readable, new: Readable, *at: Expr) -> Expr:
        j = writer[at[:depth]]
        return where(j < 0, old[at], new[(j, *at[depth:])])

    if kind:
        return graph.compute([x, points, updates], x.shape, x.dtype, combined)
    writers = graph.compute([points], x.shape[:depth], "int32", last)
    return graph.compute([x, writers, updates], x.shape, x.dtype, picked)
