"""Evaluates a definition with NumPy in float64. It shares no code with the generator."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from autotune.language.expr import Access, Axis, Call, Const, Expr, External, Reduce, Tensor, operands, volume
from autotune.language.linear import address, linear_indices
from autotune.spec.dtypes import FLOATS
from autotune.spec.errors import WorkloadError

Array = NDArray[Any]
Ranges = dict[Axis, range]  # the array for an expression has one dimension for each entry, in order

_CHUNK_ELEMENTS = 1 << 24


def _erf(x: Array) -> Array:
    """A Taylor series about the nearest multiple of 1/64, as NumPy has no erf. Its error is below 1e-12."""
    clipped = np.clip(np.nan_to_num(x), -6, 6)
    knot = np.rint(clipped * 64).astype(np.intp)
    at, d = knot / 64, clipped - knot / 64
    known = np.array([math.erf(step / 64) for step in range(-384, 385)])[knot + 384]
    series = d * (1 + d * (-at + d * ((2 * at * at - 1) / 3 + d * at * (3 - 2 * at * at) / 6)))
    return np.where(np.isnan(x), np.nan, known + 2 / math.sqrt(math.pi) * np.exp(-at * at) * series)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": _erf,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.float_power,
    "less": lambda a, b: 1.0 * (a < b),
    "less_equal": lambda a, b: 1.0 * (a <= b),
    "equal": lambda a, b: 1.0 * (a == b),
    "and": np.multiply,
    "or": np.maximum,
    "not": lambda a: 1 - a,
    "where": np.where,
    **{f"as_{dtype}": lambda x: x * 1.0 for dtype in FLOATS},  # its rounding counts against the tolerance
}


def evaluate(tensor: Tensor, inputs: Mapping[str, Array]) -> Array:
    """The values of `tensor`: float64 for floating-point types, unchanged bits otherwise."""
    return evaluate_all([tensor], inputs)[0]


def evaluate_all(tensors: Sequence[Tensor], inputs: Mapping[str, Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        return list(map(_Evaluator(inputs).values, tensors))


def values_over(expr: Expr, axes: Sequence[Axis]) -> Array:
    """An expression of axes alone, with a dimension for each of `axes`."""
    return _Evaluator({})._value(expr, {axis: range(axis.extent) for axis in axes}, {})


class _Evaluator:
    def __init__(self, inputs: Mapping[str, Array]) -> None:
        self._inputs = inputs
        self._values: dict[Tensor, Array] = {}
        self._views: dict[Access, Array | None] = {}

    def values(self, tensor: Tensor) -> Array:
        if tensor not in self._values:
            self._values[tensor] = self._compute(tensor)
        return self._values[tensor]

    def _compute(self, tensor: Tensor) -> Array:
        dtype = np.float64 if tensor.dtype in FLOATS else tensor.dtype
        if tensor.table is not None:
            return np.array(tensor.table, dtype).reshape(tensor.shape)
        if isinstance(tensor.body, External):
            return self._external(tensor, tensor.body)
        if tensor.body is None:
            return np.ascontiguousarray(self._inputs[tensor.name], dtype).reshape(tensor.shape)
        result = np.empty(tensor.shape, dtype)
        for ranges in _chunks(tensor.body, {axis: range(axis.extent) for axis in tensor.axes}):
            result[tuple(slice(r.start, r.stop) for r in ranges.values())] = self._value(tensor.body, ranges, {})
        return result

    def _external(self, tensor: Tensor, node: External) -> Array:
        result = np.asarray(node.function(*(self.values(each).copy() for each in node.arguments)), np.float64)
        if result.shape != tensor.shape and (result.shape, tensor.shape) != ((), (1,)):
            raise WorkloadError(f"the function for {tensor.label} gives shape {result.shape}, not {tensor.shape}")
        return result.reshape(tensor.shape)

    def _value(self, expr: Expr, ranges: Ranges, known: dict[Expr, Array]) -> Array:
        if expr not in known:
            known[expr] = self._node(expr, ranges, known)
        return known[expr]

    def _node(self, expr: Expr, ranges: Ranges, known: dict[Expr, Array]) -> Array:
        if isinstance(expr, Const):
            return np.full([1] * len(ranges), expr.value)
        if isinstance(expr, Axis):
            return np.array(ranges[expr]).reshape([-1 if axis is expr else 1 for axis in ranges])
        if isinstance(expr, Call):
            return _FUNCTIONS[expr.op](*(self._value(arg, ranges, known) for arg in expr.args))
        if isinstance(expr, Reduce):
            return self._sum(expr, ranges) if expr.op == "add" else self._extremum(expr, ranges)
        assert isinstance(expr, Access)
        view = self._strided_view(expr)
        if view is None:
            return self._gather(expr, ranges, known)
        part = view[tuple(slice(ranges[axis].start, ranges[axis].stop) for axis in expr.free_axes)]
        part = part.transpose([expr.free_axes.index(axis) for axis in ranges if axis in expr.free_axes])
        return part[tuple(slice(None) if axis in expr.free_axes else None for axis in ranges)]

    def _strided_view(self, access: Access) -> Array | None:
        """A linear access as an array over its own axes, with no copy but for padding."""
        if access not in self._views:
            self._views[access] = None
            if (forms := linear_indices(access)) is not None:
                data = self.values(access.tensor)
                pads = [(max(0, -f.lowest), max(0, f.highest + 1 - n)) for f, n in zip(forms, data.shape, strict=True)]
                data = np.pad(data, pads) if any(map(any, pads)) else data
                where = address(forms, data.strides)
                start = where.start + sum(pad[0] * stride for pad, stride in zip(pads, data.strides, strict=True))
                shape, strides = [a.extent for a in access.free_axes], [where.steps[a] for a in access.free_axes]
                self._views[access] = as_strided(data.reshape(-1)[start // data.itemsize :], shape, strides)
        return self._views[access]

    def _gather(self, access: Access, ranges: Ranges, known: dict[Expr, Array]) -> Array:
        data = self.values(access.tensor)
        valid: Any = True
        indices = []
        for expr, extent in zip(access.indices, data.shape, strict=True):
            index = self._value(expr, ranges, known)
            valid = valid & (index >= 0) & (index < extent)
            indices.append(np.clip(index, 0, extent - 1))
        for expr, limit in access.limits:
            valid = valid & (self._value(expr, ranges, known) < limit)
        return np.where(valid, data[tuple(indices)], 0)

    def _extremum(self, node: Reduce, ranges: Ranges) -> Array:
        values = self._value(node.body, ranges | {axis: range(axis.extent) for axis in node.axes}, {})
        return (np.max if node.op == "maximum" else np.min)(values, tuple(range(len(ranges), values.ndim)))

    def _sum(self, node: Reduce, ranges: Ranges) -> Array:
        inner = ranges | {axis: range(axis.extent) for axis in node.axes}
        arrays: list[Any] = []
        lengths = [1] * len(inner)
        for factor in _factors(node):
            value = self._value(factor, inner, {}).astype(np.float64, copy=False)
            arrays += [value.squeeze(), [dim for dim, length in enumerate(value.shape) if length > 1]]
            lengths = list(map(max, lengths, value.shape))
        kept = lengths[: len(ranges)]
        result = np.einsum(*arrays, [dim for dim, length in enumerate(kept) if length > 1], optimize=True)
        repeats = node.length // math.prod(lengths[len(ranges) :])  # summed axes that the body does not use
        return result.reshape(kept) * repeats if repeats > 1 else result.reshape(kept)


def _factors(node: Reduce) -> list[Expr]:
    return operands(node.body, "mul") if node.op == "add" else [node.body]


def _chunks(body: Expr, ranges: Ranges) -> Iterator[Ranges]:
    """Halves the ranges until no array that `body` needs is large."""
    factors = [factor for node in body.walk() if isinstance(node, Reduce) for factor in _factors(node)]

    def elements(axes: tuple[Axis, ...]) -> int:
        summed = volume([axis for axis in axes if axis not in ranges])
        return summed * math.prod(len(ranges[axis]) for axis in axes if axis in ranges)

    largest = max([tuple(ranges), *(factor.free_axes for factor in factors)], key=elements)
    axis = next((axis for axis in ranges if axis in largest and len(ranges[axis]) > 1), None)
    if axis is None or elements(largest) <= _CHUNK_ELEMENTS:
        yield ranges
        return
    middle = len(ranges[axis]) // 2
    yield from _chunks(body, ranges | {axis: ranges[axis][:middle]})
    yield from _chunks(body, ranges | {axis: ranges[axis][middle:]})
