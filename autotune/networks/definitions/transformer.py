"""Attention, the norms and rotary embedding, each as one node."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autotune.language.expr import Axis, Expr, as_expr, call, converted, reciprocal, total
from autotune.networks.definitions.elements import broadcast_read
from autotune.networks.graph import Graph, Readable, Value
from autotune.networks.lengths import same, same_shapes
from autotune.operators.attention import WIDEST_HEAD
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import variables


class Norm(NamedTuple):
    """What a norm's node was made of."""

    axes: tuple[int, ...]
    epsilon: float
    scale: Value | None
    shift: Value | None
    centred: bool


def can_attend(q: Value, k: Value, v: Value) -> bool:
    """Whether the workload takes them as `q[b, heads, q, d]`, and `k` and `v` of `[b, kv_heads, kv, d]`."""
    types = {each.dtype for each in (q, k, v) if not each.data}
    if len(q.shape) != 4 or len(k.shape) != 4 or not same_shapes(k.shape, v.shape) or len(types) != 1:
        return False
    (batch, heads, _, d), (kv_batch, kv_heads, _, kv_d) = q.shape, k.shape
    if variables(heads, kv_heads, d) or not types <= set(FLOATS):
        return False
    return same(batch, kv_batch) and d == kv_d <= WIDEST_HEAD and not heads % kv_heads


def attention(
    graph: Graph,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Value:
    """As `ops.attention`, of values for which `can_attend` holds. So `causal` aligns the last query and key."""
    assert can_attend(q, k, v)
    if mask and len(mask.shape) < 4:
        shape = (1,) * (4 - len(mask.shape)) + mask.shape
        mask = graph.view(mask, lambda array: array.reshape(shape))
    return graph.add("attention", [q, k, v, *filter(None, [mask])], q.shape, causal=causal, scale=scale)


def norm(
    graph: Graph,
    x: Value,
    axes: Sequence[int],
    epsilon: float,
    scale: Value | None = None,
    shift: Value | None = None,
    centred: bool = True,
    dtype: str = "",
) -> Value:
    """Layer norm, or RMS norm if it is not `centred`. `scale` and `shift` broadcast to `x`."""
    share = reciprocal(math.prod(x.shape[axis] for axis in axes))
    terms = [(op, value) for op, value in (("mul", scale), ("add", shift)) if value]

    def element(*arguments: Any) -> Expr:
        (source, *others), at = arguments[: 1 + len(terms)], arguments[1 + len(terms) :]

        def row() -> tuple[Expr, list[Axis]]:
            own = {axis: Axis(x.shape[axis]) for axis in axes}
            by_memory = [own[axis] for axis in source.order if axis in own]
            return source[tuple(own.get(axis, index) for axis, index in enumerate(at))], by_memory

        (first, summed), (second, squared), value = row(), row(), source[at]
        if centred:
            mean = total(first, *summed) * share
            second, value = second - mean, value - mean
        value = value * call("rsqrt", total(second * second, *squared) * share + epsilon)
        for (op, term), readable in zip(terms, others, strict=True):
            value = call(op, value, broadcast_read(readable, term.shape, at))
        return value

    inputs, own = [x, *(value for _, value in terms)], Norm(tuple(axes), epsilon, scale, shift, centred)
    return graph.add("compute", inputs, x.shape, dtype or x.dtype, element=element, kind="standardize", norm=own)


def rotary(graph: Graph, x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """`x * cos + rotated(x) * sin`, where `cos` and `sin` broadcast to `x`, or have one element for each pair.

    The last axis holds pairs, as its halves or as neighbours. Rotating makes `(-b, a)` of `(a, b)`.
    """
    half = x.shape[-1] // 2

    def element(source: Readable, cosines: Readable, sines: Readable, *at: Axis) -> Expr:
        c = at[-1]
        pair, is_second = (c // 2, c % 2) if interleaved else (c % half, c // half)
        partner = source[(*at[:-1], pair * 2 + (1 - is_second) if interleaved else pair + (1 - is_second) * half)]
        sign = converted(as_expr(2 * is_second - 1), "float32")
        cosine, sine = (
            broadcast_read(own, table.shape, (*at[:-1], pair) if table.shape[-1:] == (half,) else at)
            for own, table in ((cosines, cos), (sines, sin))
        )
        return source[at] * cosine + partner * sign * sine

    return graph.add("compute", [x, cos, sin], x.shape, x.dtype, element=element, interleaved=interleaved)
