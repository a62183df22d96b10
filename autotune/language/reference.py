"""Evaluates a definition with NumPy, floats in float64. It shares no code with the generator."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from autotune.language.expr import (
    POSITIONS,
    Access,
    Axis,
    Call,
    Const,
    Expr,
    External,
    Reduce,
    Tensor,
    common_type,
    in_order,
    operands,
    volume,
)
from autotune.language.linear import address, linear_indices
from autotune.language.slicing import Ranges, Slicing, slicings
from autotune.language.threads import on_all_cores, thread_count
from autotune.spec.dtypes import DTYPES, FLOAT8S, FLOATS, numpy_dtype
from autotune.spec.errors import WorkloadError, walking_a_definition

Array = NDArray[Any]

_CHUNK_ELEMENTS = 1 << 24
_TEMPORARIES = 2  # of a slice, for each element that it keeps
_KNOTS = 1024  # in a unit
_LAST_KNOT = 28 * _KNOTS  # where erfc has vanished


@cache
def _at_knots(function: Callable[[float], float]) -> Array:
    return np.array([function(step / _KNOTS) for step in range(-_LAST_KNOT, _LAST_KNOT + 1)])


def _error_function(function: Callable[[float], float], sign: int, x: Array) -> Array:
    """erf or erfc, which NumPy lacks, by a Taylor series about the nearest knot. Its relative error is below 1e-9."""
    clipped = np.clip(np.nan_to_num(x), -_LAST_KNOT / _KNOTS, _LAST_KNOT / _KNOTS)
    knot = np.rint(clipped * _KNOTS).astype(np.intp)
    at, d = knot / _KNOTS, clipped - knot / _KNOTS
    series = d * (1 + d * (-at + d * ((2 * at * at - 1) / 3 + d * at * (3 - 2 * at * at) / 6)))
    value = _at_knots(function)[knot + _LAST_KNOT] + sign * 2 / math.sqrt(math.pi) * np.exp(-at * at) * series
    return np.where(np.isnan(x), np.nan, value)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "fmod": np.fmod,  # of floats, with the dividend's sign
    "maximum": np.maximum,
    "minimum": np.minimum,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": partial(_error_function, math.erf, 1),
    "normal_cdf": lambda x: _error_function(math.erfc, -1, -math.sqrt(0.5) * x) / 2,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "reciprocal": lambda x: 1 / x,  # of a number from 1 on, for which a GPU has a quick instruction
    "round": lambda x: np.rint(x.astype(np.float32)).astype(np.float64),  # as a float32, a near tie may be a tie
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.float_power,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "bits": lambda x: x.astype(np.float32).view(np.int32),
}
_REDUCTIONS: dict[str, Callable[..., Array]] = {"maximum": np.max, "minimum": np.min}
_LARGEST = {"float8_e4m3fn": 448, "float8_e5m2": 57344}


def _held_as(dtype: str) -> Any:
    return np.float64 if DTYPES[dtype].is_float else str(dtype)


def cast(x: Array, dtype: str) -> Array:
    """Rounding to one of the wider floats is left out: it counts against the tolerance."""
    if dtype in FLOAT8S:
        return np.clip(x * 1.0, -_LARGEST[dtype], _LARGEST[dtype]).astype(numpy_dtype(dtype)).astype(np.float64)
    if x.dtype.kind != "f" or dtype in (*FLOATS, "float64", "bool"):
        return x.astype(_held_as(dtype), copy=False)
    low, high = DTYPES[dtype].limits
    return np.where(x >= high, high, np.nan_to_num(np.clip(x, low, high)).astype(dtype))


def operation(node: Call, args: Sequence[Array]) -> Array:
    if node.op.startswith("as_"):
        return cast(args[0], node.dtype)
    dtype = _held_as("float32" if node.dtype.is_float else common_type(node.operands))
    if node.is_index or (node.dtype == "bool" and all(arg.is_index for arg in node.args)):
        return FUNCTIONS[node.op](*args)  # exact, as addresses are
    if node.op == "where" and args[0].dtype == bool:
        return np.where(args[0], *(arg.astype(dtype, copy=False) for arg in args[1:]))
    return FUNCTIONS[node.op](*(arg.astype(dtype, copy=False) for arg in args))


def evaluate(tensor: Tensor, inputs: Mapping[str, Array]) -> Array:
    """The values of `tensor`: float64 for floating-point types, its own type otherwise."""
    return evaluate_all([tensor], inputs)[0]


def evaluate_all(tensors: Sequence[Tensor], inputs: Mapping[str, Array]) -> list[Array]:
    return Evaluator(inputs).all_values(tensors)


def values_over(expr: Expr, axes: Sequence[Axis]) -> Array:
    """An expression of axes alone, with a dimension for each of `axes`."""
    return Evaluator({}).value(expr, whole(axes), {})


def held_bytes(outputs: Sequence[Tensor]) -> int:
    """About the most memory that evaluating them takes."""
    found = slicings(outputs).values()
    sliced = {tensor for slicing in found for tensor in slicing.members if tensor is not slicing.root}
    whole_bytes = sum(t.size * np.dtype(_held_as(t.dtype)).itemsize for t in in_order(outputs) if t not in sliced)
    return whole_bytes + 8 * _TEMPORARIES * thread_count() * max((each.elements for each in found), default=0)


class Evaluator:
    def __init__(self, inputs: Mapping[str, Array]) -> None:
        self._inputs = inputs
        self._values: dict[Tensor, Array] = {}
        self._views: dict[Access, Array | None] = {}
        self._window: Ranges = {}
        self.slicings: dict[Tensor, Slicing] = {}

    def all_values(self, tensors: Sequence[Tensor]) -> list[Array]:
        with np.errstate(all="ignore"), walking_a_definition():
            self.slicings = slicings(tensors)
            for each in self.held_whole(tensors):  # so that a chain of tensors does not deepen the stack
                self.values(each)
        return list(map(self.values, tensors))

    def held_whole(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        sliced = {tensor for slicing in self.slicings.values() for tensor in slicing.members} - set(self.slicings)
        return [tensor for tensor in in_order(outputs) if tensor not in sliced]

    def values(self, tensor: Tensor) -> Array:
        if tensor not in self._values:
            self._values[tensor] = self._compute(tensor)
        return self._values[tensor]

    def by_slices(self, root: Tensor, dtype: Any, compute: Callable[["Slice"], Array]) -> Array:
        """An array of the root's shape, from what `compute` gives for each slice."""
        result, slicing = np.empty(root.shape, dtype), self.slicings[root]

        def fill(window: Ranges) -> None:
            with np.errstate(all="ignore"):
                part = Slice(self, slicing, window)
                result[slices(part.ranges_of(root.axes))] = compute(part)

        on_all_cores(fill, slicing.windows())
        return result

    def ranges_of(self, axes: Sequence[Axis]) -> Ranges:
        """The part that this evaluator holds."""
        return {axis: self._window.get(axis, range(axis.extent)) for axis in axes}

    def place(self, ranges: Ranges) -> tuple[slice, ...]:
        """Within that part."""
        return slices({a: range(r.start - self._start(a), r.stop - self._start(a)) for a, r in ranges.items()})

    def _start(self, axis: Axis) -> int:
        return self._window[axis].start if axis in self._window else 0

    def _origin(self, tensor: Tensor) -> list[int]:
        return [0] * len(tensor.shape)

    def _compute(self, tensor: Tensor) -> Array:
        dtype = _held_as(tensor.dtype)
        if tensor.table is not None:
            return np.array(tensor.table, dtype).reshape(tensor.shape)
        if isinstance(tensor.body, External):
            return self._external(tensor, tensor.body)
        if tensor.body is None:
            return np.ascontiguousarray(self._inputs[tensor.name], dtype).reshape(tensor.shape)
        if tensor in self.slicings:
            return self.by_slices(tensor, dtype, Slice.of_root)
        held = self.ranges_of(tensor.axes)
        result = np.empty([*map(len, held.values())], dtype)
        for ranges in chunks(tensor.body, held):
            value = cast(self.value(tensor.body, ranges, {}), tensor.dtype)
            if self._window and value.shape == result.shape:  # nothing writes to a slice, so it needs no copy
                return np.ascontiguousarray(value)
            result[self.place(ranges)] = value
        return result

    def _external(self, tensor: Tensor, node: External) -> Array:
        arguments = (self.values(each)[0] if each.by_value else self.values(each).copy() for each in node.arguments)
        result = np.asarray(node.function(*arguments))
        if result.shape != tensor.shape and (result.shape, tensor.shape) != ((), (1,)):
            raise WorkloadError(f"the function for {tensor.label} gives shape {result.shape}, not {tensor.shape}")
        return cast(result.reshape(tensor.shape), tensor.dtype)

    def value(self, expr: Expr, ranges: Ranges, known: dict[Expr, Array]) -> Array:
        if expr not in known:
            known[expr] = self._node(expr, ranges, known)
        return known[expr]

    def _node(self, expr: Expr, ranges: Ranges, known: dict[Expr, Array]) -> Array:
        if isinstance(expr, Const):
            return np.full([1] * len(ranges), expr.value, np.float64 if expr.dtype.is_float else np.int64)
        if isinstance(expr, Axis):
            return _arranged(np.arange(ranges[expr].start, ranges[expr].stop), [expr], ranges)
        if isinstance(expr, Call):
            return operation(expr, [self.value(arg, ranges, known) for arg in expr.args])
        if isinstance(expr, Reduce):
            return self._sum(expr, ranges) if expr.op == "add" else self._extremum(expr, ranges)
        assert isinstance(expr, Access)
        view = self._strided_view(expr)
        if view is None:
            return self.gather(self.values(expr.tensor), expr, ranges, known)
        return _arranged(view[slices({axis: ranges[axis] for axis in expr.free_axes})], expr.free_axes, ranges)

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

    def gather(self, data: Array, access: Access, ranges: Ranges, known: dict[Expr, Array]) -> Array:
        valid: Any = True
        indices: list[Array | range] = []
        origin = self._origin(access.tensor)
        for expr, extent, start in zip(access.indices, data.shape, origin, strict=True):
            if isinstance(expr, Axis) and ranges[expr].stop - start <= extent:
                indices.append(range(ranges[expr].start - start, ranges[expr].stop - start))
                continue
            index = self.value(expr, ranges, known).astype(np.int64, copy=False) - start
            if index.min() < 0 or index.max() >= extent:
                valid = valid & (index >= 0) & (index < extent)
                index = np.clip(index, 0, extent - 1)
            indices.append(index)
        for expr, limit in access.limits:
            valid = valid & (self.value(expr, ranges, known) < limit)
        found = _taken(data, access, indices, ranges)
        return found if valid is True else np.where(valid, found, data.dtype.type(0))

    def _extremum(self, node: Reduce, ranges: Ranges) -> Array:
        values = self.value(node.body, ranges | whole(node.axes), {})
        if node.op in POSITIONS:
            return np.asarray(values.argmax(-1) if node.op == "argmax" else values.argmin(-1))
        return _REDUCTIONS[node.op](values, tuple(range(len(ranges), values.ndim)))

    def _sum(self, node: Reduce, ranges: Ranges) -> Array:
        inner, dtype = ranges | whole(node.axes), _held_as(node.dtype)
        return summed(node, [self.value(each, inner, {}).astype(dtype, copy=False) for each in factors_of(node)])


