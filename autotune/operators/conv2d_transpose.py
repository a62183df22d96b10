"""The conv2d_transpose operator, in NHWC: every pixel adds its product with the kernel to a window of the output."""

from dataclasses import replace

from autotune.language.definition import Definition, weight_scale
from autotune.language.expr import Axis, Expr, Reduce, Tensor, compute, total
from autotune.operators import conv2d, keys, products
from autotune.operators.keys import Key, Operator, Values
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import lowest


def output_size(values: Values) -> tuple[int, ...]:
    pad, stride, extra = values["pad"], values["stride"], values["output_pad"]
    return tuple(
        (values[side] - 1) * stride[axis] + conv2d.reach(values, axis) - pad[axis] - pad[axis + 2] + extra[axis]
        for axis, side in enumerate("hw")
    )


def _normalize(values: Values) -> None:
    conv2d.normalize_channels(values)
    conv2d.normalize_dilation(values)
    if values["pad"] == "same":
        raise ValueError("pad is what is cut from the output's sides, in numbers: 'same' is only for conv2d")
    if min(map(lowest, output_size(values))) < 1:
        image = f"{lowest(values['h'])}x{lowest(values['w'])}"
        raise ValueError(f"pad={keys.joined(values['pad'])} leaves no output of the {image} input")


def source_of(position: Expr, turn: Axis, stride: int, dilation: int) -> tuple[Expr, Expr, Expr]:
    """The `turn`th pixel back that may reach a position of the uncut output, its tap, and by how much that misses."""
    distance = position % stride + turn * stride
    return position // stride - turn, distance // dilation, distance % dilation


def _define(values: Values) -> Definition:
    n, h, width, ci, co, groups = (values[key] for key in ("n", "h", "w", "ci", "co", "groups"))
    kernel, stride, dilation, pad = (values[key] for key in ("kernel", "stride", "dilation", "pad"))

    def product(x: Tensor, w: Tensor, image: Axis, row: Axis, column: Axis, group: Axis, channel: Axis) -> Reduce:
        def share(image: Axis, row: Axis, column: Axis, group: Axis, r: Axis, s: Axis, channel: Axis) -> Reduce:
            c = Axis(ci // groups, "channel")
            return total(x[image, row, column, group, c] * w[group, channel, r, s, c], c)

        shares = compute("shares", (n, h, width, groups, *kernel, co // groups), "float32", share)
        down, across = (Axis(ceil_div(conv2d.reach(values, axis), stride[axis]), "turn") for axis in range(2))
        from_row, r, row_miss = source_of(row + pad[0], down, stride[0], dilation[0])
        from_column, s, column_miss = source_of(column + pad[1], across, stride[1], dilation[1])
        term = shares[image, from_row, from_column, group, r, s, channel]
        return total(term if max(dilation) == 1 else term.only_below(row_miss + column_miss, 1), down, across)

    definition = conv2d.define_convolution(values, output_size(values), product)
    taps = ceil_div(kernel[0], stride[0]) * ceil_div(kernel[1], stride[1])
    return replace(definition, scales={"w": weight_scale(taps * ci // groups)})


_KEYS: dict[str, Key] = (
    {name: keys.integer() for name in ("n", "h", "w", "ci", "co")}
    | conv2d.WINDOW_KEYS
    | {"output_pad": keys.pair((0, 0), least=0), "groups": keys.integer(1)}
)
CONV2D_TRANSPOSE = Operator("conv2d_transpose", _KEYS | products.KEYS, _normalize, _define, varying=("n", "h", "w"))
