"""Reductions over some axes, and the normalisations that divide by one."""

import itertools
import math
from collections.abc import Callable
from functools import partial

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, ExprLike, Reduce, Tensor, call, compute, reciprocal, tensor
from autotune.operators import keys
from autotune.operators.keys import DTYPE, Key, Operator, Values, check_ranks, numbers, parse_real

REDUCTIONS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
NORMALISATIONS = ("softmax", "log_softmax", "standardize")

Element = Callable[[tuple[Axis, ...]], Expr]


def _normalize(values: Values) -> None:
    """Neighbours that are both reduced, or both kept, become one axis."""
    shape, axes = values["shape"], values["axes"]
    if max(axes) >= len(shape):
        raise ValueError(f"shape has no axis {max(axes)}")
    long = [(axis in axes, length) for axis, length in enumerate(shape) if length > 1]
    runs = [(flag, math.prod(n for _, n in run)) for flag, run in itertools.groupby(long, lambda each: each[0])]
    runs += [] if any(is_reduced for is_reduced, _ in runs) else [(True, 1)]
    values["shape"] = tuple(length for _, length in runs)
    values["axes"] = tuple(axis for axis, (is_reduced, _) in enumerate(runs) if is_reduced)
    values["epsilon"] = values["epsilon"] if values["kind"] == "standardize" else 0.0
    values["source"] = None if values["source"] == values["dtype"] else values["source"]
    check_ranks(values)


def _define(values: Values) -> Definition:
    shape, axes, kind, dtype = (values[key] for key in ("shape", "axes", "kind", "dtype"))
    x = tensor("x", shape, values["source"] or dtype)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    share = reciprocal(math.prod(shape[axis] for axis in axes))

    def reduced(name: str, op: str, element: Element, scale: ExprLike = 1, dtype: str = "float32") -> Tensor:
        def total(*own: Axis) -> Expr:
            at = dict(zip(kept, own, strict=False)) | {axis: Axis(shape[axis]) for axis in axes}
            node = Reduce(element(tuple(at[axis] for axis in sorted(at))), tuple(at[axis] for axis in axes), op)
            return node if scale == 1 else node * scale

        return compute(name, [shape[axis] for axis in kept] or (1,), dtype, total)

    def of_row(statistic: Tensor, at: tuple[Axis, ...]) -> Expr:
        return statistic[tuple(at[axis] for axis in kept)]

    def less(statistic: Tensor, at: tuple[Axis, ...]) -> Expr:
        return x[at] - of_row(statistic, at)

    if kind in REDUCTIONS:
        output = reduced("out", REDUCTIONS[kind], x.__getitem__, share if kind == "mean" else 1, dtype)
    elif kind == "standardize":
        centred = partial(less, reduced("mean", "add", x.__getitem__, share))
        variance, epsilon = reduced("variance", "add", lambda at: centred(at) ** 2, share), values["epsilon"]
        output = compute("out", shape, dtype, lambda *at: centred(at) * call("rsqrt", of_row(variance, at) + epsilon))
    else:
        shifted = partial(less, reduced("peak", "maximum", x.__getitem__))
        weight = reduced("weight", "add", lambda at: call("exp", shifted(at)))
        ways = {
            "softmax": lambda *at: call("exp", shifted(at)) * (1 / of_row(weight, at)),
            "log_softmax": lambda *at: shifted(at) - call("log", of_row(weight, at)),
        }
        output = compute("out", shape, dtype, ways[kind])
    return Definition((x,), (output,))


_KEYS = {
    "shape": numbers(1),
    "axes": numbers(0),
    "kind": keys.one_of((*REDUCTIONS, *NORMALISATIONS), "sum"),
    "epsilon": Key(parse_real, 0.0),
    "source": Key(DTYPE["dtype"].parse, None),  # the input's type, where it is not the result's
}
REDUCE = Operator("net.reduce", _KEYS | DTYPE, _normalize, _define, varying=("shape",))
