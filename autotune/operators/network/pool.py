"""Pooling in NHWC. `mean` leaves the padding out of the count, and `mean_padded` counts it."""

import math

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, Reduce, call, compute, tensor
from autotune.operators import keys
from autotune.operators.conv2d import WINDOW_KEYS, normalize_window, output_size
from autotune.operators.keys import DTYPE, Operator, Values
from autotune.spec.sizes import at_most


def pooled_size(values: Values) -> tuple[int, ...]:
    """With `ceil`, one more window may overhang the padding, if it starts before the image ends."""
    size, pad, stride = output_size(values), values["pad"], values["stride"]
    if not values["ceil"]:
        return size
    widened = output_size(values | {"pad": (*pad[:2], pad[2] + stride[0] - 1, pad[3] + stride[1] - 1)})

    def starts_beyond(axis: int, side: int) -> int:
        span = (values["kernel"][axis] - 1) * values["dilation"][axis] + 1
        is_possible = pad[axis + 2] + stride[axis] > span  # a size's bounds alone would not tell
        return at_most(side + pad[axis], (widened[axis] - 1) * stride[axis]) if is_possible else 0

    return tuple(widened[axis] - starts_beyond(axis, values[side]) for axis, side in enumerate("hw"))


def _normalize(values: Values) -> None:
    normalize_window(values, pooled_size)
    values["ceil"] = pooled_size(values) != output_size(values)
    if values["kind"] == "mean_padded" and not any(values["pad"]):
        values["kind"] = "mean"


def _define(values: Values) -> Definition:
    n, c, sides, kind = values["n"], values["c"], (values["h"], values["w"]), values["kind"]
    kernel, stride, dilation, pad = (values[key] for key in ("kernel", "stride", "dilation", "pad"))
    x = tensor("x", (n, *sides, c), values["dtype"])

    def counted_taps(axis: int, start: Expr) -> Expr:
        low, end = (-pad[axis], sides[axis] + pad[axis + 2]) if kind == "mean_padded" else (0, sides[axis])
        first = call("maximum", 0, (low - start + dilation[axis] - 1) // dilation[axis])
        return call("minimum", kernel[axis] - 1, (end - 1 - start) // dilation[axis]) - first + 1

    def element(image: Axis, row: Axis, column: Axis, channel: Axis) -> Expr:
        taps = (Axis(kernel[0], "tap_y"), Axis(kernel[1], "tap_x"))
        starts = [position * stride[axis] - pad[axis] for axis, position in enumerate((row, column))]
        down, across = (starts[axis] + taps[axis] * dilation[axis] for axis in (0, 1))
        value: Expr = x[image, down, across, channel]
        if kind != "max":
            return Reduce(value, taps) * (1 / (1.0 * counted_taps(0, starts[0]) * counted_taps(1, starts[1])))
        if any(pad) or values["ceil"]:
            is_inside = (down >= 0) & (down < sides[0]) & (across >= 0) & (across < sides[1])
            value = value + call("where", is_inside, 0.0, -math.inf)  # one choice for all the channels
        return Reduce(value, taps, "maximum")

    return Definition((x,), (compute("out", (n, *pooled_size(values), c), x.dtype, element),))


_KEYS = {name: keys.integer() for name in "nhwc"} | WINDOW_KEYS
_KEYS |= {"ceil": keys.flag(), "kind": keys.one_of(("max", "mean", "mean_padded"), "max")}
POOL = Operator("net.pool", _KEYS | DTYPE, _normalize, _define, varying=("n", "h", "w", "c"))
