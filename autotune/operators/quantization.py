"""What dense and conv2d become with quantized arrays, each of which stands for `(codes - zero) * scale`.

After x and w come those of `scales`, `zeros`, `bias`, `residual`, `SCALING` and `QDQ` that the keys call for.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

import numpy as np

from autotune.language.definition import Definition, tolerance_of, weight_scale
from autotune.language.elementwise import OPERANDS, B, C, expanded
from autotune.language.expr import (
    Axis,
    Expr,
    Reduce,
    Tensor,
    as_expr,
    call,
    compute,
    converted,
    flat,
    substitute,
    tensor,
)
from autotune.operators import keys
from autotune.operators.keys import Key, Values
from autotune.spec.dtypes import DTYPE_ALIASES, DTYPES, FLOATS, numpy_dtype, parse_type
from autotune.spec.integers import ceil_div

FLOAT8 = "float8_e4m3fn"
# The lowest and the highest code. Four-bit ones lie two to a byte along k, the first in its low half.
LIMITS = {"uint4": (0, 15), "int4": (-8, 7), "int8": (-128, 127), "uint8": (0, 255), FLOAT8: (-448, 448)}
EIGHT_BITS = ("int8", "uint8", FLOAT8)
SCALING = ("x_scale", "x_zero", "residual_scale", "residual_zero", "out_scale", "out_zero")
QDQ = ("qdq_scale", "qdq_zero")  # of the codes that a result is rounded to, after `act` and before the residual

_LONGEST_EXACT = 1 << 16  # terms, which cannot overflow an int32
_LARGEST = float(np.finfo(np.float32).max)
_FLAG = keys.flag()

KEYS = {
    "dtype": Key(partial(parse_type, options=(*FLOATS, *EIGHT_BITS)), "float32"),
    "input_dtype": keys.one_of((*FLOATS, *EIGHT_BITS), aliases=DTYPE_ALIASES),
    "weight_dtype": keys.one_of(tuple(LIMITS), aliases=DTYPE_ALIASES),
    "group": keys.integer(None),
    "zeros": Key(_FLAG.parse, None, _FLAG.spell),
    "x_scale": keys.one_of(("each", "one", "none"), "each"),
    "x_zero": _FLAG,
    "out_zero": _FLAG,
    "qdq": keys.one_of(EIGHT_BITS, aliases=DTYPE_ALIASES),
}


def bits_of(dtype: str) -> int:
    return 8 if dtype in EIGHT_BITS else 4


def is_quantized(values: Values) -> bool:
    """Of any operator's. An input and an output of two float types count too."""
    return "weight_dtype" in values and bool(values["weight_dtype"] or values["input_dtype"])


def input_type(values: Values) -> str:
    return str(values["input_dtype"] or values["dtype"])


def has_zeros(values: Values) -> bool:
    return bool(values["weight_dtype"] == "uint4" if values["zeros"] is None else values["zeros"])


def bias_type(dtype: str, qdq: str | None) -> str:
    return dtype if dtype in FLOATS and not qdq else "float32"


def qdq_types(qdq: str | None) -> tuple[str, ...]:
    """Of those of `QDQ` that it takes."""
    return () if not qdq else ("float32",) if qdq == FLOAT8 else ("float32", qdq)


def normalize(values: Values, k: int, may_group: bool) -> None:
    x, w, out = input_type(values), values["weight_dtype"], values["dtype"]
    for key, is_possible, needed in (
        ("group", may_group, "dense: a convolution has a scale for each output channel"),
        ("group", w, "a weight_dtype"),
        ("zeros", w and w != FLOAT8, "a weight_dtype of whole numbers"),
        ("x_zero", x in ("int8", "uint8"), "an input_dtype of int8 or uint8"),
        ("out_zero", out in ("int8", "uint8"), "a dtype of int8 or uint8"),
        ("qdq", w, "a weight_dtype"),
        ("qdq", not values["epilogue"], "bias, act, residual and post in place of an epilogue"),
        ("precision", not w and x == out, "arrays of one float type"),
    ):
        if values[key] and not is_possible:
            raise ValueError(f"{key} needs {needed}")
    if x in EIGHT_BITS and not w:
        raise ValueError(f"an input of {x} needs a quantized weight, and its weight_dtype")
    values["input_dtype"] = None if x == out else x
    values["group"] = values["group"] if values["group"] and values["group"] < k else None
    values["zeros"] = None if values["zeros"] == (w == "uint4") else values["zeros"]
    values["x_scale"] = values["x_scale"] if x in EIGHT_BITS else "each"
    values["weight"] = "variable" if w else values["weight"]  # it is always constant, so that goes unsaid


