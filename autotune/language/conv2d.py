"""The conv2d operator, in NHWC."""

from collections.abc import Callable

from autotune.language import keys, tail
from autotune.language.definition import Definition
from autotune.language.expr import Axis, Reduce, Tensor, total
from autotune.language.keys import Key, Operator, Values
from autotune.spec.integers import ceil_div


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
    return keys.joined(next(pad[:count] for count in (1, 2, 4) if pad == pad[:count] * (4 // count)))


def _reach(values: Values, axis: int) -> int:
    return (values["kernel"][axis] - 1) * values["dilation"][axis] + 1


def output_size(values: Values) -> tuple[int, ...]:
    pad, stride = values["pad"], values["stride"]
    return tuple(
        (values[side] + pad[axis] + pad[axis + 2] - _reach(values, axis)) // stride[axis] + 1
        for axis, side in enumerate("hw")
    )


def _normalize(values: Values) -> None:
    tail.normalize(values)
    for channels in ("ci", "co"):
        if values[channels] % values["groups"]:
            raise ValueError(f"{channels}={values[channels]} is not a multiple of groups={values['groups']}")
    normalize_window(values)


def normalize_window(values: Values, size_of: Callable[[Values], tuple[int, ...]] = output_size) -> None:
    values["dilation"] = tuple(d if k > 1 else 1 for k, d in zip(values["kernel"], values["dilation"], strict=True))
    if values["pad"] == "same":
        rows, columns = (
            max(0, (ceil_div(values[side], stride) - 1) * stride + _reach(values, axis) - values[side])
            for axis, (side, stride) in enumerate(zip("hw", values["stride"], strict=True))
        )
        values["pad"] = (rows // 2, columns // 2, rows - rows // 2, columns - columns // 2)
    if min(size_of(values)) < 1:
        reach = f"{_reach(values, 0)}x{_reach(values, 1)}"
        raise ValueError(f"the kernel spans {reach}, more than the {values['h']}x{values['w']} input with its padding")


def _define(values: Values) -> Definition:
    n, h, width, ci, co, groups = (values[key] for key in ("n", "h", "w", "ci", "co", "groups"))
    kernel, stride, dilation, pad = (values[key] for key in ("kernel", "stride", "dilation", "pad"))
    size = output_size(values)

    # Channels are split by group so that every index is linear.
    def product(x: Tensor, w: Tensor, image: Axis, row: Axis, column: Axis, group: Axis, channel: Axis) -> Reduce:
        r, s, c = Axis(kernel[0], "tap_y"), Axis(kernel[1], "tap_x"), Axis(ci // groups, "channel")
        from_row = row * stride[0] + r * dilation[0] - pad[0]
        from_column = column * stride[1] + s * dilation[1] - pad[1]
        return total(x[image, from_row, from_column, group, c] * w[group, channel, r, s, c], r, s, c)

    shapes = {"x": (n, h, width, ci), "w": (co, *kernel, ci // groups), "bias": (co,)}
    return tail.define(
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
CONV2D = Operator("conv2d", _KEYS | tail.KEYS, _normalize, _define)
