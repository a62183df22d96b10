"""A product that reads or writes codes: how it takes in the conversions around it, and its workload's inputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.language.activations import ACTIVATIONS
from autotune.language.elementwise import C
from autotune.language.expr import Call, call
from autotune.networks.conversions import are_alike, is_per_tensor
from autotune.networks.definitions.quantization import by_element
from autotune.networks.graph import Node, Value
from autotune.networks.lengths import same_shapes
from autotune.operators.quantization import EIGHT_BITS, FLOAT8, LIMITS, bits_of, has_reciprocal

_LEAST_GROUP = 8  # with shorter ones, the scales and zero points take more room than decoded weights


def _give(product: Node, **inputs: Value | None) -> None:
    for name, value in inputs.items():
        product.give(name, value)


def take_weight(product: Node, knows_constants: bool) -> bool:
    """Whether it now reads its weight as codes."""
    if product.op not in ("dense", "conv2d") or product.inputs[0].data or not product.inputs[1].decoding:
        return False
    decoding = product.inputs[1].decoding
    (codes, scale, zero), block = decoding.inputs, decoding.settings["block"]
    n, k = codes.shape[:2]
    counts = {each.size // each.shape[0] for each in (scale, zero) if each and each.size > 1}  # in a row
    if codes.dtype not in LIMITS or (zero and codes.dtype == FLOAT8):
        return False
    if (groups := max(counts, default=1)) > 1:
        if product.op != "dense" or groups == k or block < _LEAST_GROUP:
            return False
        product.settings["group"] = block
    middle = 1 << bits_of(codes.dtype) - 1
    if zero and knows_constants and codes.dtype.startswith("uint") and (zero.array() == middle).all():
        unsigned, zero = codes, None  # signed codes need no zeros, and so are summed as whole numbers
        codes = Value(codes.shape, codes.dtype[1:], lambda: (unsigned.array().astype(np.uint8) - middle).view(np.int8))

    def by_row(numbers: Value) -> Value:
        def data() -> Any:
            rows = by_element(numbers, (n, *numbers.shape[1:]), block)
            return np.broadcast_to(rows.reshape(len(rows) if rows.ndim else 1, -1), (n, groups))

        return Value((n, groups), "float32", data)

    _give(product, w=codes, scales=by_row(scale or Value.of(np.ones(()))), zeros=zero and by_row(zero))
    return True


def serves_rows(product: Node, *numbers: Value | None) -> bool:
    """Whether they all have one element, or all have one for each row of a dense product."""
    given, rows = list(filter(None, numbers)), (*product.output.shape[:-1], 1)
    return all(each.size == 1 for each in given) or (
        product.op == "dense" and all(same_shapes(each.shape, rows) for each in given)
    )


def can_take_input(product: Node, maker: Node | None) -> bool:
    if not maker or maker.op != "dequantize":
        return False
    codes, scale, zero = maker.inputs
    is_served = serves_rows(product, scale, zero) if scale else is_per_tensor(maker)
    return is_served and codes.dtype in EIGHT_BITS and not codes.data and not (zero and codes.dtype == FLOAT8)


def take_input(product: Node, dequantize: Node) -> None:
    _give(product, **dict(zip(("x", "x_scale", "x_zero"), dequantize.inputs, strict=True)))


def with_qdq(product: Node, dequantize: Node, op: str | None, residual: Value | None, post: str | None) -> Node | None:
    """A copy that decodes the codes that it wrote, and goes on with that residual and activation. None if it cannot."""
    dtype, formula, numbers = product.output.dtype, product.formula, [*map(product.given, ("out_scale", "out_zero"))]
    if not product.given("scales") or product.inputs[3] or not are_alike(numbers, dequantize.inputs[1:]):
        return None
    act = formula.op if isinstance(formula, Call) and formula.op in ACTIVATIONS else None
    steps = {"qdq": dtype, "bias": bool(product.inputs[2]), "act": act, "residual": op, "post": post}
    formula = call(op, formula, C) if op else formula
    formula = call(post, formula) if post else formula
    whole = replace(product, inputs=[*product.inputs], settings=product.settings | steps, formula=formula)
    zero = None if dtype == FLOAT8 else numbers[1] or Value.of(np.zeros((), dtype))
    _give(whole, residual=residual, out_scale=None, out_zero=None, qdq_scale=numbers[0], qdq_zero=zero)
    return whole


def take_output(product: Node, quantize: Node, makers: Mapping[Value, Node]) -> bool:
    """Whether it can write those codes, and now has what that takes. A residual must be codes of the same type."""
    dtype, (_, scale, zero), residual = quantize.output.dtype, quantize.inputs, product.inputs[3]
    maker = makers.get(residual)
    if product.op not in ("dense", "conv2d") or product.inputs[0].data or dtype not in EIGHT_BITS:
        return False
    if scale.number is not None and not has_reciprocal(scale.number):  # the conversion's own kernel divides
        return False
    if residual and not (maker and maker.op == "dequantize" and maker.inputs[0].dtype == dtype):
        return False
    codes, own_scale, own_zero = maker.inputs if maker else (None, None, None)
    if not all(map(is_per_tensor, filter(None, (quantize, maker)))) or ((zero or own_zero) and dtype == FLOAT8):
        return False
    if zero or own_zero:  # a workload has both or neither
        nothing = Value.of(np.zeros((), dtype))
        zero, own_zero = zero or nothing, codes and (own_zero or nothing)
    _give(product, residual=codes, residual_scale=own_scale, residual_zero=own_zero, out_scale=scale, out_zero=zero)
    return True
