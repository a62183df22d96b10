"""Concatenation and padding. A read outside a tensor is zero, which both rely on."""

import itertools
from functools import reduce
from operator import add, and_

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, call, compute, tensor
from autotune.operators import keys
from autotune.operators.keys import DTYPE, Key, Operator, Values, check_ranks, numbers, parse_real
from autotune.spec.sizes import larger

MOST_PARTS = 16


def _check_parts(values: Values) -> None:
    if len(values["parts"]) > MOST_PARTS:
        raise ValueError(f"there are at most {MOST_PARTS} parts")


def _define_concat(values: Values) -> Definition:
    rows, parts, dtype = values["rows"], values["parts"], values["dtype"]
    inputs = tuple(tensor(f"x{position}", (rows, width), dtype) for position, width in enumerate(parts))
    starts = list(itertools.accumulate(parts, initial=0))

    def element(row: Axis, column: Axis) -> Expr:
        return reduce(add, (each[row, column - start] for each, start in zip(inputs, starts, strict=False)))

    return Definition(inputs, (compute("out", (rows, starts[-1]), dtype, element),))


def _normalize_pad(values: Values) -> None:
    check_ranks(values, "before", "after")
    is_filled = values["mode"] == "constant" and any(values["before"] + values["after"])
    values["value"] = values["value"] if is_filled else 0.0


def source_index(mode: str, index: Expr, length: int) -> Expr:
    if mode == "wrap":
        return index % length
    if mode == "edge" or length == 1:
        return call("minimum", call("maximum", index, 0), length - 1)
    folded = index % larger(2 * length - 2, 1)
    return call("minimum", folded, 2 * length - 2 - folded)


def _define_pad(values: Values) -> Definition:
    shape, before, after, mode = (values[key] for key in ("shape", "before", "after", "mode"))
    x = tensor("x", shape, values["dtype"])
    padded = [axis for axis in range(len(shape)) if before[axis] or after[axis]]

    def element(*axes: Axis) -> Expr:
        at: list[Expr] = list(axes)
        for axis in padded:
            at[axis] -= before[axis]
            at[axis] = at[axis] if mode == "constant" else source_index(mode, at[axis], shape[axis])
        if not values["value"]:
            return x[tuple(at)]
        is_inside = reduce(and_, ((at[axis] >= 0) & (at[axis] < shape[axis]) for axis in padded))
        return call("where", is_inside, x[tuple(at)], values["value"])

    return Definition((x,), (compute("out", list(map(sum, zip(shape, before, after, strict=True))), x.dtype, element),))


_CONCAT_KEYS = {"rows": keys.integer(), "parts": numbers(1)}
CONCAT = Operator("net.concat", _CONCAT_KEYS | DTYPE, _check_parts, _define_concat, varying=("rows", "parts"))
_PAD_KEYS = {
    "shape": numbers(1),
    "before": numbers(0),
    "after": numbers(0),
    "mode": keys.one_of(("constant", "edge", "reflect", "wrap"), "constant"),
    "value": Key(parse_real, 0.0),
}
PAD = Operator("net.pad", _PAD_KEYS | DTYPE, _normalize_pad, _define_pad, varying=("shape", "before", "after"))
