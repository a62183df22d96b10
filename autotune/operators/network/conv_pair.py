"""A convolution and the 1x1 convolution after it, in NHWC and with constant weights.

It is `epilogue(inner(conv(x, first)) @ second.T)`. One kernel can keep the hidden image on the chip.
"""

from autotune.language.definition import Definition, weight_scale
from autotune.language.elementwise import B, C, expanded
from autotune.language.expr import Axis, Expr, compute, tensor, total
from autotune.operators import conv2d, keys
from autotune.operators.keys import Operator, Values
from autotune.operators.network.mlp import FORMULA_KEYS, check_formulas, formulas_of
from autotune.spec.dtypes import SIZES

_WIDEST_HIDDEN = 256  # of one tensor-core instruction


def suits_chained_products(values: Values) -> bool:
    """Whether tensor cores can hold all of a pixel's hidden channels, and take them as their next operand."""
    is_aligned = values["ci"] % 8 == values["hidden"] % 8 == 0 and SIZES[values["dtype"]] == 2
    return bool(is_aligned and values["groups"] == 1 and values["hidden"] <= _WIDEST_HIDDEN)


def _normalize(values: Values) -> None:
    check_formulas(values)
    conv2d.check_groups(values, "ci", "hidden")
    conv2d.normalize_window(values)


def _define(values: Values) -> Definition:
    n, ci, width, co, groups, dtype = (values[key] for key in ("n", "ci", "hidden", "co", "groups", "dtype"))
    (inner, epilogue), pixels = formulas_of(values), (n, *conv2d.output_size(values))
    image, window, channels = (
        (n, values["h"], values["w"]),
        (*values["kernel"], ci // groups),
        (groups, width // groups),
    )
    x = tensor("x", (*image, groups, ci // groups), dtype)
    first, second = tensor("first", (*channels, *window), dtype, True), tensor("second", (co, *channels), dtype, True)
    first_bias = tensor("first_bias", channels, dtype) if B in inner.walk() else None
    bias = tensor("bias", (co,), dtype) if B in epilogue.walk() else None
    residual = tensor("residual", (*pixels, co), dtype) if C in epilogue.walk() else None

    def activation(*axes: Axis) -> Expr:
        y = conv2d.window_sum(values, x, first, *axes)
        return expanded(inner, [y, first_bias[axes[3:]] if first_bias else B])

    hidden = compute("hidden", (*pixels, *channels), dtype, activation)

    def element(*axes: Axis) -> Expr:
        along = Axis(groups, "group"), Axis(width // groups, "unit")
        y = total(hidden[*axes[:3], *along] * second[axes[3], *along], *along)
        return expanded(epilogue, [y, bias[axes[3]] if bias else B, residual[axes] if residual else C])

    inputs = tuple(filter(None, (x, first, second, first_bias, bias, residual)))
    shapes = {"x": (*image, ci), "first": (width, *window), "second": (co, width), "first_bias": (width,)}
    scales = {"first": weight_scale(first.size // width), "second": weight_scale(width)}
    return Definition(inputs, (compute("out", (*pixels, co), dtype, element),), None, shapes, scales)


_KEYS = {name: keys.integer() for name in ("n", "h", "w", "ci", "hidden", "co")} | conv2d.WINDOW_KEYS
_KEYS |= {"groups": keys.integer(1)} | keys.DTYPE | FORMULA_KEYS
CONV_PAIR = Operator("net.conv_pair", _KEYS, _normalize, _define, varying=("n", "h", "w"))
