"""A batch norm within a convolution, for weights that may change between calls and so cannot have it folded in.

The product has the mean taken off, and is multiplied by `gain / sqrt(variance + eps)`. The norm's shift is the bias.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from autotune.language.definition import Definition
from autotune.language.expr import call, reductions, substitute, tensor
from autotune.language.reference import Array
from autotune.operators import keys, projection, quantization
from autotune.operators.keys import Values

KEYS = {"batch_norm": keys.flag(), "eps": projection.KEYS["eps"]}
BATCH_NORM_INPUTS = ("norm_gain", "norm_mean", "norm_variance")  # after the residual


def normalize(values: Values) -> None:
    if values["batch_norm"] and quantization.is_quantized(values):
        raise ValueError("batch_norm needs floats")
    if values["eps"] < 0:
        raise ValueError("eps must not be negative")
    values["eps"] = values["eps"] if values["batch_norm"] else KEYS["eps"].default


def define(values: Values, layer: Definition) -> Definition:
    """`layer` is the convolution without it."""
    output = layer.output
    assert output.body is not None
    added = [tensor(name, output.shape[-2:], output.dtype) for name in BATCH_NORM_INPUTS]
    (gain, mean, variance), [product] = (each[output.axes[-2:]] for each in added), reductions(output.body)
    normed = (product - mean) * (gain * call("rsqrt", variance + values["eps"]))
    return replace(
        layer,
        inputs=(*layer.inputs, *added),
        outputs=(replace(output, body=substitute(output.body, {product: normed})),),
        shapes={**layer.shapes, **dict.fromkeys(BATCH_NORM_INPUTS, (values["co"],))},
        make_inputs=partial(_drawn, layer, values["co"]),
    )


def _drawn(layer: Definition, channels: int, rng: np.random.Generator) -> list[Array]:
    arrays = layer.random_inputs(int(rng.integers(1 << 31)))
    return [*arrays.values(), *rng.standard_normal((2, channels)), rng.uniform(0.25, 4, channels)]
