"""The contiguous operator: a strided view to a C-ordered array."""

import math
from collections.abc import Iterable, Sequence

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, as_expr, compute, tensor
from autotune.operators import keys
from autotune.operators.keys import Operator, Values
from autotune.spec.dtypes import DTYPE_ALIASES, FLOAT8S, SIZES
from autotune.spec.integers import dense_strides, power_of_two_in
from autotune.spec.sizes import factor_of, highest


def view_of(values: Values) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The view's shape and element strides. An axis of length one has stride zero."""
    shape, strides = values["shape"], values["strides"]
    if strides is None:
        order, dense = values["perm"] or range(len(shape)), dense_strides(shape)
        shape, strides = tuple(shape[axis] for axis in order), [dense[axis] for axis in order]
    return shape, tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and highest offsets of a view's elements from its first one."""
    ends = [((length - 1) * stride, stride < 0) for length, stride in zip(shape, strides, strict=True) if length]
    return sum(end for end, is_back in ends if is_back), sum(end for end, is_back in ends if not is_back)


def _normalize(values: Values) -> None:
    keys.check_ranks(values, "strides")
    keys.check_signs(values, "strides")
    rank = len(values["shape"])
    if (values["perm"] is None) == (values["strides"] is None):
        raise ValueError("give either perm or strides")
    if values["perm"] is not None and sorted(values["perm"]) != list(range(rank)):
        raise ValueError(f"perm must name each axis from 0 to {rank - 1} once")
    shape, strides = view_of(values)
    stored = sorted(range(rank), key=lambda axis: (shape[axis] > 1, -highest(strides[axis])))
    permuted = {
        "shape": tuple(shape[a] for a in stored),
        "perm": tuple(map(stored.index, range(rank))),
        "strides": None,
    }
    is_permutation = view_of(permuted) == (shape, strides)
    values.update(permuted if is_permutation else {"shape": shape, "perm": None, "strides": strides})


def merged(axes: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """Each axis is its length, then its stride in each view. Unit axes go, and neighbours that step as one join."""
    joined: list[tuple[int, ...]] = []
    for length, *strides in axes:
        if joined and joined[-1][1:] == tuple(length * stride for stride in strides):
            joined[-1] = (joined[-1][0] * length, *strides)
        elif length > 1:
            joined.append((length, *strides))
    return joined


def _define(values: Values) -> Definition:
    shape, strides = view_of(values)
    size = SIZES[values["dtype"]]
    back, forth = reach(shape, strides)
    first, end = (values["offset"] - back) * size, (values["offset"] - back + forth + 1) * size

    # Seen as bytes, the copy may move words wider than an element.
    in_bytes = [(length, stride * size) for length, stride in zip(shape, strides, strict=True)]
    *outer, (run, step) = merged([*in_bytes, (size, 1)]) or [(1, 1)]
    unit = math.gcd(*map(factor_of, (first, run, *(stride for _, stride in outer))))
    word = power_of_two_in(unit, 4) if step == 1 else 1
    axes = merged([*((length, stride // word) for length, stride in outer), (run // word, step)]) or [(1, 1)]
    source = tensor("x", (end // word,), f"uint{8 * word}")

    def element(*indices: Axis) -> Expr:
        steps = (index * stride for index, (_, stride) in zip(indices, axes, strict=True))
        return source[sum(steps, as_expr(first // word))]

    return Definition((source,), (compute("out", [length for length, _ in axes], source.dtype, element),))


_KEYS = {
    "shape": keys.numbers(1),
    "perm": keys.numbers(0, None),
    "strides": keys.numbers(None, None),
    "offset": keys.integer(0, least=0),
    "dtype": keys.one_of(tuple(SIZES), "float32", DTYPE_ALIASES | dict.fromkeys(FLOAT8S, "uint8")),
}
CONTIGUOUS = Operator("contiguous", _KEYS, _normalize, _define, varying=("shape", "strides", "offset"))
