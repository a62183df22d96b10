"""Indices that come from data, as models mean them."""

from autotune.language.expr import Axis, Expr, Reduce, call, converted


def from_the_front(index: Expr, length: int) -> Expr:
    return call("where", index < 0, index + length, index)


def last_naming(position: Expr, named: Expr, j: Expr) -> Expr:
    """The last `j` at which `named` is that position, or -1."""
    row = call("where", call("equal", named, position), converted(j, "int32"), -1)
    return Reduce(row, (j,), "maximum") if isinstance(j, Axis) else row
