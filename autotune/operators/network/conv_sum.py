"""The sum of a convolution and a 1x1 convolution of another image, in NHWC and with constant weights.

It is `epilogue(conv(x, w) + conv(side, side_w))`, as in a block with a projection shortcut. One product can run through
the channels of both.
"""

from autotune.language.definition import Definition, weight_scale
from autotune.language.elementwise import B, C, expanded
from autotune.language.expr import Axis, Expr, compute, tensor, total
from autotune.operators import conv2d, formula, keys
from autotune.operators.keys import Operator, Values
from autotune.operators.network.mlp import check_formulas
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div


def suits_one_product(values: Values) -> bool:
    """Whether tensor cores can read both images as they lie."""
    return bool(values["ci"] % 8 == values["side"][-1] % 8 == 0 and SIZES[values["dtype"]] == 2)


def _normalize(values: Values) -> None:
    check_formulas(values)
    conv2d.normalize_window(values)
    if len(values["side"]) != 3:
        raise ValueError("side is the second image's height x width x channels")
    size, own = conv2d.output_size(values), tuple(map(ceil_div, values["side"], values["side_stride"]))
    if size != own:
        raise ValueError(f"x gives {keys.joined(size)} pixels, but the side at its stride {keys.joined(own)}")


def _define(values: Values) -> Definition:
    n, ci, co, dtype, (down, across) = (values[key] for key in ("n", "ci", "co", "dtype", "side_stride"))
    epilogue = formula.parse(values["epilogue"])
    shape, side_ci = (n, *conv2d.output_size(values), co), values["side"][2]
    x, side = tensor("x", (n, values["h"], values["w"], ci), dtype), tensor("side", (n, *values["side"]), dtype)
    w, side_w = tensor("w", (co, *values["kernel"], ci), dtype, True), tensor("side_w", (co, side_ci), dtype, True)
    bias = tensor("bias", (co,), dtype) if B in epilogue.walk() else None
    side_bias = tensor("side_bias", (co,), dtype) if values["side_bias"] else None
    residual = tensor("residual", shape, dtype) if C in epilogue.walk() else None

    def projected(image: Axis, row: Axis, column: Axis, channel: Axis) -> Expr:
        c = Axis(side_ci, "channel")
        y = total(side[image, row * down, column * across, c] * side_w[channel, c], c)
        return y + side_bias[channel] if side_bias else y

    addend = compute("addend", shape, dtype, projected)

    def element(*axes: Axis) -> Expr:
        (taps, source), c = conv2d.window_at(values, axes[1], axes[2]), Axis(ci, "channel")
        y = total(x[axes[0], *source, c] * w[axes[3], *taps, c], *taps, c) + addend[axes]
        return expanded(epilogue, [y, bias[axes[3]] if bias else B, residual[axes] if residual else C])

    inputs = tuple(filter(None, (x, w, side, side_w, bias, side_bias, residual)))
    scales = dict.fromkeys(("w", "side_w"), weight_scale(w.size // co + side_ci))
    return Definition(inputs, (compute("out", shape, dtype, element),), None, {}, scales)


_KEYS = {name: keys.integer() for name in ("n", "h", "w", "ci", "co")} | conv2d.WINDOW_KEYS
_KEYS |= {"side": keys.numbers(1), "side_stride": keys.pair((1, 1)), "side_bias": keys.flag()}
_KEYS |= keys.DTYPE | {"epilogue": formula.key("a")}
CONV_SUM = Operator("net.conv_sum", _KEYS, _normalize, _define, varying=("n",))
