"""Strided views, whose lengths, strides and offsets may be sizes.

A `View` has the methods of a NumPy array that only move elements, so that one function rearranges both.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autotune.networks.lengths import broadcast_shapes, extremes, is_negative, least, most, same, settled
from autotune.operators.contiguous import merged
from autotune.spec.integers import ceil_div

Rearrange = Callable[[Any], Any]  # of a view or an array


class _NeedsCopy(Exception):
    pass


@dataclass(frozen=True)
class View:
    """Strides and the offset are in elements. An axis of length one has stride zero."""

    buffer: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def rearranged(self, rearrange: Rearrange) -> "View | None":
        """None where no strides give that."""
        try:
            return rearrange(self)
        except _NeedsCopy:
            return None

    def _with(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        own = (0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True))
        return replace(self, shape=tuple(shape), strides=tuple(own))

    def transpose(self, order: Sequence[int] | None) -> "View":
        axes = np.broadcast_to(False, range(len(self.shape))).transpose(order).shape  # NumPy checks the order
        return self._with([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def reshape(self, lengths: Sequence[int]) -> "View":
        """Each run of axes that step as one is dealt out to new axes, from the innermost."""
        shape, runs = _completed(self.shape, lengths), merged(zip(self.shape, self.strides, strict=True))
        strides, taken = list[int](), 1
        for length in reversed(shape):
            strides.insert(0, runs[-1][1] * taken if runs else 0)
            taken *= length
            if len(runs) > 1 and same(taken, runs[-1][0]):
                runs, taken = runs[:-1], 1
        if len(runs) > 1:
            raise _NeedsCopy
        return self._with(shape, strides)

    def __getitem__(self, slices: tuple[slice, ...]) -> "View":
        """A slice for each axis."""
        shape, strides, offset = [], [], self.offset
        for own, length, stride in zip(slices, self.shape, self.strides, strict=True):
            start, count, step = _picked(own, length)
            shape.append(count)
            strides.append(stride * step)
            offset += start * stride
        return replace(self._with(shape, strides), offset=offset)


def broadcast_to(x: Any, shape: Sequence[int]) -> Any:
    if not isinstance(x, View):
        return np.broadcast_to(x, shape)
    return x._with(shape, (0,) * (len(broadcast_shapes(x.shape, shape)) - len(x.shape)) + x.strides)


def reshaped_to(shape: Sequence[int]) -> Rearrange:
    return lambda array: array.reshape(shape)


def shape_after(shape: tuple[int, ...], rearrange: Rearrange) -> tuple[int, ...]:
    return rearrange(View(0, "", shape, (0,) * len(shape))).shape


def _completed(old: Sequence[int], new: Sequence[int]) -> tuple[int, ...]:
    """With -1 replaced by what is left."""
    total, known = math.prod(old), [length for length in new if length != -1]
    if len(new) - len(known) < 2 and all(extremes(length)[0] > 0 for length in known):
        shape = tuple(settled(total // math.prod(known)) if length == -1 else length for length in new)
        if same(math.prod(shape), total):
            return shape
    raise ValueError(f"cannot reshape {tuple(old)} into {tuple(new)}")


def _picked(own: slice, length: int) -> tuple[int, int, int]:
    """The first position, the count and the step, as Python slices."""
    step = 1 if own.step is None else own.step
    if not isinstance(step, int) or not step:
        raise ValueError(f"a slice cannot step by {step!r}")
    first, last = (0, length) if step > 0 else (length - 1, -1)

    def clamped(end: int | None, default: int) -> int:
        if end is None:
            return default
        return most(end + length, -(step < 0)) if is_negative(end) else least(end, length - (step < 0))

    start, stop = clamped(own.start, first), clamped(own.stop, last)
    return start, settled(ceil_div(most(stop - start if step > 0 else start - stop, 0), abs(step))), step
