"""What dense, batch_matmul and the convolutions share: element types, and the epilogue."""

import itertools
from collections.abc import Callable
from functools import cache

from autotune.language.activations import ACTIVATIONS
from autotune.language.definition import Definition, weight_scale
from autotune.language.elementwise import A, B, C, expanded
from autotune.language.expr import Axis, Expr, Reduce, Tensor, call, compute, tensor
from autotune.operators import formula, keys, quantization
from autotune.operators.keys import Values

CONVOLUTIONS = ("conv2d", "conv2d_transpose")
PRODUCTS = ("dense", "batch_matmul", *CONVOLUTIONS)

# Short spellings of the usual epilogues.
_STEPS = {
    "bias": keys.flag(),
    "act": keys.one_of(tuple(ACTIVATIONS)),
    "residual": keys.one_of(("add", "mul")),
    "post": keys.one_of(tuple(ACTIVATIONS)),
}
KEYS = {
    **keys.DTYPE,
    "precision": keys.one_of(("tf32", "half")),
    "weight": keys.one_of(("constant", "variable"), "variable"),
    **_STEPS,
    "epilogue": formula.key(None),
}
QUANTIZABLE_KEYS = quantization.KEYS | {name: key for name, key in KEYS.items() if name != "dtype"}


def normalize(values: Values) -> None:
    needed = {"tf32": "float32", "half": "float16", None: values["dtype"]}[values["precision"]]
    if values["dtype"] != needed:
        raise ValueError(f"precision={values['precision']} needs dtype={needed}, not {values['dtype']}")
    if values["epilogue"]:
        if any(values[key] for key in _STEPS):
            raise ValueError(f"epilogue takes the place of {', '.join(_STEPS)}: give it alone")
        if not formula.reads_product(epilogue_of(values), B, C):
            raise ValueError("an epilogue reads the product a, and may also read the bias b and the residual c")
        values.update(_short_spellings().get(values["epilogue"], {}))
    if values["act"] is None and values["residual"] is None and not values.get("qdq"):
        values["act"], values["post"] = values["post"], None


def epilogue_of(values: Values) -> Expr:
    """A formula in which A is the product, B the bias and C the residual."""
    if values["epilogue"]:
        return formula.parse(values["epilogue"])
    y = A + B if values["bias"] else A
    y = call(values["act"], y) if values["act"] else y
    y = call(values["residual"], y, C) if values["residual"] else y
    return call(values["post"], y) if values["post"] else y


@cache
def _short_spellings() -> dict[str, Values]:
    choices = itertools.product((False, True), (None, *ACTIVATIONS), (None, "add", "mul"), (None, *ACTIVATIONS))
    every = (dict(zip(_STEPS, each, strict=True), epilogue=None) for each in choices)
    return {formula.spell(epilogue_of(values)): values for values in every}


def define(
    values: Values,
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    shape: tuple[int, ...],
    product: Callable[..., Reduce],
    channel_axes: int = 1,
    shapes: dict[str, tuple[int, ...]] | None = None,
) -> Definition:
    """`product(x, w, *axes)` followed by the epilogue. The bias runs along the last `channel_axes` axes."""
    dtype, epilogue = values["dtype"], epilogue_of(values)
    if quantization.is_quantized(values):
        return quantization.define(values, (x_shape, w_shape, shape), product, epilogue, channel_axes, shapes or {})
    x = tensor("x", x_shape, dtype)
    w = tensor("w", w_shape, dtype, unchanging=values["weight"] == "constant")
    bias = tensor("bias", shape[-channel_axes:], dtype) if B in epilogue.walk() else None
    residual = tensor("residual", shape, dtype) if C in epilogue.walk() else None

    def element(*axes: Axis) -> Expr:
        operands = [product(x, w, *axes), bias[axes[-channel_axes:]] if bias else B, residual[axes] if residual else C]
        return expanded(epilogue, operands)

    output = compute("out", shape, dtype, element)
    inputs: tuple[Tensor, ...] = tuple(given for given in (x, w, bias, residual) if given)
    scales = {"w": weight_scale(product(x, w, *output.axes).length)}
    return Definition(inputs, (output,), values["precision"], shapes or {}, scales)
