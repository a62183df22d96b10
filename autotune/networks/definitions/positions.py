"""Tensors whose elements follow from their positions."""

import math
from collections.abc import Sequence
from typing import Any

from autotune.language.expr import Expr, ExprLike, as_expr, call, converted
from autotune.networks.definitions.elements import Operand, literal, predicate, where
from autotune.networks.graph import Graph, Value
from autotune.spec.dtypes import DTYPES


def replaced(at: Sequence[Any], axis: int, *indices: Any) -> tuple[Any, ...]:
    return (*at[:axis], *indices, *at[axis + 1 :])


def flat_position(at: Sequence[ExprLike], shape: Sequence[int]) -> Expr:
    steps = (i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(at) if shape[axis] != 1)
    return as_expr(sum(steps, as_expr(0)))


def full(graph: Graph, shape: Sequence[int], value: Operand, dtype: str) -> Value:
    """`value` is a number, a size, or a constant with one element."""
    number = literal(value)
    return graph.compute([], shape, dtype, lambda *_: as_expr(math.nan) if number is None else number)


def arange(graph: Graph, count: int, dtype: str, start: float = 0, step: float = 1) -> Value:
    """The count, and a start or a step that is whole, may be sizes."""

    def element(i: Expr) -> Expr:
        scaled = i if step == 1 else converted(i, DTYPES[dtype].accumulator) * step
        return scaled if start == 0 else scaled + start

    return graph.compute([], (count,), dtype, element)


def of_sizes(graph: Graph, sizes: Sequence[int], shape: Sequence[int], dtype: str) -> Value:
    """A few numbers that the host works out for each call, in C order."""

    def element(*at: Expr) -> Expr:
        result, position = as_expr(sizes[-1]), flat_position(at, shape)
        for number in reversed(range(len(sizes) - 1)):
            result = call("where", position < number + 1, sizes[number], result)
        return result

    return graph.compute([], shape, dtype, element)


def triangle(graph: Graph, x: Value, diagonal: Value | int = 0, upper: bool = False) -> Value:
    """Of each matrix in the last two axes. The rest is zero."""
    rows, columns = x.shape[-2:]
    above = graph.compute([], (rows, columns), "int64", lambda row, column: column - row)
    kept = predicate(graph, "greater_equal" if upper else "less_equal", above, diagonal)
    return where(graph, kept, x, 0)
