"""Refuses a definition in which types do not fit, or an index made of axes can leave its tensor."""

import numpy as np

from autotune.language.expr import LOGIC, Access, Axis, Call, Const, Expr, External, Reduce, operands, volume
from autotune.language.linear import linear
from autotune.language.reference import values_over
from autotune.spec.dtypes import BOOL, ELEMENT_TYPES
from autotune.spec.errors import WorkloadError

_MOST_POINTS = 1 << 24  # that are tried one by one, where intervals prove nothing


def check_body(name: str, body: Expr, axes: tuple[Axis, ...]) -> None:
    if isinstance(body, External):
        return
    if any(axis not in axes for axis in body.free_axes):
        raise WorkloadError(f"{name} uses an axis that is neither one of its indices nor reduced over")
    seen: set[tuple[Expr, tuple[Expr, ...]]] = set()

    def visit(node: Expr, conditions: tuple[Expr, ...]) -> None:
        if (node, conditions) in seen:
            return
        seen.add((node, conditions))
        _check_node(name, node, conditions)
        if isinstance(node, Call) and node.op == "where":
            condition, if_true, if_false = node.args
            visit(condition, conditions)
            visit(if_true, (*conditions, *operands(condition, "and")))
            visit(if_false, (*conditions, *(~part for part in operands(condition, "or"))))
        else:
            for child in node.children:
                visit(child, conditions)

    visit(body, ())


def _check_node(name: str, node: Expr, conditions: tuple[Expr, ...]) -> None:
    if isinstance(node, Access):
        if node.dtype not in ELEMENT_TYPES:
            advice = "float32" if node.dtype.is_float else f"one of {', '.join(ELEMENT_TYPES)}"
            raise WorkloadError(f"{node.tensor.label} is {node.dtype}, which only an external reads: cast to {advice}")
        for position, (index, extent) in enumerate(zip(node.indices, node.tensor.shape, strict=True)):
            where = f"in {name}, axis {position} of {node.tensor.label}"
            if index.is_index:
                low, high = _range(index, extent, conditions)
                if low < 0 or high >= extent:
                    raise WorkloadError(f"{where} has length {extent}, but its index can be {low if low < 0 else high}")
            elif _is_of_axes_alone(index):
                raise WorkloadError(f"{where} needs an index made of axes and whole numbers, with + - * // %")
            elif index.dtype.kind not in ("int", "uint"):
                raise WorkloadError(f"{where} needs an index that is a whole number, not {index.dtype}: cast it")
    elif isinstance(node, Call) and node.op in ("floordiv", "mod"):
        if node.dtype.is_float or (isinstance(divisor := node.args[1], Const) and not divisor.value):
            raise WorkloadError(f"in {name}, // and % need whole numbers, and a divisor that is not zero")
    elif isinstance(node, Call) and any(arg.dtype != BOOL for arg in node.args[: LOGIC.get(node.op, 0)]):
        raise WorkloadError(f"in {name}, where, &, | and ~ need comparisons, each in its own parentheses, or bools")


def _is_of_axes_alone(expr: Expr) -> bool:
    return not any(isinstance(node, Access | Reduce) for node in expr.walk())


def _range(index: Expr, extent: int, conditions: tuple[Expr, ...]) -> tuple[int, int]:
    low, high = interval(index)
    axes = index.free_axes
    if (low >= 0 and high < extent) or volume(axes) > _MOST_POINTS:
        return low, high
    usable = []
    for condition in conditions:
        wider = tuple(dict.fromkeys(axes + condition.free_axes))
        on_axes_alone = _is_of_axes_alone(condition)
        if on_axes_alone and set(condition.free_axes) <= set(index.free_axes):
            usable.append(condition)
        elif on_axes_alone and set(condition.free_axes) & set(index.free_axes) and volume(wider) <= _MOST_POINTS:
            usable.append(condition)
            axes = wider
    values, *masks = np.broadcast_arrays(*(values_over(expr, axes) for expr in (index, *usable)))
    reached = values[np.logical_and.reduce([np.ones(values.shape, bool), *(mask != 0 for mask in masks)])]
    return (int(reached.min()), int(reached.max())) if reached.size else (0, 0)


def interval(index: Expr) -> tuple[int, int]:
    if form := linear(index):
        return form.lowest, form.highest
    assert isinstance(index, Call)
    (a, b), (c, d) = map(interval, index.args)
    if index.op in ("floordiv", "mod"):
        return (a // max(1, c), b // max(1, c)) if index.op == "floordiv" else (0, c - 1)
    ends = {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "mul": (a * c, a * d, b * c, b * d),
        "maximum": (max(a, c), max(b, d)),
        "minimum": (min(a, c), min(b, d)),
    }[index.op]
    return min(ends), max(ends)