def _working_type(values: Values, k: int) -> str:
    """That the sum's factors may be rounded to. With an eight-bit one, they are multiplied as they are stored."""
    x, w, out = input_type(values), values["weight_dtype"], values["qdq"] or values["dtype"]
    is_plain = not values["group"] and not has_zeros(values)
    if x in FLOATS:
        return x
    if is_plain and w == "int8" and x != FLOAT8 and k <= _LONGEST_EXACT:
        return "int8"
    if is_plain and w == x == FLOAT8 and out != "float32":  # whose tolerance their short sums would miss
        return FLOAT8
    return out if out in ("float16", "bfloat16") else "float16" if is_plain else "float32"


class _Inputs(dict[str, Tensor]):
    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def add(self, name: str, shape: tuple[int, ...], dtype: str, unchanging: bool = False) -> Tensor:
        self[name] = tensor(name, shape, dtype, unchanging)
        return self[name]


def code_at(w: Tensor, dtype: str, line: Expr, k: Expr) -> Expr:
    """Of a weight that is stored as lines along k."""
    if bits_of(dtype) == 8:
        return w[line, k]
    code = call("where", k % 2 < 1, w[line, k // 2] % 16, w[line, k // 2] // 16)
    return code if dtype == "uint4" else (code + 8) % 16 - 8


def _weight(values: Values, inputs: _Inputs, shape: tuple[int, ...], channel_axes: int, working: str) -> Tensor:
    """The sum's second factor. A scale that serves a whole line is left to the epilogue."""
    dtype, group = values["weight_dtype"], values["group"]
    if not dtype:
        return inputs.add("w", shape, working, values["weight"] == "constant")
    n, k = math.prod(shape[:channel_axes]), math.prod(shape[channel_axes:])
    if working in EIGHT_BITS:
        w = inputs.add("w", shape, dtype, True)
    elif bits_of(dtype) == 8:
        w = inputs.add("w", (n, k), dtype, True)
    else:
        w = inputs.add("w", (n, ceil_div(k, 2)), "uint8", True)
        inputs.shapes["w"] = w.shape
    for name in ("scales", "zeros")[: 1 + has_zeros(values)]:
        inputs.add(name, (n, ceil_div(k, group or k)), "float32", True)
        inputs.shapes[name] = inputs[name].shape if group else (n,)

    def decoded(*axes: Axis) -> Expr:
        line, at = flat(axes[:channel_axes]), flat(axes[channel_axes:])
        value = code_at(w, dtype, line, at)
        value = value - inputs["zeros"][line, at // (group or k)] if "zeros" in inputs else value
        return value * inputs["scales"][line, at // group] if group else value

    return w if working in EIGHT_BITS else compute("decoded", shape, working, decoded)


def define(
    values: Values,
    shapes: tuple[tuple[int, ...], ...],
    product: Callable[..., Reduce],
    epilogue: Expr,
    channel_axes: int,
    seen_as: dict[str, tuple[int, ...]],
) -> Definition:
    """`shapes` are those of x, w and the output."""
    (x_shape, w_shape, shape), dtype, qdq, inputs = shapes, values["dtype"], values["qdq"], _Inputs()
    k = math.prod(w_shape[channel_axes:])
    x, working = inputs.add("x", x_shape, input_type(values)), _working_type(values, k)
    right = _weight(values, inputs, w_shape, channel_axes, working)
    if B in epilogue.walk():
        inputs.add("bias", shape[-channel_axes:], bias_type(dtype, qdq))
    if C in epilogue.walk():
        inputs.add("residual", shape, dtype)
    rows = x_shape[0] if values["x_scale"] == "each" else 1
    if x.dtype in EIGHT_BITS and values["x_scale"] != "none":
        inputs.add("x_scale", (rows,), "float32")
    if values["x_zero"]:
        inputs.add("x_zero", (rows,), x.dtype)
    for name in ("residual", "out")["residual" not in inputs :] if dtype in EIGHT_BITS else ():
        inputs.add(f"{name}_scale", (1,), "float32")
        if values["out_zero"]:
            inputs.add(f"{name}_zero", (1,), dtype)
    for name, own in zip(QDQ, qdq_types(qdq), strict=False):
        inputs.add(name, (1,), own)

    def number(name: str, row: Axis) -> Expr:
        return inputs[name][row if name.startswith("x") and values["x_scale"] == "each" else 0]

    def less_zero(name: str, *axes: Axis) -> Expr:
        zero = f"{name}_zero"
        return inputs[name][axes] - number(zero, axes[0]) if zero in inputs else inputs[name][axes]

    left = x  # in a tensor of its own, the padding is a true zero whatever the zero point
    if "x_zero" in inputs or (x.dtype in EIGHT_BITS and working in FLOATS):
        left = compute("centred", x_shape, working if working in FLOATS else "int32", partial(less_zero, "x"))

    def element(*axes: Axis) -> Expr:
        y: Expr = product(left, right, *axes)
        factors: list[Expr] = (
            [inputs["scales"][flat(axes[-channel_axes:]), 0]] if "scales" in inputs and not values["group"] else []
        )
        factors += [number("x_scale", axes[0])] if "x_scale" in inputs else []
        # One scale for all rows meets a line's once, and not at every element.
        y = reduce(mul, [reduce(mul, factors)] if factors and values["x_scale"] == "one" else factors, y)
        residual = less_zero("residual", *axes) if "residual" in inputs else C
        residual = residual * number("residual_scale", axes[0]) if "residual_scale" in inputs else residual
        operands, rest = [y, inputs["bias"][axes[-channel_axes:]] if "bias" in inputs else B, residual], epilogue
        if qdq:
            first = epilogue.children[0] if values["post"] else epilogue
            first = first.children[0] if values["residual"] else first
            operands.append(_rounded(expanded(first, operands), qdq, *(inputs[n][0] for n in QDQ if n in inputs)))
            rest = substitute(epilogue, {first: OPERANDS["d"]})
        y = expanded(rest, operands)
        if dtype in FLOATS:
            return y
        steps = _in_steps(y, number("out_scale", axes[0]))
        return nearest_code(steps, dtype, number("out_zero", axes[0]) if values["out_zero"] else 0)

    is_rounded = working == FLOAT8 or (right.body is not None and working != "float32")
    rounding = tolerance_of("bfloat16" if working == FLOAT8 else working) / math.sqrt(k) * is_rounded
    return Definition(
        tuple(inputs.values()),
        (compute("out", shape, dtype, element),),
        shapes=seen_as | inputs.shapes,
        own_tolerance=max(map(tolerance_of, ("float32", x.dtype, dtype))),
        make_inputs=lambda rng: _drawn(rng, values, inputs, seen_as | inputs.shapes, k),
        minds_ties=dtype in EIGHT_BITS or bool(qdq),
        sum_error=2 * rounding,
    )


def has_reciprocal(scale: float) -> bool:
    """In float32. An epilogue needs that of each scale that it rounds by."""
    return abs(scale) >= 1 / _LARGEST


def _in_steps(value: Expr, scale: Expr) -> Expr:
    """A division would take longer than all the rest. An infinite reciprocal would turn a zero into a NaN."""
    return value * call("minimum", call("maximum", 1 / scale, -_LARGEST), _LARGEST)


def _rounded(value: Expr, dtype: str, scale: Expr, zero: Expr | int = 0) -> Expr:
    """To what its code stands for. Whole numbers stay floats, since a GPU converts slowly, and so a NaN stays one."""
    steps, (low, high) = _in_steps(value, scale), LIMITS[dtype]
    if dtype == FLOAT8:
        return converted(steps, dtype) * scale
    return call("minimum", call("maximum", call("round", steps), low - zero), high - zero) * scale


def code_of(value: Expr, dtype: str, scale: Expr, zero: Expr | int = 0) -> Expr:
    return nearest_code(value / scale, dtype, zero)


def nearest_code(steps: Expr, dtype: str, zero: Expr | int = 0) -> Expr:
    """Ties go to even. It saturates, and among whole numbers a NaN gives the code 0."""
    if dtype == FLOAT8:
        return converted(steps, dtype)
    code = call("round", steps)
    return converted(code + as_expr(zero) if zero else code, dtype)


def _spread(dtype: str) -> float:
    """Of the codes that `_drawn` gives."""
    return 1 if dtype in FLOATS else 100 if dtype == FLOAT8 else (LIMITS[dtype][1] - LIMITS[dtype][0]) / 3


def _drawn(
    rng: np.random.Generator, values: Values, inputs: _Inputs, shapes: dict[str, tuple[int, ...]], k: int
) -> list[Any]:
    """Every code occurs, scales differ from one to the next, and sums stay near one."""
    weight, x, out = values["weight_dtype"], input_type(values), values["dtype"]
    sizes = {"scales": weight_scale(k) / _spread(weight or x), "x_scale": 1 / _spread(x)}
    sizes["scales"] /= _spread(x) if values["x_scale"] == "none" else 1
    sizes |= dict.fromkeys(("residual_scale", "out_scale"), 1 / _spread(out))
    sizes["qdq_scale"] = 1 / _spread(values["qdq"] or out)

    def draw(name: str, shape: tuple[int, ...], dtype: str) -> Any:
        if name in sizes:
            return rng.uniform(0.25, 1.75, shape) * sizes[name]
        if name == "zeros":  # some are whole numbers, and the others are not
            return rng.integers(*LIMITS[weight], shape) + rng.random(shape) * rng.integers(2, size=shape)
        if not DTYPES[dtype].is_float:
            low, high = DTYPES[dtype].limits
            margin = 96 * name.endswith("_zero")
            return rng.integers(low + margin, high - margin, shape, dtype, endpoint=True)
        normal = rng.standard_normal(shape, np.float32)
        normal *= weight_scale(k) if name == "w" and not weight else _spread(dtype)
        return normal.clip(*LIMITS[FLOAT8]).astype(numpy_dtype(dtype))

    return [draw(name, shapes.get(name, each.shape), each.dtype) for name, each in inputs.items()]
