"""Takes expressions apart into factors, terms and conditions, however they were spelled."""

import math
from dataclasses import dataclass, field

import numpy as np

from autotune.language.expr import Access, Axis, Call, Const, Expr, Reduce, call, reductions, substitute
from autotune.language.reference import values_over
from autotune.schedule.sketch import forms
from autotune.schedule.sketch.draft import Draft
from autotune.spec.dtypes import BOOL, FLOATS
from autotune.spec.sizes import varies

Term = tuple[float, Expr]  # a coefficient, and what it multiplies
Factor = tuple[Expr, int]  # with a power of 1 or -1

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "and", "or", "equal")


class Values:
    """Looks through a draft's tensors, and tells when two expressions are the same."""

    def __init__(self, draft: Draft) -> None:
        self._tensors = {each.name: each for each in draft.pending if not draft.is_marked("stored", each)}
        self._numbers: dict[object, int] = {}
        self._known: dict[tuple[Expr, tuple[Axis, ...]], int] = {}
        self._inlined: dict[int, Expr] = {}

    def key(self, expr: Expr, bound: tuple[Axis, ...] = ()) -> int:
        """Equal for equal structures. `bound` are the axes of the reductions around it."""
        if (expr, bound) not in self._known:
            self._known[expr, bound] = self._numbers.setdefault(self._structure(expr, bound), len(self._numbers))
        return self._known[expr, bound]

    def _structure(self, expr: Expr, bound: tuple[Axis, ...]) -> object:
        if isinstance(expr, Reduce):
            return expr.op, tuple(axis.extent for axis in expr.axes), self.key(expr.body, expr.axes + bound)
        parts = [self.key(child, bound) for child in expr.children]
        match expr:
            case Const(value):
                return "number", expr.is_index, value
            case Axis() if expr in bound:
                return "axis", bound.index(expr)
            case Call(op):
                return op, *(sorted(parts) if op in _COMMUTATIVE else parts)
            case Access(tensor):
                return "read", tensor.name, *parts
        return expr

    def opened(self, expr: Expr) -> Expr | None:
        """What a read of a computed tensor, or a rounding, stands for."""
        if is_rounding(expr):
            return expr.children[0]
        if isinstance(expr, Access) and expr.tensor.name in self._tensors and not (expr.data_indices or expr.limits):
            return forms.element(self._tensors[expr.tensor.name], expr)
        return None

    def inlined(self, expr: Expr) -> Expr:
        """Opened throughout, but for what lies inside reductions. Equal parts become one node."""
        if (key := self.key(expr)) not in self._inlined:
            if (inner := self.opened(expr)) is not None:
                self._inlined[key] = self.inlined(inner)
            else:
                self._inlined[key] = (
                    Call(expr.op, tuple(map(self.inlined, expr.args))) if isinstance(expr, Call) else expr
                )
        return self._inlined[key]


def is_rounding(expr: Expr) -> bool:
    """The reference leaves these out, so a kernel may."""
    is_cast = isinstance(expr, Call) and expr.op.startswith("as_")
    return is_cast and expr.dtype in FLOATS and expr.children[0].dtype.is_float


def number(expr: Expr) -> float | None:
    """Its value, if that is known while compiling."""
    if expr.free_axes or not all(
        isinstance(n, Call | Const) and not varies(getattr(n, "value", 0)) for n in expr.walk()
    ):
        return None
    with np.errstate(all="ignore"):
        return float(values_over(expr, ()))


def choice_of_numbers(expr: Expr) -> tuple[Expr, float, float] | None:
    """As `where(condition, a number, another)`, which `(1 - mask) * -1e9` is too."""
    condition = next((node for node in expr.walk() if node is not expr and node.dtype == BOOL), None)
    if condition is None:
        return None
    if_true, if_false = (number(substitute(expr, {condition: Const(value)})) for value in (1, 0))
    return None if if_true is None or if_false is None else (condition, if_true, if_false)


def branches(expr: Expr) -> list[tuple[Expr, Expr, float]]:
    """The ways to read it as `where(condition, value, a number)`."""
    if expr.dtype == BOOL:
        return [(expr, Const(1.0), 0)]
    if isinstance(expr, Call) and expr.op == "where":
        condition, if_true, if_false = expr.args
    elif found := choice_of_numbers(expr):
        condition, if_true, if_false = found[0], Const(found[1]), Const(found[2])
    else:
        return []
    ways = ((condition, if_true, number(if_false)), (~condition, if_false, number(if_true)))
    return [(own, value, other) for own, value, other in ways if other is not None]


def conjuncts(condition: Expr, holds: bool = True) -> list[Expr]:
    """Conditions that all hold just where this one does, or where it does not."""
    match condition:
        case Call("not", (inner,)):
            return conjuncts(inner, not holds)
        case Call("and" | "or" as op, args) if (op == "and") == holds:
            return [part for arg in args for part in conjuncts(arg, holds)]
    if (found := choice_of_numbers(condition)) and found[1] != found[2]:
        return conjuncts(found[0], holds == bool(found[1]))
    return [condition if holds else ~condition]


def factors(expr: Expr, power: int = 1) -> list[Factor]:
    match expr:
        case Call("mul" | "div" as op, (left, right)) if expr.dtype.is_float:
            return factors(left, power) + factors(right, power if op == "mul" else -power)
        case Call("pow", (base, Const(-1))) | Call("reciprocal", (base,)):
            return factors(base, -power)
    return [(expr, power)]


def product(parts: list[Factor]) -> Expr:
    result = forms.product_of([each for each, power in parts if power > 0 and number(each) != 1] or [Const(1.0)])
    for each in (each for each, power in parts if power < 0):
        result = result / each
    return result


@dataclass
class Sum:
    """Of terms, where all the conditions hold. Elsewhere it is minus infinity."""

    terms: list[Term] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)

    def add(self, expr: Expr, coefficient: float = 1, hidden: float = -math.inf) -> None:
        """A choice of `hidden` or lower becomes a condition."""
        for condition, value, other in branches(expr):
            if coefficient * other <= hidden:
                self.conditions += conjuncts(condition)
                return self.add(value, coefficient, hidden)
        if isinstance(expr, Call) and expr.op in ("add", "sub") and expr.dtype.is_float:
            parts = Sum()
            parts.add(expr.args[0], coefficient, hidden)
            parts.add(expr.args[1], coefficient if expr.op == "add" else -coefficient, hidden)
            # With no need it stays whole: `(1 - mask) * -1e9` in two terms would swamp the others' digits.
            self.terms += parts.terms if parts.conditions or reductions(expr) else [(coefficient, expr)]
            self.conditions += parts.conditions
            return None
        numbers, rest = [], []
        for each, power in factors(expr):
            if (own := number(each)) and math.isfinite(own):
                numbers.append(own**power)
            else:
                rest.append((each, power))
        if numbers and rest:
            self.add(product(rest), math.prod(numbers, start=coefficient), hidden)
        elif number(expr) != 0:
            self.terms.append((coefficient, expr))
        return None

    def value(self) -> Expr:
        first, *others = (each if coefficient == 1 else each * float(coefficient) for coefficient, each in self.terms)
        return only_where(self.conditions, sum(others, first), -math.inf)


def only_where(conditions: list[Expr], value: Expr, otherwise: float) -> Expr:
    for condition in conditions:
        value = call("where", condition, value, otherwise)
    return value
