"""Interpolation that `net.resize` lacks: cubic, with antialiasing, and at positions from data."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, mul
from typing import NamedTuple

from autotune.language.expr import Expr, ExprLike, as_expr, as_float, call, converted, reciprocal
from autotune.language.functions import maximum, minimum, where
from autotune.networks.definitions.functions import floor
from autotune.networks.definitions.positions import replaced
from autotune.networks.graph import Graph, Readable, Value

_FARTHEST = 2.0**24  # pixels; a position beyond is held there, so that it fits an index


class Filter(NamedTuple):
    reach: int
    weight: Callable[[Expr], Expr]  # of a distance


LINEAR = Filter(1, lambda d: maximum(1 - d, 0))


def cubic(a: float = -0.75) -> Filter:
    return Filter(2, lambda d: where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * minimum(d - 2, 0) ** 2))


def _clamped(x: Expr, low: ExprLike, high: ExprLike) -> Expr:
    return minimum(maximum(x, low), high)


def resampled(
    graph: Graph,
    x: Value,
    axis: int,
    length: int,
    mapping: Sequence[int],
    by: Filter,
    widening: float = 1,
    repeats_edge: bool = True,
) -> Value:
    """Along one axis, with `net.resize`'s step, start and unit. A filter is widened to antialias."""
    (step, start, unit), old, reach = mapping, x.shape[axis], math.ceil(by.reach * widening)

    def element(own: Readable, *at: Expr) -> Expr:
        position, weights, terms = at[axis] * step + start, [], []
        whole, rest = position // unit, as_float(position % unit) * reciprocal(unit)
        for tap in range(1 - reach, reach + 1):
            index, distance = whole + tap, tap - rest if tap > 0 else rest - tap
            weight = by.weight(distance if widening == 1 else distance / widening)
            weights.append(weight if repeats_edge else where((index >= 0) & (index < old), weight, 0))
            terms.append(weights[-1] * own[replaced(at, axis, _clamped(index, 0, old - 1))])
        return reduce(add, terms) if repeats_edge and widening == 1 else reduce(add, terms) / reduce(add, weights)

    return graph.compute([x], replaced(x.shape, axis, length), x.dtype, element)


def nearest(graph: Graph, x: Value, shape: Sequence[int], mappings: Sequence[Sequence[int]]) -> Value:
    """Of any type, with `net.resize`'s step, start and unit for each axis."""

    def element(own: Readable, *at: Expr) -> Expr:
        axes = zip(at, x.shape, shape, mappings, strict=True)
        return own[
            tuple(
                i if (old, step, start) == (new, unit, 0) else _clamped((i * step + start) // unit, 0, old - 1)
                for i, old, new, (step, start, unit) in axes
            )
        ]

    return graph.compute([x], shape, x.dtype, element)


def grid_sample(graph: Graph, x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """`mode` is `nearest`, `linear` or `cubic`, and `padding` is `zeros`, `border` or `reflection`."""
    sides, by = x.shape[2:], cubic() if mode == "cubic" else LINEAR

    def inside(index: Expr, side: int) -> Expr:
        if padding == "reflection":
            period = maximum(2 * side - 2, 1) if align_corners else as_expr(2 * side)
            folded = index % period
            return minimum(folded, 2 * side - 1 - align_corners - folded)
        return _clamped(index, 0, side - 1) if padding == "border" else index

    def taps(share: Expr, side: int) -> list[tuple[Expr, ExprLike]]:
        position = (share + 1) * 0.5 * (side - 1) if align_corners else ((share + 1) * side - 1) * 0.5
        position = _clamped(position, -_FARTHEST, _FARTHEST)
        if mode == "nearest":
            if padding == "reflection":  # first, since that decides which neighbour is even
                low, span = (0.0, maximum(side - 1, 1)) if align_corners else (-0.5, as_expr(side))
                distance = abs(position - low)
                distance -= floor(distance / (2 * span)) * (2 * span)
                position = minimum(distance, 2 * span - distance) + low
            index = converted(call("round", position), "int32")
            return [(index if padding == "zeros" else _clamped(index, 0, side - 1), 1)]
        whole, offsets = floor(position), range(1 - by.reach, by.reach + 1)
        first, rest = converted(whole, "int32"), position - whole
        return [(inside(first + n, side), by.weight(n - rest if n > 0 else rest - n)) for n in offsets]

    def element(own: Readable, shares: Readable, n: Expr, c: Expr, *at: Expr) -> Expr:
        by_axis = [taps(shares[(n, *at, len(sides) - 1 - axis)], side) for axis, side in enumerate(sides)]
        corners = (tuple(zip(*corner, strict=True)) for corner in itertools.product(*by_axis))
        return as_expr(reduce(add, (reduce(mul, weights, own[(n, c, *indices)]) for indices, weights in corners)))

    return graph.compute([x, grid], (*x.shape[:2], *grid.shape[1:-1]), x.dtype, element)
