"""The activations that workloads and networks name."""

import math
from collections.abc import Callable

from autotune.language.expr import Expr, call


def _relu6(x: Expr) -> Expr:
    return call("minimum", call("maximum", x, 0), 6)


def _sigmoid(x: Expr) -> Expr:
    small = call("exp", -abs(x))
    return call("where", x < 0, small, 1) * call("reciprocal", 1 + small)


# Each is right relative to its own value: no form here cancels, or overflows on the way.
ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: call("maximum", x, 0),
    "relu6": _relu6,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "hardswish": lambda x: x * (_relu6(x + 3) * (1 / 6)),
    "gelu": lambda x: x * call("normal_cdf", x),
    "gelu_tanh": lambda x: x * _sigmoid(x * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * x * x)),
}