class Slice(Evaluator):
    """Holds one slice of each member, and reads all else from the whole."""

    def __init__(self, whole: Evaluator, slicing: Slicing, window: Ranges) -> None:
        super().__init__({})
        self._whole, self._window, self.members, self.root = whole, window, slicing.members, slicing.root

    def of_root(self) -> Array:
        return [self.values(tensor) for tensor in self.members][-1]

    def values(self, tensor: Tensor) -> Array:
        return super().values(tensor) if tensor in self.members else self._whole.values(tensor)

    def _origin(self, tensor: Tensor) -> list[int]:
        return list(map(self._start, tensor.axes)) if tensor in self.members else super()._origin(tensor)

    def _strided_view(self, access: Access) -> Array | None:
        return None if access.tensor in self.members else self._whole._strided_view(access)


def _arranged(part: Array, axes: Sequence[Expr], ranges: Ranges) -> Array:
    """From a dimension for each of `axes` to one for each of `ranges`."""
    part = part.transpose([axes.index(axis) for axis in ranges if axis in axes])
    return part[tuple(slice(None) if axis in axes else None for axis in ranges)]


def _taken(data: Array, access: Access, indices: list[Array | range], ranges: Ranges) -> Array:
    """`data[indices]`, by slicing where an index is constant or an axis of its own: gathering is far slower."""
    parts: list[slice | int] = []
    sliced: dict[Expr, int] = {}  # the dimension that is left for each axis
    gathered: dict[int, Array] = {}
    uses: list[Expr] = [axis for expr in access.indices for axis in expr.free_axes]
    for expr, index in zip(access.indices, indices, strict=True):
        if isinstance(index, range) and len(index) > 1 and uses.count(expr) == 1:
            parts.append(slice(index.start, index.stop))
            sliced[expr] = len(sliced) + len(gathered)
            continue
        if isinstance(index, range) and len(index) == 1:
            parts.append(index.start)
            continue
        values = _arranged(np.arange(index.start, index.stop), [expr], ranges) if isinstance(index, range) else index
        if (values == values.flat[0]).all():
            parts.append(int(values.flat[0]))
        else:
            parts.append(slice(None))
            gathered[len(sliced) + len(gathered)] = values
    part = data[(*parts, ...)]
    if not gathered:
        return _arranged(part, list(sliced), ranges)
    lengths = np.broadcast_shapes(*(index.shape for index in gathered.values()))
    axes = [axis for axis, length in zip(ranges, lengths, strict=True) if length > 1]
    own = tuple(slice(None) if length > 1 else 0 for length in lengths)
    part = part.transpose([*gathered, *sliced.values()])[tuple(index[own] for index in gathered.values())]
    return _arranged(part, [*axes, *sliced], ranges)


