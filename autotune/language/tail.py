"""What dense, batch_matmul and conv2d share: element types, and `post(combine(act(y + bias), residual))`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.language import keys
from autotune.language.definition import Definition, weight_scale
from autotune.language.expr import Axis, Expr, Reduce, Tensor, call, compute, tensor
from autotune.language.keys import Key, Values
from autotune.spec.dtypes import FLOATS
from autotune.spec.errors import WorkloadError

PRODUCTS = ("dense", "batch_matmul", "conv2d")


def _relu6(x: Expr) -> Expr:
    return call("minimum", call("maximum", x, 0), 6)


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: call("maximum", x, 0),
    "relu6": _relu6,
    "sigmoid": lambda x: 1 / (1 + call("exp", -x)),
    "silu": lambda x: x / (1 + call("exp", -x)),
    "hardswish": lambda x: x * _relu6(x + 3) * (1 / 6),
    "gelu": lambda x: 0.5 * x * (1 + call("erf", x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}


def _float_type(text: str) -> str:
    if keys.DTYPE_ALIASES.get(text, text) == "float64":
        raise ValueError("float64 is not supported: cast to float32")
    return keys.one_of(FLOATS, "float32", keys.DTYPE_ALIASES).parse(text)


KEYS = {
    "dtype": Key(_float_type, "float32"),
    "precision": keys.one_of(("tf32", "half")),
    "weight": keys.one_of(("constant", "variable"), "variable"),
    "bias": keys.flag(),
    "act": keys.one_of(tuple(ACTIVATIONS)),
    "residual": keys.one_of(("add", "mul")),
    "post": keys.one_of(tuple(ACTIVATIONS)),
}


def float_type(dtype: Any) -> str:
    """The name of a type that a caller spells, or gives as NumPy does."""
    try:
        return _float_type(dtype.lower() if isinstance(dtype, str) else np.dtype(dtype).name)
    except (ValueError, TypeError) as error:
        raise WorkloadError(f"bad dtype {dtype!r}: {error}") from None


def normalize(values: Values) -> None:
    needed = {"tf32": "float32", "half": "float16", None: values["dtype"]}[values["precision"]]
    if values["dtype"] != needed:
        raise ValueError(f"precision={values['precision']} needs dtype={needed}, not {values['dtype']}")
    if values["act"] is None and values["residual"] is None:
        values["act"], values["post"] = values["post"], None


def define(
    values: Values,
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    shape: tuple[int, ...],
    product: Callable[..., Reduce],
    channel_axes: int = 1,
    shapes: dict[str, tuple[int, ...]] | None = None,
) -> Definition:
    """`product(x, w, *axes)` followed by the tail. The bias runs along the last `channel_axes` axes."""
    dtype = values["dtype"]
    x = tensor("x", x_shape, dtype)
    w = tensor("w", w_shape, dtype, unchanging=values["weight"] == "constant")
    bias = tensor("bias", shape[-channel_axes:], dtype) if values["bias"] else None
    residual = tensor("residual", shape, dtype) if values["residual"] else None

    def tail(y: Expr, *axes: Axis) -> Expr:
        if bias:
            y = y + bias[axes[-channel_axes:]]
        if values["act"]:
            y = ACTIVATIONS[values["act"]](y)
        if residual:
            y = call(values["residual"], y, residual[axes])
        return ACTIVATIONS[values["post"]](y) if values["post"] else y

    output = compute("out", shape, dtype, lambda *axes: tail(product(x, w, *axes), *axes))
    inputs: tuple[Tensor, ...] = tuple(given for given in (x, w, bias, residual) if given)
    scales = {"w": weight_scale(product(x, w, *output.axes).length)}
    return Definition(inputs, (output,), values["precision"], shapes or {}, scales, tail)
