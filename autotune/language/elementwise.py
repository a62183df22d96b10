"""Formulas: expressions of the operands `A` to `F`, which say what becomes of each element and not where it lies.

A formula may call functions such as gelu by name. They stay calls, for passes and workload strings to see, until
`expanded` makes it part of a definition.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from autotune.language.activations import ACTIVATIONS
from autotune.language.expr import Call, Const, Expr, as_expr, call, compute, substitute, tensor
from autotune.language.reference import Array, evaluate


@dataclass(frozen=True, eq=False)
class Operand(Expr):
    name: str


OPERANDS = {name: Operand(name) for name in "abcdef"}
A, B, C = (OPERANDS[name] for name in "abc")


def _is_one(x: Expr) -> bool:
    return isinstance(x, Const) and x.value == 1


def _log(x: Expr) -> Expr:
    """`log(1 + tiny)` keeps its digits, however a model spells it."""
    if isinstance(x, Call) and x.op == "add" and any(map(_is_one, x.args)):
        return call("log1p", x.args[1] if _is_one(x.args[0]) else x.args[0])
    return call("log", x)


def _sub(x: Expr, y: Expr) -> Expr:
    """So does `exp(tiny) - 1`."""
    if isinstance(x, Call) and x.op == "exp" and _is_one(y):
        return call("expm1", *x.args)
    return next(chain(_tails(x, 1, y, -1), _tails(y, -1, x, 1)), call("sub", x, y))


def _add(x: Expr, y: Expr) -> Expr:
    return next(chain(_tails(x, 1, y, 1), _tails(y, 1, x, 1)), call("add", x, y))


# Each is (1 + f(x)) / 2, in a form that does not cancel.
_TAILS: dict[str, Callable[[Expr], Expr]] = {
    "erf": lambda x: call("normal_cdf", x * math.sqrt(2)),
    "tanh": lambda x: ACTIVATIONS["sigmoid"](x * 2),
}


def _tails(x: Expr, x_sign: int, y: Expr, y_sign: int) -> Iterator[Expr]:
    """The signed sum, if `y` is `x` times an erf or a tanh, as in `1 + erf(a)` and `0.5 - 0.5 * tanh(a)`."""
    factors = (y.args, y.args[::-1]) if isinstance(y, Call) and y.op == "mul" else [(as_expr(1.0), y)]
    for factor, curve in factors:
        is_same = factor is x or (isinstance(factor, Const) and isinstance(x, Const) and factor.value == x.value)
        if is_same and isinstance(curve, Call) and curve.op in _TAILS:
            yield x * (_TAILS[curve.op](curve.args[0] if x_sign == y_sign else -curve.args[0]) * (2 * x_sign))


# Every other op of a formula is the language's own.
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **ACTIVATIONS,
    "abs": abs,
    "add": _add,
    "leaky": lambda x, slope: call("where", x < 0, x * slope, x),
    "softplus": lambda x: call("maximum", x, 0) + call("log1p", call("exp", -abs(x))),
    "sub": _sub,
}


def composed(formula: Expr, operands: Sequence[Expr]) -> Expr:
    """With another formula in the place of each operand."""
    return substitute(formula, dict(zip(OPERANDS.values(), operands, strict=False)))


def expanded(formula: Expr, operands: Sequence[Expr]) -> Expr:
    """As an expression of `operands`, with its named functions written out."""
    if isinstance(formula, Call) and formula.op == "log":  # before its sum is rewritten
        formula = _log(*formula.args)
    if isinstance(formula, Call):
        function = _FUNCTIONS.get(formula.op, partial(call, formula.op))
        return function(*(expanded(arg, operands) for arg in formula.args))
    if isinstance(formula, Const):
        return as_expr(float(formula.value))
    assert isinstance(formula, Operand)
    return operands[list(OPERANDS).index(formula.name)]


def ops_of(formula: Expr) -> set[str]:
    return {node.op for node in formula.walk() if isinstance(node, Call)}


def op_on(formula: Expr, *operands: Expr) -> str | None:
    """The op, if the formula is one call with just those arguments."""
    return formula.op if isinstance(formula, Call) and formula.args == operands else None


def values_of(formula: Expr, operands: Sequence[Array]) -> Array:
    """In float64, with broadcasting."""
    arrays = dict(zip(OPERANDS, np.broadcast_arrays(*operands), strict=False))
    shape, size = arrays["a"].shape, arrays["a"].size
    inputs = [tensor(name, (size,), "float32") for name in arrays]
    result = compute("out", (size,), "float32", lambda i: expanded(formula, [each[i] for each in inputs]))
    return evaluate(result, arrays).reshape(shape)
