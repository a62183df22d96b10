"""A fused product: its weights and bias with the constants folded in, its order of axes, and its task."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autotune.language.elementwise import A, B, op_on, values_of
from autotune.language.expr import Expr, call
from autotune.language.reference import Array
from autotune.networks.graph import FACTORS, JOINED_INPUTS, Node, Value
from autotune.operators.formula import spell
from autotune.operators.products import CONVOLUTIONS
from autotune.operators.quantization import EIGHT_BITS, QDQ, SCALING, bias_type, qdq_types
from autotune.operators.rotary import cached_columns
from autotune.operators.task import Task, task_of


def channels_last(rank: int) -> tuple[int, ...]:
    """The order of axes in which a convolution wants its image, weights and residual."""
    return (0, *range(2, rank), 1)


def as_2d(numbers: Sequence[int], row: int = 1) -> tuple[int, ...]:
    """A sequence is an image of one row."""
    return (row, *numbers)[-2:]


def image_keys(x: Sequence[int], channels: str = "c") -> dict[str, Any]:
    return dict(zip(("n", channels, "h", "w"), (*x[:2], *as_2d(x[2:])), strict=True))


def conv_keys(x: Sequence[int], w: Sequence[int]) -> dict[str, Any]:
    return dict(image_keys(x, "ci"), co=w[0], kernel=as_2d(w[2:]))


def product_task(node: Node, x: Sequence[int], w: Sequence[int], dtype: str) -> Task:
    return task_of(node.op, product_keys(node, x, w, dtype))


def product_keys(node: Node, x: Sequence[int], w: Sequence[int], dtype: str) -> dict[str, Any]:
    """`x` and `w` are shapes with channels first."""
    if node.op in CONVOLUTIONS:
        sizes = conv_keys(x, w)
    elif node.op == "dense":
        columns = w[0] - 2 * cached_columns(node.settings)
        sizes = {"m": math.prod(x[:-1]), "n": columns // (2 if "gate" in node.settings else 1), "k": w[1]}
    else:
        sizes = {"b": math.prod(x[:-2]), "m": x[-2], "n": w[-2], "k": w[-1]}
    keys = {"dtype": dtype, "weight": "constant" if node.inputs[1].data else None}
    epilogue = {} if "qdq" in node.settings else {"epilogue": spell(node.formula)}  # its settings spell that
    return sizes | keys | _keys_of_codes(node, dtype) | node.settings | epilogue


def _keys_of_codes(node: Node, dtype: str) -> dict[str, Any]:
    scales, x_scale = node.given("scales"), node.given("x_scale")
    if not scales and not node.given("out_scale"):
        return {}
    keys = {"input_dtype": input_types(node, dtype)["x"], **{n: bool(node.given(n)) for n in ("x_zero", "out_zero")}}
    keys["x_scale"] = "none" if not x_scale else "one" if x_scale.size == 1 else "each"
    return keys | ({"weight_dtype": node.inputs[1].dtype, "zeros": bool(node.given("zeros"))} if scales else {})


def input_types(node: Node, dtype: str) -> dict[str, str]:
    """Of the inputs that it has, in the workload's order, for a result of `dtype`."""
    (x, w), qdq = node.inputs[:2], node.settings.get("qdq")
    source = x.dtype if x.dtype in EIGHT_BITS or dtype in EIGHT_BITS or qdq or "input_dtype" in node.settings else dtype
    types = {"x": source, "w": w.dtype if node.given("scales") else source, "scales": "float32", "zeros": "float32"}
    types |= {"bias": bias_type(dtype, qdq), "residual": dtype}
    types |= {name: "float32" if name.endswith("scale") else source if name == "x_zero" else dtype for name in SCALING}
    types |= zip(QDQ, qdq_types(qdq), strict=False)
    types |= dict.fromkeys(JOINED_INPUTS, dtype) | {"residual_moments": "float32", "positions": "int64"}
    return {name: own for name, own in types.items() if node.given(name)}


def has_fixed_floats(layer: Node) -> bool:
    """Whether its weight and any bias are constants, and no codes."""
    return not layer.given("scales") and all(each.data for each in layer.inputs[1:3] if each)


def is_affine(formula: Expr) -> bool:
    return formula is A or op_on(formula, A, B) == "add"


def _channel_axis(product: Node) -> int:
    """Counted from the end."""
    return 1 - len(product.output.shape) if product.op in CONVOLUTIONS else -1


def is_by_channel(value: Value, product: Node) -> bool:
    """Whether it is a constant with one number for each channel, or one for all."""
    axis = _channel_axis(product)
    others = (length for own, length in enumerate(value.shape, -len(value.shape)) if own != axis)
    return bool(value.data) and isinstance(product.output.shape[axis], int) and all(length == 1 for length in others)


def apply_folds(product: Node) -> None:
    w, bias = product.inputs[1:3]
    factors = [(op, constant) for op, constant in product.folds if op in FACTORS]
    if factors and (scales := product.given("scales")):
        product.give("scales", _folded(scales, factors, 1))
    elif factors:
        product.inputs[1] = _folded(w, factors, len(w.shape) - 1 if product.op in CONVOLUTIONS else 1)
    if not bias and factors != product.folds:
        bias = Value.of(np.zeros(product.output.shape[_channel_axis(product)]))
    if bias and product.folds:
        product.inputs[2] = _folded(bias, product.folds, 0)


def _folded(start: Value, folds: Sequence[tuple[str, Value]], trailing_axes: int) -> Value:
    """In float64, so that the result is rounded only once."""

    def data() -> Array:
        array = start.array()
        for op, constant in folds:
            array = values_of(call(op, A, B), [array, constant.array().reshape(-1, *[1] * trailing_axes)])
        return array

    return Value(start.shape, "float64", data)
