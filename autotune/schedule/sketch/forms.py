"""Recognises the forms that rules care about."""

import math
from typing import NamedTuple

from autotune.language.expr import (
    Access,
    Axis,
    Call,
    Const,
    Expr,
    Reduce,
    Tensor,
    as_float,
    call,
    operands,
    reductions,
    substitute,
    volume,
)
from autotune.language.linear import linear_indices
from autotune.language.tables import table_factor
from autotune.schedule.sketch.draft import body_of
from autotune.spec.dtypes import FLOAT8S, FLOATS

_COSTLY = ("exp", "log", "tanh", "erf", "sin", "cos", "pow", "expm1", "log1p", "normal_cdf")


class Product(NamedTuple):
    """A sum of `left * right` times factors that it could be taken out of."""

    node: Reduce
    left: Expr
    right: Expr
    outside: list[Expr]


def long_axes(axes: tuple[Axis, ...]) -> set[Axis]:
    return {axis for axis in axes if axis.extent > 1}


def loops(tensor: Tensor) -> list[Reduce]:
    """Its reductions, but for sums with known coefficients."""
    return [node for node in reductions(tensor.body) if not table_factor(node)]


def is_transform(tensor: Tensor) -> bool:
    return bool(reductions(tensor.body)) and not loops(tensor)


def is_costly(expr: Expr) -> bool:
    return any(isinstance(node, Call) and node.op in _COSTLY for node in expr.walk())


def is_operand(expr: Expr) -> bool:
    """Whether a core's loader can read it as it is."""
    is_stored = isinstance(expr, Access) and expr.tensor.table is None and linear_indices(expr) is not None
    return is_stored and expr.dtype in FLOATS


def stored_type(value: Expr) -> str:
    """The narrowest that loses nothing."""
    match value:
        case Call("where", (_, inner, Const(0))) if inner.dtype.is_float:
            return stored_type(inner)
    return value.dtype


def as_stored(value: Expr, dtype: str) -> Expr:
    """What a read of it would give, had it been stored as `dtype`."""
    if value.dtype.is_float:
        is_exact = dtype in ("float32", stored_type(value))
    else:  # as an index it would not wrap around, and would be taken for one that stays in its tensor
        is_exact = dtype == value.dtype and not value.is_index
    return value if is_exact else call(f"as_{dtype}", value)


def as_tensor(name: str, expr: Expr, axes: tuple[Axis, ...], dtype: str | None = None) -> tuple[Tensor, Access]:
    """`expr` stored over `axes`, and the read that takes its place."""
    own = tuple(Axis(axis.extent, f"i{position}") for position, axis in enumerate(axes)) or (Axis(1, "i0"),)
    tensor = Tensor(
        name,
        tuple(a.extent for a in own),
        dtype or expr.dtype,
        own,
        substitute(expr, dict(zip(axes, own, strict=False))),
    )
    return tensor, tensor[axes]


def element(producer: Tensor, read: Access) -> Expr:
    value = substitute(body_of(producer), dict(zip(producer.axes, read.indices, strict=True)))
    return as_stored(value, producer.dtype)


def operand_type(value: Expr, other: Expr) -> str:
    """That a factor is stored as for a core. Two 16-bit operands can use tensor cores, and hold any byte's value."""
    own, others = stored_type(value), stored_type(other)
    if own in ("int8", "uint8", *FLOAT8S):
        return others if others in FLOATS else "float16" if others in FLOAT8S else "float32"
    return own if own in FLOATS else "float32"


def product_of(factors: list[Expr]) -> Expr:
    """In float32, whichever of them come first."""
    return math.prod(factors[1:], start=as_float(factors[0])) if len(factors) > 1 else factors[0]


def contraction_in(tensor: Tensor) -> Product | None:
    """Its one sum of floats, if that has two sides and at least one is reused along an axis of the other."""
    nodes = reductions(tensor.body)
    if len(nodes) != 1 or nodes[0].op != "add" or not nodes[0].dtype.is_float or table_factor(nodes[0]):
        return None
    [node], depth = nodes, set(nodes[0].axes)
    factors = operands(node.body, "mul")
    inside = [factor for factor in factors if depth & set(factor.free_axes)]
    outside = [factor for factor in factors if not depth & set(factor.free_axes)]
    for cut in range(len(inside) - 1, 0, -1):
        left, right = product_of(inside[:cut]), product_of(inside[cut:])
        unshared = set(left.free_axes) ^ set(right.free_axes)
        if not unshared & depth and depth <= set(left.free_axes) and volume(list(unshared)) > 1:
            return Product(node, left, right, outside)
    return None
