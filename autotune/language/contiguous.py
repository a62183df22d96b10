"""The contiguous operator: a strided view to a C-ordered array."""

import math
from collections.abc import Sequence

from autotune.language import keys
from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, as_expr, compute, tensor
from autotune.language.keys import Key, Operator, Values
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import dense_strides, power_of_two_in

MAX_RANK = 8


def view_of(values: Values) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The view's shape and element strides. An axis of length one has stride zero."""
    shape, strides = values["shape"], values["strides"]
    if strides is None:
        order, dense = values["perm"] or range(len(shape)), dense_strides(shape)
        shape, strides = tuple(shape[axis] for axis in order), [dense[axis] for axis in order]
    return shape, tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and highest offsets of a view's elements from its first one."""
    ends = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


def _normalize(values: Values) -> None:
    rank = len(values["shape"])
    if rank > MAX_RANK:
        raise ValueError(f"shape has {rank} axes, and the most is {MAX_RANK}")
    if (values["perm"] is None) == (values["strides"] is None):
        raise ValueError("give either perm or strides")
    if values["perm"] is not None and sorted(values["perm"]) != list(range(rank)):
        raise ValueError(f"perm must name each axis from 0 to {rank - 1} once")
    if values["strides"] is not None and len(values["strides"]) != rank:
        raise ValueError(f"strides must have one number for each of the {rank} axes")
    shape, strides = view_of(values)
    stored = sorted(range(rank), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    permuted = {
        "shape": tuple(shape[a] for a in stored),
        "perm": tuple(map(stored.index, range(rank))),
        "strides": None,
    }
    is_permutation = view_of(permuted) == (shape, strides)
    values.update(permuted if is_permutation else {"shape": shape, "perm": None, "strides": strides})


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """(length, stride) pairs without unit axes, and with neighbours that step as one axis joined."""
    merged: list[tuple[int, int]] = []
    for length, stride in axes:
        if merged and merged[-1][1] == length * stride:
            merged[-1] = (merged[-1][0] * length, stride)
        elif length > 1:
            merged.append((length, stride))
    return merged or [(1, 1)]


def _define(values: Values) -> Definition:
    shape, strides = view_of(values)
    size = SIZES[values["dtype"]]
    lowest, highest = reach(shape, strides)
    first, end = (values["offset"] - lowest) * size, (values["offset"] - lowest + highest + 1) * size

    # Seen as bytes, the copy may move words wider than an element.
    in_bytes = [(length, stride * size) for length, stride in zip(shape, strides, strict=True)]
    *outer, (run, step) = _merged([*in_bytes, (size, 1)])
    word = power_of_two_in(math.gcd(first, run, *(stride for _, stride in outer)), 4) if step == 1 else 1
    axes = _merged([*((length, stride // word) for length, stride in outer), (run // word, step)])
    source = tensor("x", (end // word,), f"uint{8 * word}")

    def element(*indices: Axis) -> Expr:
        steps = (index * stride for index, (_, stride) in zip(indices, axes, strict=True))
        return source[sum(steps, as_expr(first // word))]

    return Definition((source,), (compute("out", [length for length, _ in axes], source.dtype, element),))


_KEYS = {
    "shape": Key(lambda text: keys.integers(text, 1), spell=keys.joined),
    "perm": Key(lambda text: keys.integers(text, 0), None, keys.joined),
    "strides": Key(lambda text: keys.integers(text, None), None, keys.joined),
    "offset": keys.integer(0, least=0),
    "dtype": keys.one_of(tuple(SIZES), "float32", keys.DTYPE_ALIASES),
}
CONTIGUOUS = Operator("contiguous", _KEYS, _normalize, _define)
