"""Codes of 2, 4 and 16 bits, which the language has no type for. While the model runs they are held in 32 bits.

A model's inputs and outputs have them as NumPy does, with a byte or two for each.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from autotune.language.expr import Expr, as_float, call, converted
from autotune.language.functions import maximum, minimum, where
from autotune.language.reference import Array
from autotune.networks.definitions.elements import mapped
from autotune.networks.graph import Graph, Readable, Value
from autotune.networks.onnx.call import require
from autotune.spec.dtypes import ELEMENT_TYPES

_FLOAT4 = "float4_e2m1fn"  # a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6
NARROW = {f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (2, 4, 16)} | {_FLOAT4: 4}


@dataclass(eq=False, kw_only=True)
class Narrow(Value):
    """It is in no graph, and only the conversions take it."""

    held: Value


def held_in(dtype: str) -> str:
    return "float32" if dtype == _FLOAT4 else "int32" if dtype in NARROW else dtype


def _lowest(dtype: str) -> int:
    return 0 if dtype.startswith("u") else -(1 << NARROW[dtype] - 1)


def _nearest(dtype: str, x: Expr) -> Expr:
    if dtype != _FLOAT4:
        return minimum(maximum(x, _lowest(dtype)), _lowest(dtype) + (1 << NARROW[dtype]) - 1)
    step = where(abs(x) < 2, 0.5, where(abs(x) < 4, 1.0, 2.0))
    return minimum(maximum(call("round", x / step) * step, -6.0), 6.0)


def narrowed(graph: Graph, held: Value, dtype: str) -> Narrow:
    """It saturates."""
    return Narrow(held.shape, dtype, held=mapped(graph, partial(_nearest, dtype), held))


def from_bytes(graph: Graph, given: Value) -> tuple[Value, Narrow]:
    """For an input: what takes its place in the graph, and what that stands for."""
    dtype, count = given.dtype, 1 << NARROW[given.dtype]
    raw = Value((*given.shape, *[2] * (count > 256)), "uint8", seen_as=(given.shape, dtype))

    def element(own: Readable, *at: Expr) -> Expr:
        bits = own[*at, 0] + own[*at, 1] * 256 if count > 256 else own[at]
        if dtype != _FLOAT4:
            return (bits - _lowest(dtype)) % count + _lowest(dtype)
        step = as_float(bits % 8)
        return where(step < 5, step * 0.5, where(step < 7, step - 2, 6.0)) * where(bits % 16 < 8, 1.0, -1.0)

    return raw, Narrow(given.shape, dtype, held=graph.compute([raw], given.shape, held_in(dtype), element))


def as_bytes(graph: Graph, x: Narrow) -> Value:
    """For an output."""
    count = 1 << NARROW[x.dtype]

    def element(own: Readable, *at: Expr) -> Expr:
        value = own[at[: len(x.shape)]]
        if x.dtype == _FLOAT4:
            size = abs(value)
            return converted(where(size < 3, size * 2, minimum(size + 2, 7.0)), "int32") + where(value < 0, 8, 0)
        return where(at[-1] < 1, value % 256, value % count // 256) if count > 256 else value % count

    raw = graph.compute([x.held], (*x.shape, *[2] * (count > 256)), "uint8", element)
    raw.seen_as = x.shape, x.dtype
    return raw


def readable(x: Value) -> Value:
    """In a type that kernels read."""
    if isinstance(x, Narrow):
        return x.held
    if x.data and x.dtype not in ELEMENT_TYPES:
        dtype = "float32" if "float" in x.dtype else "int8" if NARROW.get(x.dtype, 8) < 8 else "int32"
        return Value(x.shape, dtype, lambda: x.array().astype(dtype), x.number)
    require(x.dtype in ELEMENT_TYPES, f"on {x.dtype}")
    return x


def unpacked(packed: Array, bits: int) -> Array:
    """A byte for each code along the last axis, of which the first has the lowest bits."""
    codes = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return codes.reshape(*packed.shape[:-1], math.prod(codes.shape[-2:]))
