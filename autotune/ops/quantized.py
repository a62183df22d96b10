"""`autotune.quantized`: a weight as codes, scales and zero points."""

import itertools
import json
import math
import weakref
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.execute.arrays import Array, kind_of
from autotune.execute.constant import Constant
from autotune.operators.quantization import FLOAT8, LIMITS, bits_of, has_zeros
from autotune.operators.task import Task
from autotune.ops.tickets import enrol
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import WorkloadError, suggestion
from autotune.spec.integers import ceil_div


class Quantized:
    """Made by `quantized`. It belongs to no array library, and a device holds only the form that its kernels read."""

    def __init__(
        self,
        codes: NDArray[Any],
        scales: NDArray[Any],
        zeros: NDArray[Any] | None,
        shape: tuple[int, ...],
        dtype: str,
        group: int | None,
    ) -> None:
        """The arrays are as a workload takes them, and nobody writes to them any more."""
        self.shape, self.dtype, self.group = shape, dtype, group
        self._has_zeros = zeros is not None or dtype == "uint4"
        self._arrays = codes, scales, zeros
        self._stacks: dict[tuple[Any, ...], Quantized] = {}  # that start with its rows, by weak references to the rest
        self._glance = (shape, Quantized, dtype, group, self._has_zeros)
        if codes.size:
            enrol(self, json.dumps([shape, dtype, group, self._has_zeros]))

    @staticmethod
    def hollow(shape: tuple[int, ...], dtype: str, group: int | None, has_zeros: bool) -> "Quantized":
        """One that holds nothing, for a call that is only traced."""
        nothing = np.empty(0)
        return Quantized(nothing, nothing, nothing if has_zeros else None, shape, dtype, group)

    def _unpacked(self) -> "Quantized":
        """An equal one, of which no device holds anything."""
        return Quantized(*self._arrays, self.shape, self.dtype, self.group)

    @cached_property
    def _parts(self) -> tuple[Constant, ...]:
        codes, scales, zeros = self._arrays
        arrays = codes, scales, np.broadcast_to(np.float32(0), scales.shape) if zeros is None else zeros
        return tuple(Constant(each, is_snapshot=True, stays_on_host=True) for each in arrays)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._arrays if each is not None)

    @property
    def _keys(self) -> dict[str, Any]:
        return {"weight_dtype": self.dtype, "group": self.group, "zeros": self._has_zeros}

    def _parts_for(self, task: Task) -> Sequence[Constant]:
        """The inputs that take its place."""
        if (task.values.get("weight_dtype"), task.values.get("group")) != (self.dtype, self.group):
            raise WorkloadError(f"{task} does not take {self}")
        if self.shape[1:] != _row_shape(task):  # which codes that share their bytes no longer show
            raise WorkloadError(f"{task} takes a weight whose rows have shape {_row_shape(task)}, not {self}")
        if self._arrays[2] is not None and not has_zeros(task.values):
            raise WorkloadError(f"{task} takes a weight with no zeros: give it zeros=true")
        return self._parts[: 2 + has_zeros(task.values)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized, (*self._arrays, self.shape, self.dtype, self.group)

    def __deepcopy__(self, _: object) -> "Quantized":
        return self  # it never changes, so copies of a model share its packed form

    def __repr__(self) -> str:
        grouping = f"groups of {self.group}" if self.group else "a scale for each row"
        return f"<{self.dtype} weight of shape {self.shape} with {grouping}>"


def stacked(parts: Sequence[Quantized]) -> Quantized:
    """With the rows of all, which are of one kind. The first keeps it, and all of them then lie in its arrays."""
    first, key = parts[0], tuple(map(weakref.ref, parts[1:]))
    if key not in first._stacks:
        arrays = [each._arrays for each in parts]
        codes, scales = np.concatenate([each[0] for each in arrays]), np.concatenate([each[1] for each in arrays])
        zeros = np.concatenate([np.zeros_like(like) if own is None else own for _, like, own in arrays])
        for part, end in zip(parts, itertools.accumulate(each.shape[0] for each in parts), strict=True):
            rows = slice(end - part.shape[0], end)
            part._arrays = codes[rows], scales[rows], None if part._arrays[2] is None else zeros[rows]
            vars(part).pop("_parts", None)  # with the old arrays, and what devices have packed of them
        shape = (len(codes), *first.shape[1:])
        whole = Quantized(codes, scales, zeros if first._has_zeros else None, shape, first.dtype, first.group)
        first._stacks = {own: old for own, old in first._stacks.items() if all(each() for each in own)} | {key: whole}
    return first._stacks[key]


def _row_shape(task: Task) -> tuple[int, ...]:
    values = task.values
    return (values["k"],) if task.op == "dense" else (*values["kernel"], values["ci"] // values["groups"])


def quantized(
    values: Array, scales: Array, zeros: Array = None, dtype: Any = None, group: int | None = None
) -> Quantized:
    """The constant weight `(values - zeros) * scales`, for `ops.dense` and `ops.conv2d`.

    `values` has one element for each, and `dtype` is their own type unless it is given. `scales` and `zeros` have one
    number for each row, or for each `group` of a row's elements, of which the last may be short.
    """
    codes = _on_host("values", values)
    if codes.ndim not in (2, 4) or not codes.size:
        raise WorkloadError(f"values must be w[n, k] or w[co, kh, kw, ci / groups], and not empty: not {codes.shape}")
    name, (n, k) = _type_name(dtype, codes), (codes.shape[0], math.prod(codes.shape[1:]))
    factors = _factors("scales", scales, n)
    shifts = None if zeros is None else _factors("zeros", zeros, n)
    if shifts is not None and shifts.shape[1] not in (1, factors.shape[1]):
        raise WorkloadError(f"zeros has {shifts.shape[1]} groups in a row, but scales has {factors.shape[1]}")
    shifts = np.broadcast_to(shifts, factors.shape) if shifts is not None and shifts.any() else None
    if shifts is not None and name == FLOAT8:
        raise WorkloadError(f"a weight of {FLOAT8} has no zeros")
    if codes.ndim == 4 and factors.shape[1] > 1:
        raise WorkloadError(f"a convolution has a scale for each of its {n} output channels, not {factors.shape}")
    length = _group_length(group, k, factors.shape[1])
    seen = factors.shape if length else (n,)
    rest = (None if each is None else np.array(each, order="C").reshape(seen) for each in (factors, shifts))
    return Quantized(stored_codes(codes, name), *rest, codes.shape, name, length)  # type: ignore[call-arg, arg-type]


def _on_host(name: str, array: Array) -> NDArray[Any]:
    if getattr(array, "is_quantized", False):
        raise WorkloadError(
            f"{name} is a quantized PyTorch tensor: give its int_repr(), and its scales and zero points"
        )
    if getattr(array, "is_meta", False):
        raise WorkloadError(f"{name} is on PyTorch's meta device, and has no elements yet")
    try:
        data = np.asarray(array) if isinstance(array, int | float | list | tuple) else kind_of(array).on_host(array)
    except ValueError as error:  # lists of unequal lengths
        raise WorkloadError(f"{name} is no array: {error}") from None
    if data.dtype.kind in "OSUcb":
        raise WorkloadError(f"{name} must hold real numbers, not {data.dtype}")
    return data


def _type_name(dtype: Any, codes: NDArray[Any]) -> str:
    given = codes.dtype if dtype is None else dtype
    name = str(getattr(given, "__name__", None) or getattr(given, "name", given)).lower().removeprefix("torch.")
    if name not in LIMITS:
        cause = f"values are {name}, so give their dtype" if dtype is None else f"bad dtype {name!r}"
        raise WorkloadError(f"{cause}: {suggestion(name, LIMITS)}")
    return name


def _factors(name: str, array: Array, n: int) -> NDArray[Any]:
    """As [n, groups]. One number serves every row."""
    data = _on_host(name, array)
    data = data.reshape(-1) if data.shape[1:] == (1, 1, 1) else data  # as they broadcast over a convolution's weight
    if data.ndim > 2 or not data.size or (data.size > 1 and data.shape[0] != n):
        hint = ": transpose it" if data.ndim == 2 and data.shape[1] == n else ""
        raise WorkloadError(f"{name} has shape {data.shape}, but ({n},) or ({n}, groups) is needed{hint}")
    with np.errstate(over="ignore"):
        data = data.astype(np.float32).reshape(len(data) if data.ndim else 1, -1)
    if not np.isfinite(data).all():
        raise WorkloadError(f"{name} must be finite, but one is {data[~np.isfinite(data)][0]}")
    return np.broadcast_to(data, (n, data.shape[1]))


def _group_length(group: Any, k: int, count: int) -> int | None:
    if group is None and k % count:
        raise WorkloadError(f"scales has {count} groups in a row, which do not divide k={k}: give the group's length")
    if group is not None and (isinstance(group, bool) or not isinstance(group, Integral) or group < 1):
        raise WorkloadError(f"group must be a positive whole number, not {group!r}")
    length = k // count if group is None else int(group)
    if ceil_div(k, length) != count:
        raise WorkloadError(f"k={k} has {ceil_div(k, length)} groups of {length}, but scales has {count} in a row")
    return length if count > 1 else None


def stored_codes(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """A copy as a workload takes it. Raises where the type does not hold every value."""
    low, high = LIMITS[dtype]
    values = values if values.dtype.kind in "iu" or values.dtype.itemsize > 2 else values.astype(np.float32)
    with np.errstate(invalid="ignore"):
        codes = values.astype(numpy_dtype(dtype.replace("int4", "int8")), order="C")
    is_whole = values.dtype.kind in "iu" and dtype != FLOAT8
    if not (
        low <= values.min() and values.max() <= high and (is_whole or (codes.astype(values.dtype) == values).all())
    ):
        at = np.argwhere(~((values >= low) & (values <= high) & (codes.astype(values.dtype) == values)))[0]
        raise WorkloadError(
            f"values{at.tolist()} is {values[*at]}, which is not a value of {dtype}, from {low} to {high}"
        )
    if bits_of(dtype) == 8:
        return codes
    halves = codes.reshape(len(codes), -1).view(np.uint8) & 15
    pairs = halves[:, ::2].copy()
    pairs[:, : halves.shape[1] // 2] |= halves[:, 1::2] << 4
    return pairs
