"""Recognises the forms that rules care about."""

import math
from typing import NamedTuple

from autotune.language.expr import Access, Axis, Call, Const, Expr, Reduce, Tensor, operands, reductions, volume
from autotune.language.linear import linear_indices
from autotune.language.tables import table_factor

_COSTLY = ("exp", "log", "tanh", "erf", "sin", "cos", "pow")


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
    return isinstance(expr, Access) and expr.tensor.table is None and linear_indices(expr) is not None


def stored_type(value: Expr) -> str:
    """The narrowest that loses nothing, since a 16-bit operand can use tensor cores."""
    match value:
        case Access(tensor):
            return tensor.dtype
        case Call("where", (_, inner, Const(0))):
            return stored_type(inner)
        case Call(op) if op.startswith("as_"):
            return op.removeprefix("as_")
    return "float32"


def product_of(factors: list[Expr]) -> Expr:
    return math.prod(factors[1:], start=factors[0])


def contraction_in(tensor: Tensor) -> Product | None:
    """Its one sum, if that has two sides and at least one is reused along an axis of the other."""
    nodes = reductions(tensor.body)
    if len(nodes) != 1 or nodes[0].op != "add" or table_factor(nodes[0]):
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
