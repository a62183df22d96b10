"""Layer norm and RMS norm, with the scale and the shift that follow."""

from collections.abc import Iterator
from typing import NamedTuple

from autotune.language.expr import Expr
from autotune.networks.definitions.transformer import norm
from autotune.networks.graph import Node, Value
from autotune.networks.lengths import same_shapes
from autotune.networks.patterns.spelling import Leaf, Spelling, padded
from autotune.spec.dtypes import FLOATS


class _Norm(NamedTuple):
    x: Value
    last: Node  # of its reductions
    epsilon: float
    centred: bool

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.last.settings["axes"])


def as_norm(s: Spelling, y: Value) -> Value | None:
    if y.dtype not in FLOATS or not s.formula(y):
        return None
    for scaled, shift in _with_term(s, Leaf(y), "add"):
        for core, scale in _with_term(s, scaled, "mul"):
            if not (found := _core(s, core)) or not same_shapes(found.x.shape, y.shape):
                continue
            shapes = [padded(term.shape, len(y.shape)) for term in (scale, shift) if term]
            is_by_column = all(n == 1 or axis in found.axes for shape in shapes for axis, n in enumerate(shape))
            gains = scale or found.last.settings["kind"] != "standardize"
            if is_by_column and gains and s.only_feeds(found.last.output, y):
                return norm(s.graph, found.x, found.axes, found.epsilon, scale, shift, found.centred, y.dtype)
    return None


def _with_term(s: Spelling, term: Expr, op: str) -> Iterator[tuple[Expr, Value | None]]:
    yield from ((inner, value) for inner, other in s.pairs(term, op) if (value := s.value(other)))
    yield term, None


def _reduction(s: Spelling, term: Expr, kind: str) -> Node | None:
    value = s.value(term)
    node = value and s.maker(value, "reduce")
    return node if node and node.settings["kind"] == kind else None


def _core(s: Spelling, term: Expr) -> _Norm | None:
    if node := _reduction(s, term, "standardize"):
        x = s.value(Leaf(node.inputs[0]))
        return _Norm(x, node, node.settings.get("epsilon", 0.0), True) if x else None
    for centred, radicand in _over_roots(s, term):
        for variance, number in s.pairs(radicand, "add"):
            if (epsilon := s.number(number)) is None or not (node := _reduction(s, variance, "mean")):
                continue
            if not (squared := _squared(s, Leaf(node.inputs[0]))):
                continue
            axes = tuple(node.settings["axes"])
            if (x := _centred(s, centred, axes)) and x is _centred(s, squared, axes):
                return _Norm(x, node, epsilon, True)
            if s.same(centred, squared) and (x := s.value(centred)):
                return _Norm(x, node, epsilon, False)
    return None


def _over_roots(s: Spelling, term: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each way to read it as `a / sqrt(b)`."""
    if quotient := s.arguments(term, "div"):
        yield from ((quotient[0], radicand) for radicand in s.arguments(quotient[1], "sqrt"))
    for x, factor in s.pairs(term, "mul"):
        yield from ((x, radicand) for radicand in s.arguments(factor, "rsqrt"))
        if (quotient := s.arguments(factor, "div")) and s.number(quotient[0]) == 1:
            yield from ((x, radicand) for radicand in s.arguments(quotient[1], "sqrt"))
        if (power := s.arguments(factor, "pow")) and s.number(power[1]) == -0.5:
            yield x, power[0]


def _squared(s: Spelling, term: Expr) -> Expr | None:
    if (factors := s.arguments(term, "mul")) and s.same(*factors):
        return factors[0]
    return power[0] if (power := s.arguments(term, "pow")) and s.number(power[1]) == 2 else None


def _centred(s: Spelling, term: Expr, axes: tuple[int, ...]) -> Value | None:
    """The `x` of `x - mean(x)`."""
    if not (sides := s.arguments(term, "sub")) or not (mean := _reduction(s, sides[1], "mean")):
        return None
    return (
        s.value(sides[0]) if tuple(mean.settings["axes"]) == axes and s.same(sides[0], Leaf(mean.inputs[0])) else None
    )
