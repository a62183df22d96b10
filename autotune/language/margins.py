"""How far a right kernel's result can be from the reference's because rounding tipped a decision.

A decision is a comparison, an argmax, or rounding to a whole number or an eight-bit float. Its operands get a bound on
their rounding error. Where the decision can go either way within that, the doubt is carried on to the outputs.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from functools import reduce

import numpy as np

from autotune.language.expr import COMPARISONS, POSITIONS, Access, Call, Const, Expr, External, Reduce, Tensor
from autotune.language.reference import (
    FUNCTIONS,
    Array,
    Evaluator,
    Slice,
    cast,
    chunks,
    factors_of,
    summed,
    whole,
)
from autotune.language.slicing import Ranges
from autotune.language.threads import on_all_cores
from autotune.spec.dtypes import BOOL, DTYPES, FLOAT8S, FLOAT32, FLOATS, DType, numpy_dtype
from autotune.spec.errors import walking_a_definition

_NONE = np.zeros(())
_CHUNK_ELEMENTS = 1 << 20  # each thread holds several arrays of them for each node
_SUM_ERROR = 5e-5  # of the terms' magnitudes, in any order and on any core
_FUNCTION_ERROR = 2e-5
_EXACT = ("where", "maximum", "minimum", "round", "fmod")
_ROUNDED_ONCE = ("add", "sub", "mul")
_POLES = {"div": 1, "floordiv": 1, "pow": 0, "reciprocal": 0}  # the argument that must stay on one side of zero


def margins(evaluator: Evaluator, outputs: Sequence[Tensor], sum_error: float = 0) -> list[Array]:
    """For each element. It is zero wherever every decision on the way to it is clear."""
    with np.errstate(all="ignore"), walking_a_definition():
        bounds = _Bounds(evaluator, _SUM_ERROR + sum_error)
        found = {tensor: bounds.of_tensor(tensor, False) for tensor in evaluator.held_whole(outputs)}
    return [np.broadcast_to(found[tensor], tensor.shape) for tensor in outputs]


def _distance(a: Array, b: Array) -> Array:
    return np.where(a == b, 0, np.fmin(np.abs(np.subtract(a, b, dtype=np.float64)), np.inf))  # a NaN is infinitely far


def _rounded(value: Array, error: Array, dtype: str) -> Array:
    """The error after rounding to a float. An exact value that the type can hold stays exact."""
    import ml_dtypes  # it can take a second, and few definitions have margins

    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    step = (np.abs(value) + error) * float(limits.eps) + float(limits.smallest_subnormal)
    is_exact = not error.all() and (error == 0) & (value.astype(numpy_dtype(dtype)).astype(np.float64) == value)
    return np.where(is_exact | np.isinf(value), error, error + step)


def _is_decision(source: DType, target: DType) -> bool:
    return source.is_float and target not in FLOATS


def _compared(a: Array, b: Array, error: Array) -> Array:
    return 1.0 * ((error > 0) & (_distance(a, b) <= error))


def _wrapping(value: Array, error: Array, dtype: DType) -> Array:
    low, high = dtype.limits
    return np.where((error > 0) & ((value - error < low) | (value + error > high)), np.inf, error)


def _at_corners(op: str, values: list[Array], errors: list[Array]) -> Array:
    """How far an operation moves when its arguments do."""
    if op in COMPARISONS:
        return _compared(values[0], values[1], errors[0] + errors[1])
    if op == "where":
        either = _distance(values[1], values[2]) + errors[1] + errors[2]
        return np.where(errors[0] > 0, either, np.where(values[0], errors[1], errors[2]))
    if op in ("not", "sin", "cos"):
        return errors[0]
    if op == "fmod":  # it jumps by the divisor at each of its multiples
        rest, divisor = np.abs(np.fmod(*values)), np.abs(values[1])
        moved = errors[0] + np.where(errors[1] > 0, errors[1] * np.abs(values[0] / divisor), 0)
        return moved + np.where((moved > 0) & (np.minimum(rest, divisor - rest) <= moved), divisor, 0)
    if op == "mod":
        return np.where(errors[0] + errors[1] > 0, np.inf, 0)
    if op in _ROUNDED_ONCE and all(np.isfinite(each).all() for each in (*values, *errors)):
        if op != "mul":
            return errors[0] + errors[1]
        moves = [errors[0] * (np.abs(values[1] * 1.0) + errors[1])] if errors[0].any() else []
        return sum(moves, errors[1] * np.abs(values[0] * 1.0) if errors[1].any() else _NONE)
    function, values = FUNCTIONS[{"and": "minimum", "or": "maximum"}.get(op, op)], [each * 1.0 for each in values]
    ends = [
        (value - error, value + error) if error.any() else (value,) for value, error in zip(values, errors, strict=True)
    ]
    centre = function(*values)
    moved = reduce(np.maximum, (_distance(function(*corner), centre) for corner in itertools.product(*ends)))
    if op in _POLES:
        moved = np.where(_compared(values[_POLES[op]], _NONE, errors[_POLES[op]]), np.inf, moved)
    return np.where(sum(errors, _NONE) > 0, moved, 0)


class _Bounds:
    """With `rounding`, a bound on the whole error. Without, only on what comes of decisions."""

    def __init__(self, evaluator: Evaluator, sum_error: float) -> None:
        self.evaluator, self.sum_error = evaluator, sum_error
        self._tensors: dict[tuple[Tensor, bool], Array] = {}

    def of_tensor(self, tensor: Tensor, rounding: bool) -> Array:
        if (tensor, rounding) not in self._tensors:
            self._tensors[tensor, rounding] = self._compute(tensor, rounding)
        return self._tensors[tensor, rounding]

    def _compute(self, tensor: Tensor, rounding: bool) -> Array:
        if tensor.table is not None and rounding:
            return _rounded(self.evaluator.values(tensor), _NONE, FLOAT32)
        if isinstance(tensor.body, External) and tensor.dtype in FLOAT8S:  # nothing is known of its decisions
            return _rounded(self.evaluator.values(tensor), _NONE + 1e-30, tensor.dtype)
        if tensor.body is None or isinstance(tensor.body, External):
            return _NONE
        if tensor in self.evaluator.slicings:
            turn = threading.Lock()
            error = self.evaluator.by_slices(
                tensor, np.float64, lambda part: _SliceBounds(part, self, turn).of_tensor(tensor, rounding)
            )
            return error if error.any() else _NONE
        body, held = tensor.body, self.evaluator.ranges_of(tensor.axes)
        result = np.zeros([*map(len, held.values())])

        def fill(ranges: Ranges) -> None:
            with np.errstate(all="ignore"):
                if (error := _Chunk(self, ranges).of_cast(body, DTYPES[tensor.dtype], rounding)).any():
                    result[self.evaluator.place(ranges)] = error

        first, *others = chunks(body, held, _CHUNK_ELEMENTS)
        fill(first)  # which finds the bounds of all that they read
        on_all_cores(fill, others)
        return result if result.any() else _NONE


class _SliceBounds(_Bounds):
    def __init__(self, part: Slice, whole: _Bounds, turn: threading.Lock) -> None:
        super().__init__(part, whole.sum_error)
        self._members, self._whole, self._turn = part.members, whole, turn

    def of_tensor(self, tensor: Tensor, rounding: bool) -> Array:
        if tensor in self._members:
            return super().of_tensor(tensor, rounding)
        with self._turn:
            return self._whole.of_tensor(tensor, rounding)


class _Chunk:
    """The errors of expressions over one set of ranges."""

    def __init__(self, bounds: _Bounds, ranges: Ranges) -> None:
        self._bounds, self._ranges = bounds, ranges
        self._values: dict[Expr, Array] = {}
        self._errors: dict[tuple[Expr, bool], Array] = {}

    def _value(self, expr: Expr) -> Array:
        return self._bounds.evaluator.value(expr, self._ranges, self._values)

    def _error(self, expr: Expr, rounding: bool, as_float: bool = False) -> Array:
        if as_float and rounding and not expr.dtype.is_float:
            return _rounded(self._value(expr) * 1.0, self._error(expr, rounding), FLOAT32)
        if (expr, rounding) not in self._errors:
            self._errors[expr, rounding] = self._node(expr, rounding and expr.dtype.is_float)
        return self._errors[expr, rounding]

    def _node(self, expr: Expr, rounding: bool) -> Array:
        match expr:
            case Const() if rounding:
                return _distance(self._value(expr), self._value(expr).astype(np.float32))
            case Access():
                return self._of_read(expr, rounding)
            case Reduce():
                return _Chunk(self._bounds, self._ranges | whole(expr.axes))._of_reduction(expr, rounding)
            case Call(op, args) if op.startswith("as_"):
                return self.of_cast(args[0], expr.dtype, rounding)
            case Call() if not expr.is_index:
                return self._of_call(expr, rounding)
        return _NONE

    def _of_read(self, read: Access, rounding: bool) -> Array:
        error = self._bounds.of_tensor(read.tensor, rounding)
        if error is not _NONE:
            error = self._bounds.evaluator.gather(error, read, self._ranges, self._values)
        return np.where(sum((self._error(index, False) for index in read.data_indices), _NONE) > 0, np.inf, error)

    def of_cast(self, source: Expr, dtype: DType, rounding: bool) -> Array:
        error = self._error(source, rounding or _is_decision(source.dtype, dtype), dtype.is_float)
        if dtype in FLOATS:
            return _rounded(self._value(source) * 1.0, error, dtype) if rounding else error
        if not error.any():
            return _NONE
        value = self._value(source)
        if dtype == BOOL:
            return _compared(value, _NONE, error)
        if not (dtype.is_float or source.dtype.is_float):
            return _wrapping(cast(value, dtype), error, dtype)
        ends = (_distance(cast(end, dtype), cast(value * 1.0, dtype)) for end in (value - error, value + error))
        return np.maximum(*ends)

    def _of_call(self, node: Call, rounding: bool) -> Array:
        in_floats = node.dtype.is_float or any(arg.dtype.is_float for arg in node.operands)
        errors = [
            self._error(arg, rounding or node.op in (*COMPARISONS, "round", "fmod"), in_floats) for arg in node.args
        ]
        error = _NONE
        if any(each.any() for each in errors):
            error = _at_corners(node.op, list(map(self._value, node.args)), errors)
        if node.op in _EXACT or node.dtype == BOOL:
            return error
        if not node.dtype.is_float:
            return _wrapping(self._value(node), error, node.dtype) if error.any() else _NONE
        if not rounding:
            return error
        if node.op in _ROUNDED_ONCE:
            return _rounded(self._value(node), error, FLOAT32)
        return error + _FUNCTION_ERROR * (np.abs(np.nan_to_num(self._value(node), posinf=0, neginf=0)) + 0.01)

    def _of_reduction(self, node: Reduce, rounding: bool) -> Array:
        errors = [self._error(each, rounding or node.op in POSITIONS) for each in factors_of(node)]
        if not any(each.any() for each in errors) and not (rounding and node.op == "add"):
            return _NONE
        values = [self._value(each) * 1.0 for each in factors_of(node)]
        if node.op == "add":
            least = summed(node, [np.abs(value) for value in values])
            most = summed(node, [np.abs(value) + error for value, error in zip(values, errors, strict=True)])
            return _distance(most * (1 + self._bounds.sum_error * rounding), least)
        value, error = np.broadcast_arrays(-values[0] if node.op in ("minimum", "argmin") else values[0], errors[0])
        if node.op not in POSITIONS:
            axes = tuple(range(-len(node.axes), 0))
            return _distance(np.where(error < np.inf, value + error, np.inf).max(axes), value.max(axes))
        best = value.argmax(-1, keepdims=True)
        together = error + np.take_along_axis(error, best, -1)
        is_rival = _compared(value, np.take_along_axis(value, best, -1), together)
        return (is_rival * np.abs(np.arange(value.shape[-1]) - best)).max(-1)
