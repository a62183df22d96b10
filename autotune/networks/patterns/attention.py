"""Attention: a product, any scales and masks, a softmax, and a product with the values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autotune.language.elementwise import A
from autotune.language.expr import Expr
from autotune.networks.definitions.transformer import attention, can_attend
from autotune.networks.graph import Node, Value
from autotune.networks.lengths import same_shapes
from autotune.networks.patterns.masks import HIDES, Mask, added, combined
from autotune.networks.patterns.spelling import Leaf, Spelling
from autotune.spec.sizes import varies

_MOST_STEPS = 8  # between the scores and their softmax


class _Scores(NamedTuple):
    product: Node
    scale: float
    masks: tuple[Mask, ...]


def as_attention(s: Spelling, y: Value) -> Value | None:
    """It may end in a cast: without a kernel of its own, PyTorch attends in float32 between two."""
    last = _product(s, y) or _product(s, s.value(Leaf(y)))
    if not last or not (softmax := _softmax(s, Leaf(last.inputs[0]))):
        return None
    if not (scores := _scores(s, Leaf(softmax.inputs[0]), softmax.output.shape)):
        return None
    if not s.only_feeds(scores.product.output, y):
        return None
    swapped = (*range(len(last.output.shape) - 2), -1, -2)
    (q, q_scale), (k, k_scale) = (_unscaled(s, each) for each in scores.product.inputs[:2])
    q, k, v = (_uncast(s, each, y.dtype) for each in (q, k, last.inputs[1]))
    v, scale = s.graph.view(v, lambda array: array.transpose(swapped)), scores.scale * q_scale * k_scale
    lead = _batch_and_heads([y.shape, *(each.scores for each in scores.masks), *(x.shape for x in s.reshaped_from(q))])
    q, k, v = (s.reshaped(each, (*lead, *each.shape[-2:])) for each in (q, k, v))
    if (grouped := [without_repeats(s, each) for each in (k, v)])[0].shape[1] == grouped[1].shape[1]:
        k, v = grouped
    if not can_attend(q, k, v) or not 0 < scale < math.inf or any(x.dtype != y.dtype for x in (q, k, v) if not x.data):
        return None
    mask, causal = combined(s, scores.masks, (*q.shape[:3], k.shape[2]))
    is_usual = math.isclose(scale, q.shape[3] ** -0.5, rel_tol=1e-6)  # exporters round it, or its root
    return s.reshaped(attention(s.graph, q, k, v, mask, causal, None if is_usual else scale), y.shape)


def _made_by(s: Spelling, value: Value | None, op: str) -> Node | None:
    """Through reshapes that keep its matrices."""
    alike = (x for x in s.reshaped_from(value) if same_shapes(x.shape[-2:], value.shape[-2:])) if value else ()
    return next(filter(None, (s.maker(x, op) for x in alike)), None)


def _product(s: Spelling, value: Value | None) -> Node | None:
    node = _made_by(s, value, "batch_matmul")
    return node if node and node.formula is A and not any(node.inputs[2:]) else None


def _behind_reshapes(s: Spelling, term: Expr) -> Value | None:
    if not (value := s.value(term)):
        return None
    source = [x for x in s.reshaped_from(value) if same_shapes(x.shape[-2:], value.shape[-2:])][-1]
    return value if source is value else _behind_reshapes(s, Leaf(source))


def _softmax(s: Spelling, term: Expr) -> Node | None:
    """Exporters put zeros in place of the NaN of a query with no key, as the workload does."""
    if not (value := _behind_reshapes(s, term)):
        return None
    if choice := s.arguments(Leaf(value), "where"):
        node = _softmax(s, choice[2]) if s.number(choice[1]) == 0 else None
        return node if node and _finds_empty_rows(s, choice[0], choice[2], node) else None
    node = s.maker(value, "reduce")
    is_softmax = node and (node.settings["kind"], tuple(node.settings["axes"])) == ("softmax", (len(value.shape) - 1,))
    return node if is_softmax else None


def _finds_empty_rows(s: Spelling, condition: Expr, weights: Expr, softmax: Node) -> bool:
    """By the NaN among their weights, or as PyTorch does, by their largest score."""
    if tested := [x for test in s.arguments(condition, "not") for x in s.arguments(test, "equal")]:
        return all(s.same(x, weights) for x in tested)
    peak, lowest = s.arguments(condition, "equal") or (condition, condition)
    node = s.maker(value, "reduce") if (value := s.value(peak)) and s.number(lowest) == -math.inf else None
    return bool(node and node.inputs == softmax.inputs and node.settings == softmax.settings | {"kind": "max"})


def _scores(s: Spelling, term: Expr, shape: tuple[int, ...], steps: int = _MOST_STEPS) -> _Scores | None:
    """`shape` is what the term must have, since scores that are broadcast would need more products."""
    given = s.value(term)
    if not steps or (given and not same_shapes(given.shape, shape)):
        return None
    if value := _behind_reshapes(s, term):
        if product := _product(s, value):
            return _Scores(product, 1.0, ())
        term, shape = Leaf(value), value.shape
    if (scaled := s.scaled(term)) and scaled[1] > 0 and (inner := _scores(s, scaled[0], shape, steps - 1)):
        masks = tuple(each._replace(factor=each.factor * scaled[1]) for each in inner.masks)
        return _Scores(inner.product, inner.scale * scaled[1], masks)
    ways = [(x, added(s, mask, shape)) for x, other in s.pairs(term, "add") if (mask := s.value(other))]
    if (choice := s.arguments(term, "where")) and (condition := s.value(choice[0])) and condition.dtype == "bool":
        for kept, other, keeps in ((choice[1], choice[2], True), (choice[2], choice[1], False)):
            if (fill := s.number(other)) is not None and fill <= HIDES:
                ways.append((kept, Mask(condition, shape, fill, keeps)))
    for x, own in ways:
        if inner := _scores(s, x, shape, steps - 1):
            return inner._replace(masks=(*inner.masks, own))
    return None


def _unscaled(s: Spelling, value: Value) -> tuple[Value, float]:
    if (view := s.maker(value, "view")) and not view.inputs[0].data:
        source, factor = _unscaled(s, view.inputs[0])
        return (value if source is view.inputs[0] else s.graph.view(source, view.settings["rearrange"])), factor
    x, factor = s.scaled(Leaf(value)) or (None, 1.0)
    if isinstance(x, Leaf) and (x.value.shape, x.value.dtype) == (value.shape, value.dtype):
        return x.value, factor
    return value, 1.0


def _uncast(s: Spelling, value: Value, dtype: str) -> Value:
    """What it was widened from, if that has `dtype`."""
    if value.dtype == dtype or not (node := s.maker(value)) or len(node.inputs) != 1 or node.inputs[0].data:
        return value
    if node.op == "view":
        source = _uncast(s, node.inputs[0], dtype)
        return value if source is node.inputs[0] else s.graph.view(source, node.settings["rearrange"])
    is_cast = s.value(Leaf(value)) is s.value(Leaf(source := node.inputs[0]))
    return source if is_cast and (source.shape, source.dtype) == (value.shape, dtype) else value


def _batch_and_heads(shapes: Sequence[tuple[Any, ...]]) -> tuple[int, int]:
    """Of the first of them that tells the two apart. Heads cannot vary."""
    count, queries = math.prod(shapes[0][:-2]), shapes[0][-2]
    for shape in (each for each in shapes if len(each) > 3 and not varies(each[-3])):
        if same_shapes((math.prod(shape[:-2]), shape[-2]), (count, queries)):
            return math.prod(shape[:-3]), shape[-3]
    return count, 1


def without_repeats(s: Spelling, x: Value) -> Value:
    """Keys or values with one head for each group of queries."""
    for source in s.reshaped_from(x):
        is_split = len(source.shape) == 5 and same_shapes(
            (source.shape[0], *source.shape[3:]), (x.shape[0], *x.shape[2:])
        )
        if is_split and 2 in s.repeats(source):
            return s.reshaped(s.narrowed(source, {2}), (x.shape[0], source.shape[1], *x.shape[2:]))
    return s.narrowed(x, s.repeats(x) & {1})
