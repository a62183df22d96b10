"""Functions of a float that the language has no word for. `elements.mapped` applies them."""

import math
from collections.abc import Callable

from autotune.language.expr import Expr, as_float, call, converted
from autotune.language.functions import cos, exp, log, sin, sqrt, where

_ALL_WHOLE = 2.0**23  # from here on, every float32 is
_SQUARE_ALONE = 1e8  # from here on, one is nothing beside a number's square


def truncate(x: Expr) -> Expr:
    return where(abs(x) < _ALL_WHOLE, as_float(converted(x, "int32")), x)


def floor(x: Expr) -> Expr:
    whole = truncate(x)
    return where(x < whole, whole - 1, whole)


def _signed(size: Expr, x: Expr) -> Expr:
    return where(x < 0, -size, size)


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, x))


def atan(x: Expr) -> Expr:
    """A guess within 0.005, plus the tangent of what it lacks, which cubes the error."""
    size = abs(x)
    small = where(size > 1, 1 / size, size)
    guess = small / (1 + 0.28 * small * small)
    sine, cosine = sin(guess), cos(guess)
    angle = guess + (small * cosine - sine) / (cosine + small * sine)
    return _signed(where(size > 1, math.pi / 2 - angle, angle), x)


def _sinh(x: Expr) -> Expr:
    """Through half the argument, so that it overflows only where the result does."""
    half = call("expm1", abs(x) * 0.5)
    return _signed(half * (0.5 + 0.5 / (half + 1)) * (half + 1 + 1 / (half + 1)), x)


def _cosh(x: Expr) -> Expr:
    half = exp(abs(x) * 0.5)
    return half * 0.5 * half + 0.5 / half / half


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    near = call("log1p", size + size * size / (1 + sqrt(1 + size * size)))
    return _signed(where(size > _SQUARE_ALONE, log(size) + math.log(2), near), x)


def _acosh(x: Expr) -> Expr:
    return where(x > _SQUARE_ALONE, log(x) + math.log(2), call("log1p", x - 1 + sqrt(x - 1) * sqrt(x + 1)))


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "acos": lambda x: 2 * atan(sqrt((1 - x) / (1 + x))),
    "acosh": _acosh,
    "asin": lambda x: atan(x / sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": atan,
    "atanh": lambda x: (call("log1p", x) - call("log1p", -x)) * 0.5,
    "ceil": lambda x: -floor(-x),
    "cosh": _cosh,
    "floor": floor,
    "round": lambda x: call("round", x),
    "sign": sign,
    "sinh": _sinh,
    "tan": lambda x: sin(x) / cos(x),
}
