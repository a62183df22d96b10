"""Matches `sum(exp(S - M) * V) / sum(exp(S - M))` over an axis of keys, for any `M` that is free of it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.language.expr import Axis, Call, Expr, Reduce, substitute
from autotune.schedule.sketch.attention.algebra import (
    Factor,
    Sum,
    Term,
    Values,
    branches,
    conjuncts,
    factors,
    number,
    only_where,
    product,
)
from autotune.schedule.sketch.attention.masks import can_sink

# What a total may be kept above, or have added. With the peak taken off, it is at least one or else zero.
_GUARDS = {"maximum": 1, "add": 1e-6}
_GUARD_WITH_NO_PEAK = 1e-20
_LOWEST_PEAK = -1e30


class WeightedMean(NamedTuple):
    key: Axis
    column: Axis
    score: Sum
    value: Expr
    outside: list[Factor]  # that multiply the mean


@dataclass
class _Weight:
    """`exp(exponent)` times other factors."""

    values: Values
    key: Axis
    exponent: Sum = field(default_factory=Sum)
    others: list[Factor] = field(default_factory=list)

    def multiply(self, expr: Expr, power: int = 1, column: Axis | None = None) -> None:
        """What depends on `column` is a value, and its tensors stay closed."""
        for each, own in factors(expr, power):
            self._multiply_inlined(each if column in each.free_axes else self.values.inlined(each), own, column)

    def _multiply_inlined(self, expr: Expr, power: int, column: Axis | None) -> None:
        for each, own in factors(expr, power):
            if own > 0 and (kept := next((way for way in branches(each) if way[2] == 0), None)):
                self.exponent.conditions += conjuncts(self.values.inlined(kept[0]))
                self.multiply(kept[1], 1, column)
            elif column not in each.free_axes and (found := _exponent(each)):
                self.exponent.add(found[1], found[0] * own)
            elif number(each) != 1:
                self.others.append((each, own))
        for term in list(self.exponent.terms):  # a log-sum-exp holds the total
            match term:
                case (sign, Call("log", (inner,))) if math.isclose(abs(sign), 1) and self.key not in inner.free_axes:
                    self.exponent.terms.remove(term)
                    self.others += factors(inner, round(sign))


def _exponent(expr: Expr) -> Term | None:
    match expr:
        case Call("exp", (inner,)):
            return 1, inner
        case Call("pow", (base, inner)) if (own := number(base)) and 1 < own < math.inf:
            return math.log(own), inner
    return None


def _over_keys(expr: Expr, op: str, key: Axis) -> Expr | None:
    """The body, if it is such a reduction over as many as there are keys."""
    if isinstance(expr, Reduce) and expr.op == op and [axis.extent for axis in expr.axes] == [key.extent]:
        return substitute(expr.body, {expr.axes[0]: key})
    return None


def _unguarded(expr: Expr) -> tuple[Expr, str, float]:
    """The other side of a maximum or a sum with a number, and those."""
    if isinstance(expr, Call) and expr.op in _GUARDS:
        for inner, other in (expr.args, expr.args[::-1]):
            if (own := number(other)) is not None:
                return inner, expr.op, own
    return expr, "", 0


def _are_equal(values: Values, left: list[Term], right: list[Term]) -> bool:
    gaps: dict[int, float] = defaultdict(float)
    for sign, terms in ((1, left), (-1, right)):
        for coefficient, each in terms:
            gaps[values.key(each)] += sign * coefficient
    return all(abs(gap) < 1e-12 for gap in gaps.values())


def _below_peak(values: Values, exponent: Sum, key: Axis) -> Sum | None:
    """The scores, if the exponent is those less their own maximum."""
    for term in exponent.terms:
        inner, guard, least = _unguarded(term[1])
        is_plain = not guard or (guard == "maximum" and least <= _LOWEST_PEAK)
        if term[0] < 0 and is_plain and (body := _over_keys(inner, "maximum", key)) is not None:
            (scores := Sum()).add(values.inlined(body), -term[0])
            hide_alike = set(map(values.key, scores.conditions)) == set(map(values.key, exponent.conditions))
            if hide_alike and _are_equal(values, [*scores.terms, term], exponent.terms):
                return scores
    return None


def _scores(weight: _Weight, divisor: Expr) -> tuple[Sum, list[Factor]] | None:
    """If `divisor` is the total of the weight's exponentials: their scores, and the total's further factors."""
    values, key = weight.values, weight.key
    inner, guard, least = _unguarded(divisor)
    if (body := _over_keys(inner, "add", key)) is None:
        return None
    (total := _Weight(values, key)).multiply(body)
    exponent = total.exponent
    if (
        any(guard or key in each.free_axes for each, _ in total.others)
        or not _are_equal(values, exponent.terms, weight.exponent.terms)
        or not set(map(values.key, exponent.conditions)) <= set(map(values.key, weight.exponent.conditions))
    ):
        return None
    if scores := _below_peak(values, exponent, key):
        return (scores, total.others) if not guard or 0 <= least <= _GUARDS[guard] else None
    scores = Sum([term for term in exponent.terms if key in term[1].free_axes], exponent.conditions)
    is_harmless = not guard or (0 <= least <= _GUARD_WITH_NO_PEAK and not can_sink(scores.terms, key))
    return (scores, total.others) if is_harmless else None


def weighted_means(values: Values, expr: Expr) -> Iterator[WeightedMean]:
    """The ways in which `expr` is one, times other factors."""
    outer = factors(values.inlined(expr))
    for at, (node, power) in enumerate(outer):
        if power < 0 or not isinstance(node, Reduce) or node.op != "add" or len(node.axes) > 1:
            continue
        [key], body = node.axes, node.body
        while (inner := values.opened(body)) is not None:
            body = inner
        for column in reversed(node.free_axes):
            (weight := _Weight(values, key, others=outer[:at] + outer[at + 1 :])).multiply(body, 1, column)
            yield from _normalised(weight, column)


def _normalised(weight: _Weight, column: Axis) -> Iterator[WeightedMean]:
    values, key = weight.values, weight.key
    inside = [factor for factor in weight.others if key in factor[0].free_axes]
    outside = [factor for factor in weight.others if key not in factor[0].free_axes]
    own = {axis for each, _ in inside if column in each.free_axes for axis in each.free_axes}
    for at, (divisor, power) in enumerate(outside):
        if power < 0 and own and column not in divisor.free_axes and (found := _scores(weight, divisor)):
            score, further = found
            hidden = set(map(values.key, score.conditions))
            zeroed = [each for each in weight.exponent.conditions if values.key(each) not in hidden]
            value = only_where(zeroed, product(inside), 0.0)
            if set(value.free_axes) <= own:  # dropout, say, would make the values as many as the scores
                rest = [*outside[:at], *outside[at + 1 :], *((each, -sign) for each, sign in further)]
                yield WeightedMean(key, column, score, value, rest)
