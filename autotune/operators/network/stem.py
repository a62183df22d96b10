"""A convolution of an NCHW image, as a model is given one. Its weights and its result are as conv2d's."""

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Reduce, Tensor, total
from autotune.operators import conv2d, keys, products
from autotune.operators.keys import Operator, Values


def _normalize(values: Values) -> None:
    products.normalize(values)
    conv2d.normalize_window(values)


def _define(values: Values) -> Definition:
    n, h, width, ci, co = (values[key] for key in ("n", "h", "w", "ci", "co"))

    def product(x: Tensor, w: Tensor, image: Axis, row: Axis, column: Axis, channel: Axis) -> Reduce:
        (taps, source), c = conv2d.window_at(values, row, column), Axis(ci, "channel")
        return total(x[image, c, *source] * w[channel, *taps, c], *taps, c)

    shapes = (n, ci, h, width), (co, *values["kernel"], ci), (n, *conv2d.output_size(values), co)
    return products.define(values, *shapes, product)


_KEYS = {name: keys.integer() for name in ("n", "h", "w", "ci", "co")} | conv2d.WINDOW_KEYS | products.KEYS
STEM = Operator("net.stem", _KEYS, _normalize, _define, varying=("n", "h", "w"))
