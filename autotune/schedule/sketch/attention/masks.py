"""Turns the conditions that hide scores into bounds on the keys, so that a core skips whole tiles."""

from collections.abc import Callable
from dataclasses import dataclass, field

from autotune.codegen.lowering import lower_index
from autotune.language.expr import Axis, Call, Const, Expr, Reduce, accesses, call
from autotune.schedule.sketch.attention.algebra import Sum, Term, Values, conjuncts, number
from autotune.schedule.sketch.attention.combination import Combination
from autotune.spec.index import ALWAYS, Index, as_index, below, variable
from autotune.spec.sizes import between, highest

_AS_GOOD_AS_HIDDEN = -1e7  # so -1e9 is, also after a scale
_SUNK = -40  # a score whose exponential may be lost beside a tiny number


@dataclass
class Bounds:
    """As `Attention` has them."""

    begins: list[Expr] = field(default_factory=list)
    ends: list[Expr] = field(default_factory=list)
    lengths: list[Expr] = field(default_factory=list)


def can_sink(terms: list[Term], key: Axis) -> bool:
    """Whether something beside the product, such as a mask that is read, may make all of a row's scores very low."""

    def visit(node: Expr) -> bool:
        if isinstance(node, Call):
            return any(map(visit, node.args))
        is_read = not isinstance(node, Reduce) and bool(accesses(node)) and key in node.free_axes
        return is_read or (node.dtype.is_float and (number(node) or 0) < _SUNK)

    return any(coefficient < _SUNK or visit(each) for coefficient, each in terms)


def bounded(values: Values, score: Sum, query: Axis, key: Axis) -> tuple[Sum, Bounds]:
    """What is left of the score, and the bounds that take the place of its conditions."""
    lenient = Sum(conditions=list(score.conditions))
    for coefficient, each in score.terms:
        lenient.add(each, coefficient, _AS_GOOD_AS_HIDDEN)
    # A very low number hides a key only if the row has another to see.
    rest, bounds = _solved(values, lenient, query, key)
    is_known = not (rest.conditions or bounds.lengths or can_sink(rest.terms, key))
    if is_known and all(
        _always_below(a, b) for a in (Const(0), *bounds.begins) for b in (Const(key.extent), *bounds.ends)
    ):
        return rest, bounds
    return _solved(values, score, query, key)


def _solved(values: Values, score: Sum, query: Axis, key: Axis) -> tuple[Sum, Bounds]:
    rest, bounds = Sum(score.terms), Bounds()
    for condition in {values.key(each): each for each in score.conditions}.values():
        found = _Solver(values, key).limits(condition)
        for is_end, limit in found or ():
            if limit.is_index and Combination.of(values, limit).never_falls(query):
                if not (_always_below(Const(key.extent - 1), limit) if is_end else _always_below(limit, Const(1))):
                    (bounds.ends if is_end else bounds.begins).append(limit)
            elif is_end and query not in limit.free_axes:
                bounds.lengths.append(limit)
            else:
                found = None
        if found is None:
            rest.conditions.append(condition)
    return rest, bounds


def _always_below(left: Expr, right: Expr) -> bool:
    """The simplifier knows that a variable is below its axis's length, and how a size's quotients round."""
    kinds: tuple[Callable[[str, int], Index], ...] = (
        lambda name, extent: variable(name, 0, highest(extent) - 1, extent),
        lambda name, extent: as_index(between(name, 0, highest(extent) - 1)),
    )
    gap = left - right
    points = ({axis: kind(f".{at}", axis.extent) for at, axis in enumerate(gap.free_axes)} for kind in kinds)
    return any(below(lower_index(gap, point), 0) == ALWAYS for point in points)


Limits = list[tuple[bool, Expr]]  # for each: whether keys lie below it, or else from it on


@dataclass(frozen=True)
class _Solver:
    """Its methods give limits that say just what a condition says, or None."""

    values: Values
    key: Axis

    def limits(self, condition: Expr, holds: bool = True) -> Limits | None:
        match condition:
            case Call("not", (inner,)):
                return self.limits(inner, not holds)
            case Call("and" | "or" as op, args) if (op == "or") == holds:
                return _either(*(_all(*map(self.limits, conjuncts(arg, holds))) for arg in args))
            case Call("less" | "less_equal" | "equal" as op, args):
                left, right = map(_uncast, args)
                if left.dtype.is_float or right.dtype.is_float:
                    return None
                if op == "equal":
                    return _all(self._negative(left - right - 1), self._negative(right - left - 1)) if holds else None
                gap = left - right - int(op == "less_equal")
                return self._negative(gap if holds else -1 - gap)
        return None

    def _negative(self, gap: Expr) -> Limits | None:
        own, rest = Combination.of(self.values, gap).split(self.key)
        if len(own) != 1:
            return None
        [(step, atom)] = own
        is_end = step > 0
        limit = rest.times(-1, step - 1).over(step) if is_end else rest.times(1, -step).over(-step)

        def beyond(inner: Expr, edge: Expr) -> Limits | None:
            return self._negative(inner - edge if is_end else edge - inner - 1)

        match atom:
            case Axis():
                return [(is_end, limit)]
            case Call("floordiv", (inner, divisor)) if atom.is_index:
                return beyond(inner, limit * divisor)
            case Call("maximum" | "minimum" as op, args):
                return (_all if (op == "maximum") == is_end else _either)(*(beyond(arg, limit) for arg in args))
        return None


def _uncast(side: Expr) -> Expr:
    """Positions may have been stored."""
    match side:
        case Call("as_int32" | "as_int64" | "as_float32", (inner,)) if inner.is_index:
            return inner
    return side


def _all(*parts: Limits | None) -> Limits | None:
    return None if None in parts else [limit for part in parts for limit in part or ()]


def _either(*parts: Limits | None) -> Limits | None:
    match parts:
        case [[(is_end, left)], [(other, right)]] if is_end == other:
            return [(is_end, call("maximum" if is_end else "minimum", left, right))]
    return None
