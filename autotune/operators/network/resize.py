"""Nearest and linear resampling.

On each axis, position `i` of the result reads the source at `(i * steps + starts) / units`: whole numbers, so that no
rounding picks a neighbour. `nearest` takes the floor of that. Beyond an edge, the edge repeats.
"""

import math

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, call, compute, reciprocal, tensor
from autotune.operators import keys
from autotune.operators.keys import DTYPE, Operator, Values, check_ranks, numbers
from autotune.spec.sizes import factor_of

_MAPPING = ("steps", "starts", "units")


def _normalize(values: Values) -> None:
    check_ranks(values, "size", *_MAPPING)
    by_axis = list(zip(*(values[key] for key in _MAPPING), strict=True))
    for position, key in enumerate(_MAPPING):
        values[key] = tuple(mapping[position] // math.gcd(*map(factor_of, mapping)) for mapping in by_axis)


def _define(values: Values) -> Definition:
    shape, size = values["shape"], values["size"]
    x = tensor("x", shape, values["dtype"])

    def sample(chosen: tuple[Expr, ...], rest: tuple[Axis, ...]) -> Expr:
        if not rest:
            return x[chosen]
        axis = len(chosen)
        step, start, unit = (values[key][axis] for key in _MAPPING)
        if (step, start, unit, size[axis]) == (1, 0, 1, shape[axis]):
            return sample((*chosen, rest[0]), rest[1:])
        position = rest[0] * step + start

        def tap(index: Expr) -> Expr:
            return sample((*chosen, call("minimum", call("maximum", index, 0), shape[axis] - 1)), rest[1:])

        if values["mode"] == "nearest" or unit == 1:
            return tap(position // unit)
        weight = (position % unit) * reciprocal(unit)
        return tap(position // unit) * (1 - weight) + tap(position // unit + 1) * weight

    return Definition((x,), (compute("out", size, x.dtype, lambda *axes: sample((), axes)),))


_KEYS = {
    "shape": numbers(1),
    "size": numbers(1),
    "steps": numbers(0),
    "starts": numbers(None),
    "units": numbers(1),
    "mode": keys.one_of(("nearest", "linear"), "nearest"),
}
RESIZE = Operator("net.resize", _KEYS | DTYPE, _normalize, _define, varying=("shape", "size", *_MAPPING))
