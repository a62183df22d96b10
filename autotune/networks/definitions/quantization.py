"""Conversions between floats and codes, which stand for `(codes - zero) * scale`.

A scale or a zero point has one element, or the rank of the codes. Each of its axes then has a length of one, that of
the codes, or an element for each `block` of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autotune.language.expr import Axis, Expr, Reduce, as_float, call, converted
from autotune.language.reference import Array
from autotune.networks.graph import Graph, Node, Readable, Value
from autotune.networks.lengths import same
from autotune.operators.quantization import code_of
from autotune.spec.dtypes import DTYPES, numpy_dtype

CONVERSIONS = ("quantize", "dequantize")


def quantize(graph: Graph, x: Value, scale: Value, zero: Value | None, dtype: str, block: int = 1) -> Value:
    return graph.add("quantize", [x, scale, _needed(graph, zero)], x.shape, dtype, block=block)


def quantize_rows(graph: Graph, x: Value, dtype: str) -> list[Value]:
    """As `ops.quantize`: the codes, and a scale for each row."""
    codes = graph.add("quantize_rows", [x, None, None], x.shape, dtype)
    return [codes, graph.add("row_scales", [codes], x.shape[:-1], "float32")]


def dequantize(
    graph: Graph, codes: Value, scale: Value | None, zero: Value | None, dtype: str, block: int = 1
) -> Value:
    """Of constants, it gives a constant that remembers them. With no scale, `dtype` may be int32."""
    inputs = [codes, scale, zero := _needed(graph, zero)]
    if not all(each.data for each in inputs if each):
        return graph.add("dequantize", inputs, codes.shape, dtype, block=block)
    decode = partial(_decoded, codes, scale, zero, dtype, block)
    if codes.size == 1 and graph.knows_constants:
        return Value.of(decode())
    result = Value(codes.shape, dtype, decode)
    result.decoding = Node("dequantize", inputs, result, {"block": block})
    return result


def dynamic_quantize(graph: Graph, x: Value) -> list[Value]:
    """Codes of uint8 that span the tensor and zero, their scale, and their zero point."""

    def reach(own: Readable, side: Axis) -> Expr:
        at = tuple(map(Axis, x.shape))
        signed = own[at] * (side * 2.0 - 1.0)
        return call("maximum", Reduce(signed, at, "maximum") if at else signed, 0.0)

    def step(ends: Readable) -> Expr:
        return call("where", call("equal", ends[0] + ends[1], 0.0), 1.0, (ends[0] + ends[1]) / 255.0)

    ends = graph.compute([x], (2,), "float32", reach)  # below zero and above it
    scale = graph.compute([ends], (), x.dtype, step)
    scale.is_wide = True
    zero = graph.compute([ends], (), "uint8", lambda own: code_of(own[0], "uint8", step(own)))
    return [quantize(graph, x, scale, zero, "uint8"), scale, zero]


def _needed(graph: Graph, zero: Value | None) -> Value | None:
    return None if zero and zero.data and graph.knows_constants and not zero.array().any() else zero


def by_element(numbers: Value, shape: Sequence[int], block: int) -> Array:
    """A constant scale or zero point, in float32, such that it broadcasts to that shape."""
    array = numbers.array().astype(np.float32)
    for axis, length in enumerate(shape) if array.size > 1 else ():
        if array.shape[axis] not in (1, length):
            array = array.take(np.arange(length) // block, axis)
    return array if array.size > 1 else array.reshape(())


def _decoded(codes: Value, scale: Value | None, zero: Value | None, dtype: str, block: int) -> Array:
    array = codes.array().astype(np.float32)
    if zero:
        array -= by_element(zero, codes.shape, block)
    if scale:
        array *= by_element(scale, codes.shape, block)
    return array.astype(numpy_dtype(dtype), copy=False)


def element_of(node: Node) -> Callable[..., Expr]:
    """Of a conversion, as a `compute` node has it, whose inputs are those that are there."""
    (x, scale, zero), dtype = node.inputs, node.output.dtype

    def element(own: Readable, *given: Any) -> Expr:
        count = bool(scale) + bool(zero)
        readables, at = iter(given[:count]), given[count:]

        def read(numbers: Value) -> Expr:
            axes = zip(numbers.shape, x.shape, at, strict=False)
            indices = (0 if n == 1 else i if same(n, length) else i // node.settings["block"] for n, length, i in axes)
            return next(readables)[(0,) * len(numbers.shape) if numbers.size == 1 else tuple(indices)]

        factor, shift = scale and read(scale), zero and read(zero)
        if node.op == "dequantize":
            centred = own[at] - shift if zero else own[at]
            return as_float(centred) * factor if scale else centred
        if DTYPES[dtype].is_float:
            return converted(own[at] / factor + shift if zero else own[at] / factor, dtype)
        return code_of(own[at], dtype, factor, shift or 0)

    return element
