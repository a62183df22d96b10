"""An element-wise function in postfix form, as in `a/b/sigmoid/mul`. That needs no comma, and no quotes in a shell."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from autotune.language.expr import Expr, as_expr, call, compute, tensor
from autotune.language.network.common import parse_real
from autotune.language.reference import Array, evaluate
from autotune.language.tail import ACTIVATIONS

OPERANDS = ("a", "b", "c", "d", "e", "f")
LONGEST = 64  # words

Formula = tuple[str | float, ...]

_UNARY: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, name) for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos")},
    **ACTIVATIONS,
    "abs": abs,
    "softplus": lambda x: call("maximum", x, 0) + call("log", 1 + call("exp", -abs(x))),
}
_BINARY: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, name) for name in ("add", "sub", "mul", "div", "pow", "maximum", "minimum")},
    "leaky": lambda x, slope: call("where", x < 0, x * slope, x),
}
_CHEAP = {"add", "sub", "mul", "maximum", "minimum", "abs", "leaky", "relu", "relu6", "hardswish"}


def parse(text: str) -> Formula:
    words = text.split("/")
    if len(words) > LONGEST:
        raise ValueError(f"a formula has at most {LONGEST} words")
    formula = tuple(word if word in (*OPERANDS, *_UNARY, *_BINARY) else parse_real(word) for word in words)
    expression(formula, [as_expr(0.0)] * len(OPERANDS))
    return formula


def spell(formula: Formula) -> str:
    return "/".join(word if isinstance(word, str) else repr(float(word)) for word in formula)


def expression(formula: Formula, operands: Sequence[Expr]) -> Expr:
    stack: list[Expr] = []
    for word in formula:
        if not isinstance(word, str):
            stack.append(as_expr(float(word)))
        elif word in OPERANDS:
            stack.append(operands[OPERANDS.index(word)])
        elif len(stack) < (count := 1 if word in _UNARY else 2):
            raise ValueError(f"{word} comes before its arguments")
        else:
            stack[-count:] = [(_UNARY | _BINARY)[word](*stack[-count:])]
    if len(stack) != 1:
        raise ValueError("a formula must leave one value")
    return stack[0]


def composed(formula: Formula, operands: Sequence[Formula]) -> Formula:
    """With a formula in the place of each operand."""
    replacements: dict[str | float, Formula] = dict(zip(OPERANDS, operands, strict=False))
    return tuple(part for word in formula for part in replacements.get(word, (word,)))


def is_cheap(formula: Formula) -> bool:
    return all(word in _CHEAP or word in OPERANDS for word in formula if isinstance(word, str))


def values_of(formula: Formula, operands: Sequence[Array]) -> Array:
    """In float64, with broadcasting."""
    arrays = dict(zip(OPERANDS, np.broadcast_arrays(*operands), strict=False))
    shape, size = arrays["a"].shape, arrays["a"].size
    inputs = [tensor(name, (size,), "float32") for name in arrays]
    result = compute("out", (size,), "float32", lambda i: expression(formula, [each[i] for each in inputs]))
    return evaluate(result, arrays).reshape(shape)