def summed(node: Reduce, factors: list[Array]) -> Array:
    """Their product, added up over the node's axes, which are the last."""
    arrays: list[Any] = []
    dtype = factors[0].dtype
    if dtype.kind == "i" and len(factors) > 1 and node.length * math.prod(map(_magnitude, factors)) < 1 << 53:
        return summed(node, [each * 1.0 for each in factors]).astype(np.int64).astype(dtype)  # as exact, and by BLAS
    for value in reversed(factors):  # einsum turns a pair around, and so the result comes out in C order
        arrays += [value.squeeze(), [dim for dim, length in enumerate(value.shape) if length > 1]]
    lengths = np.broadcast_shapes(*(value.shape for value in factors))
    kept = lengths[: -len(node.axes)]
    result = np.einsum(*arrays, [dim for dim, length in enumerate(kept) if length > 1], optimize=True)
    repeats = node.length // math.prod(lengths[len(kept) :])  # summed axes that the body does not use
    return np.asarray(result * repeats if repeats > 1 else result, dtype).reshape(kept)


def _magnitude(values: Array) -> int:
    return max(int(values.max()), -int(values.min()))


def whole(axes: Sequence[Axis]) -> Ranges:
    return {axis: range(axis.extent) for axis in axes}


def slices(ranges: Ranges) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop) for each in ranges.values())


def factors_of(node: Reduce) -> list[Expr]:
    return operands(node.body, "mul") if node.op == "add" else [node.body]


def chunks(body: Expr, ranges: Ranges, most: int = _CHUNK_ELEMENTS) -> Iterator[Ranges]:
    """Halves the ranges until no array that `body` needs has more elements than `most`."""
    factors = [factor for node in body.walk() if isinstance(node, Reduce) for factor in factors_of(node)]

    def elements(axes: tuple[Axis, ...]) -> int:
        reduced = volume([axis for axis in axes if axis not in ranges])
        return reduced * math.prod(len(ranges[axis]) for axis in axes if axis in ranges)

    largest = max([tuple(ranges), *(factor.free_axes for factor in factors)], key=elements)
    axis = next((axis for axis in ranges if axis in largest and len(ranges[axis]) > 1), None)
    if axis is None or elements(largest) <= most:
        yield ranges
        return
    middle = len(ranges[axis]) // 2
    yield from chunks(body, ranges | {axis: ranges[axis][:middle]}, most)
    yield from chunks(body, ranges | {axis: ranges[axis][middle:]}, most)
