"""Integer arithmetic for tiling."""

from collections.abc import Sequence

from autotune.spec.sizes import factor_of


def ceil_div(value: int, divisor: int) -> int:
    return 1 if value == divisor else (value + divisor - 1) // divisor  # two sizes would not cancel


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two_in(value: int, most: int) -> int:
    """The largest power of two that divides `value`, up to `most`. Every one divides zero."""
    value = factor_of(value)
    return min(value & -value, most) if value else most


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Element strides of a C-ordered array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
