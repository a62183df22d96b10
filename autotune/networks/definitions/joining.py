"""Concatenation, padding and repetition. Floats take the workloads that are made for them."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

from autotune.language.expr import Expr, as_expr, call
from autotune.networks.definitions.elements import type_of
from autotune.networks.definitions.positions import replaced
from autotune.networks.graph import Graph, Readable, Value
from autotune.networks.lengths import same_shapes
from autotune.networks.views import broadcast_to
from autotune.operators.network.rearrange import MOST_PARTS, source_index
from autotune.spec.dtypes import FLOATS


def concat(graph: Graph, parts: Sequence[Value], axis: int) -> Value:
    first, *others = (replaced(each.shape, axis) for each in parts)
    if not all(same_shapes(first, other) for other in others):
        raise ValueError(f"the shapes {', '.join(str(each.shape) for each in parts)} do not fit together")
    starts = list(itertools.accumulate((each.shape[axis] for each in parts), initial=0))
    shape = replaced(parts[0].shape, axis, starts[-1])
    if len(parts) == 1:
        return parts[0]
    if type_of(*parts) in FLOATS:
        return graph.add("concat", parts, shape, axis=axis)
    if len(parts) > MOST_PARTS:
        return concat(graph, [concat(graph, parts[:MOST_PARTS], axis), *parts[MOST_PARTS:]], axis)

    def element(*given: Any) -> Expr:
        at = given[len(parts) :]
        *earlier, result = (given[n][replaced(at, axis, at[axis] - starts[n])] for n in range(len(parts)))
        for number in reversed(range(len(earlier))):
            result = call("where", at[axis] < starts[number + 1], earlier[number], result)
        return result

    return graph.compute(parts, shape, type_of(*parts), element)


def pad(
    graph: Graph, x: Value, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0
) -> Value:
    """`mode` is one of `net.pad`'s. No amount is negative."""
    shape = list(map(sum, zip(x.shape, before, after, strict=True)))
    padded = [axis for axis in range(len(shape)) if before[axis] or after[axis]]
    if not padded:
        return x
    if x.dtype in FLOATS and not math.isnan(value):
        return graph.add("pad", [x], shape, before=tuple(before), after=tuple(after), mode=mode, value=float(value))
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ValueError(f"there is no mode {mode!r}")

    def element(own: Readable, *axes: Expr) -> Expr:
        at = [i - amount if amount else i for i, amount in zip(axes, before, strict=True)]
        if mode != "constant":
            return own[tuple(source_index(mode, i, x.shape[n]) if n in padded else i for n, i in enumerate(at))]
        is_inside = reduce(and_, ((at[axis] >= 0) & (at[axis] < x.shape[axis]) for axis in padded))
        return call("where", is_inside, own[tuple(at)], as_expr(value if x.dtype in FLOATS else int(value)))

    return graph.compute([x], shape, x.dtype, element)


def tile(graph: Graph, x: Value, repeats: Sequence[int]) -> Value:
    """Axes of length one are left out of the view, which keeps its rank low."""
    axes = [pair for n, length in zip(repeats, x.shape, strict=True) for pair in ((1, n), (length, length))]
    spaced, spread = ([pair[side] for pair in axes if pair[1] != 1] for side in (0, 1))
    repeated = graph.view(x, lambda array: broadcast_to(array.reshape(spaced), spread))
    return graph.view(repeated, lambda array: array.reshape([n * m for n, m in zip(repeats, x.shape, strict=True)]))
