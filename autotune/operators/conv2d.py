"""The conv2d operator, in NHWC."""

from collections.abc import Callable
from functools import partial

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, Reduce, Tensor, total
from autotune.operators import batch_norm, keys, products, quantization
from autotune.operators.keys import Key, Operator, Values
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import larger, lowest, varies


def _parse_pad(text: str) -> str | tuple[int, ...]:
    if text == "same":
        return text
    if text.isalpha():
        raise ValueError("expected numbers or 'same'")
    sides = keys.integers(text, 0)
    if len(sides) not in (1, 2, 4):
        raise ValueError("expected one number, height x width, or top x left x bottom x right")
    return sides * (4 // len(sides))


def _spell_pad(pad: tuple[int, ...]) -> str:
    if any(map(varies, pad)):
        return "same"
    return keys.joined(next(pad[:count] for count in (1, 2, 4) if pad == pad[:count] * (4 // count)))


def reach(values: Values, axis: int) -> int:
    return (values["kernel"][axis] - 1) * values["dilation"][axis] + 1


def output_size(values: Values) -> tuple[int, ...]:
    pad, stride = values["pad"], values["stride"]
    return tuple(
        ceil_div(values[side], stride[axis])  # only `same` varies
        if varies(pad[axis + 2])
        else (values[side] + pad[axis] + pad[axis + 2] - reach(values, axis)) // stride[axis] + 1
        for axis, side in enumerate("hw")
    )


def has_narrow_groups(values: Values) -> bool:
    """Too narrow for a matrix product."""
    return bool(values["groups"] > 1 and values["ci"] // values["groups"] <= 16)


def _normalize(values: Values) -> None:
    quantization.normalize(values, 0, may_group=False)
    normalize_channels(values)
    normalize_window(values)
    batch_norm.normalize(values)


def normalize_channels(values: Values) -> None:
    products.normalize(values)
    check_groups(values, "ci", "co")


def check_groups(values: Values, *names: str) -> None:
    for channels in names:
        if values[channels] % values["groups"]:
            raise ValueError(f"{channels}={values[channels]} is not a multiple of groups={values['groups']}")


def normalize_dilation(values: Values) -> None:
    values["dilation"] = tuple(d if k > 1 else 1 for k, d in zip(values["kernel"], values["dilation"], strict=True))


def normalize_window(values: Values, size_of: Callable[[Values], tuple[int, ...]] = output_size) -> None:
    normalize_dilation(values)
    if values["pad"] == "same":
        rows, columns = (
            larger(0, (ceil_div(values[side], stride) - 1) * stride + reach(values, axis) - values[side])
            for axis, (side, stride) in enumerate(zip("hw", values["stride"], strict=True))
        )
        values["pad"] = (rows // 2, columns // 2, rows - rows // 2, columns - columns // 2)
    if min(map(lowest, size_of(values))) < 1:
        span = f"{reach(values, 0)}x{reach(values, 1)}"
        image = f"{lowest(values['h'])}x{lowest(values['w'])}"
        raise ValueError(f"the kernel spans {span}, more than the {image} input with its padding")


def window_at(values: Values, row: Axis, column: Axis) -> tuple[tuple[Axis, Axis], tuple[Expr, Expr]]:
    """The axes of an output pixel's taps, and the pixel that they read."""
    kernel, stride, dilation, pad = (values[key] for key in ("kernel", "stride", "dilation", "pad"))
    r, s = Axis(kernel[0], "tap_y"), Axis(kernel[1], "tap_x")
    return (r, s), (row * stride[0] + r * dilation[0] - pad[0], column * stride[1] + s * dilation[1] - pad[1])


def window_sum(values: Values, x: Tensor, w: Tensor, *axes: Axis) -> Reduce:
    image, row, column, group, channel = axes
    (taps, source), c = window_at(values, row, column), Axis(w.shape[-1], "channel")
    return total(x[image, *source, group, c] * w[group, channel, *taps, c], *taps, c)


def _define(values: Values) -> Definition:
    layer = define_convolution(values, output_size(values), partial(window_sum, values))
    return batch_norm.define(values, layer) if values["batch_norm"] else layer


def define_convolution(values: Values, size: tuple[int, ...], product: Callable[..., Reduce]) -> Definition:
    """With an output image of that `size`. Channels are split by group so that every index is linear."""
    n, h, width, ci, co, groups, kernel = (values[key] for key in ("n", "h", "w", "ci", "co", "groups", "kernel"))
    shapes = {"x": (n, h, width, ci), "w": (co, *kernel, ci // groups), "bias": (co,)}
    return products.define(
        values,
        x_shape=(n, h, width, groups, ci // groups),
        w_shape=(groups, co // groups, *kernel, ci // groups),
        shape=(n, *size, groups, co // groups),
        product=product,
        channel_axes=2,
        shapes=shapes | dict.fromkeys(("residual", "out"), (n, *size, co)),
    )


WINDOW_KEYS = {
    "kernel": keys.pair(),
    "stride": keys.pair((1, 1)),
    "pad": Key(_parse_pad, (0, 0, 0, 0), _spell_pad),
    "dilation": keys.pair((1, 1)),
}
_KEYS = {name: keys.integer() for name in ("n", "h", "w", "ci", "co")} | WINDOW_KEYS | {"groups": keys.integer(1)}
_KEYS |= products.QUANTIZABLE_KEYS | batch_norm.KEYS
CONV2D = Operator("conv2d", _KEYS, _normalize, _define, varying=("n", "h", "w"))
