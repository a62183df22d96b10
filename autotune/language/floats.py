"""A definition that asks for no whole number or truth value computes and returns floats throughout.

The first release had no other type: there a count of comparisons is a float, and a product of indices cannot overflow.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from autotune.language.expr import COMPARISONS, LOGIC, POSITIONS, Access, Call, Expr, Reduce, Tensor, as_float
from autotune.spec.dtypes import FLOATS


def asks_for_types(declared: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
    """`declared` are the tensors whose type the user chose."""
    bodies = [tensor.body for tensor in tensors if tensor.body is not None]
    return (
        any(tensor.dtype not in FLOATS for tensor in declared)
        or any(map(_is_condition, bodies))
        or any(_needs_types(node) for body in bodies for node in body.walk())
    )


def _is_condition(node: Expr) -> bool:
    return isinstance(node, Call) and node.op in (*COMPARISONS, "and", "or", "not")


def _needs_types(node: Expr) -> bool:
    match node:
        case Access():
            return bool(node.data_indices)
        case Reduce(op=op):
            return op in POSITIONS
        case Call("floordiv" | "mod"):
            return not node.is_index
        case Call(op) if op.startswith("as_"):
            return node.dtype not in FLOATS
    return isinstance(node, Call) and not all(map(_is_condition, node.args[: LOGIC.get(node.op, 0)]))


def in_floats(body: Expr) -> Expr:
    """With casts wherever arithmetic would be on whole numbers, but for that of indices."""

    @cache
    def visit(node: Expr) -> Expr:
        if isinstance(node, Reduce):
            return replace(node, body=as_float(visit(node.body)))
        if not isinstance(node, Call) or node.is_index:
            return node
        new = replace(node, args=tuple(map(visit, node.args)))
        compares_indices = node.op in COMPARISONS and all(arg.is_index for arg in node.args)
        if compares_indices or node.op in ("and", "or", "not") or any(arg.dtype.is_float for arg in new.operands):
            return new
        return replace(new, args=(*new.args[: -len(new.operands)], *map(as_float, new.operands)))

    return visit(body)
