"""Makes one mask of all that a model applies to its scores."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from autotune.language.elementwise import A, B
from autotune.language.expr import Expr, call
from autotune.networks.definitions.elements import mapped, predicate
from autotune.networks.graph import Value
from autotune.networks.lengths import same_shapes
from autotune.networks.patterns.spelling import Leaf, Spelling, padded
from autotune.networks.views import broadcast_to
from autotune.spec.sizes import variables

HIDES = -1e4  # a score this low has no weight beside an ordinary one
_ABSORBS = -1e30  # added to a score, it leaves nothing of it, as replacing the score would


class Mask(NamedTuple):
    value: Value
    scores: tuple[int, ...]  # their shape where it is applied
    fill: float | None = None  # what replaces a hidden score. With none, the value is added
    keeps: bool = True  # the truth value of the scores that stay
    factor: float = 1.0  # of the scales that follow it


def added(s: Spelling, term: Value, scores: tuple[int, ...]) -> Mask:
    """Exporters turn one mask of truth values into floats for each layer. The layers share it again."""
    choice = s.arguments(Leaf(term), "where")
    if choice and (condition := s.value(choice[0])) and condition.dtype == "bool":
        for kept, other, keeps in ((choice[1], choice[2], True), (choice[2], choice[1], False)):
            if s.number(kept) == 0 and (fill := s.number(other)) is not None and fill <= _ABSORBS:
                return Mask(condition, scores, fill, keeps)
    return Mask(term, scores)


def combined(s: Spelling, masks: Sequence[Mask], shape: tuple[int, ...]) -> tuple[Value | None, bool]:
    """The mask, and whether attention is causal besides.

    Exports give a query with no key the mean of the values, unless they hide with infinities. That is kept.
    """
    masks = [each for each in masks if not _is_constant(s, each, shape, causal=False)]
    causal = [each for each in masks if _is_constant(s, each, shape, causal=True, alone=len(masks) == 1)]
    masks = [each for each in masks if each not in causal]
    terms = [s.once(_term, each, shape, len(masks) == 1) for each in masks]
    if not terms:
        return None, bool(causal)
    return reduce(lambda left, right: s.graph.elementwise(A + B, left, right, dtype="float32"), terms), bool(causal)


def _is_constant(s: Spelling, mask: Mask, shape: tuple[int, ...], causal: bool, alone: bool = False) -> bool:
    """Whether it is known to hide the later keys and no others, or else nothing."""
    value = mask.value
    while not causal and (view := s.maker(value, "view")):  # what hides nothing does so in any view
        value = view.inputs[0]
    if not (value.data and s.graph.knows_constants) or (causal and variables(*shape[2:])):
        return False
    array = value.array() if mask.fill is None else np.where(value.array() == mask.keeps, 0, mask.fill)
    array = array.astype(np.float64) * mask.factor
    if not causal:
        return not array.any()
    queries, keys = shape[2:]
    is_hidden, is_seen = array <= (HIDES if alone else -math.inf), np.tri(queries, keys, keys - queries, dtype=bool)
    return queries <= keys and bool(np.where(is_seen, array == 0, is_hidden).all())


def _term(s: Spelling, mask: Mask, shape: tuple[int, ...], alone: bool) -> Value:
    x, graph = s.narrowed(mask.value, s.repeats(mask.value)), s.graph
    own = padded(x.shape, len(mask.scores))
    if set(own[:-2]) <= {1} or same_shapes(mask.scores, shape):
        x = s.reshaped(x, padded(own[-2:], 4) if len(own) != 4 else own)
    else:
        x = graph.in_device_memory(x, x.dtype) if x.data and variables(*shape) else x
        x = graph.view(x, lambda array: broadcast_to(array, (*mask.scores[:-2], *own[-2:])))
        x = s.reshaped(x, (*shape[:2], *own[-2:]))
    if mask.fill is None:
        return x if mask.factor == 1 else graph.elementwise(A * mask.factor, x, dtype="float32")
    if alone and mask.fill == -math.inf:
        return x if mask.keeps else predicate(graph, "not", x)
    fill = _ABSORBS if alone else mask.fill * mask.factor

    def element(holds: Expr) -> Expr:
        return call("where", holds, *((0.0, fill) if mask.keeps else (fill, 0.0)))

    return mapped(graph, element, x, dtype="float32")
