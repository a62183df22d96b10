"""The public words of the definition language, for use inside an `@autotune.workload` function."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from autotune.language.bounds import check_body
from autotune.language.expr import (
    Axis,
    Call,
    Expr,
    ExprLike,
    External,
    Reduce,
    Scalar,
    Tensor,
    as_expr,
    call,
    converted,
    declarations,
    substitute,
)
from autotune.spec.dtypes import ELEMENT_TYPES, FLOATS, RESULT_TYPES, any_type
from autotune.spec.errors import WorkloadError
from autotune.spec.scalars import scalar_bytes
from autotune.spec.sizes import as_number, lowest, varies

_LARGEST_TABLE = 8192
_MOST_AXES = 12

Shape = int | Sequence[int]


@dataclass
class Declarations:
    """What a workload function has made so far."""

    inputs: list[Tensor] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by name, as the user gave them
    typed: set[Tensor] = field(default_factory=set)  # computed tensors whose dtype the user chose
    examples: dict[str, bytes] = field(default_factory=dict)  # of scalars, by name


def _is_length(value: object) -> bool:
    return (isinstance(value, numbers.Integral) or varies(value)) and lowest(value) >= 1


def _declare(name: str | None, shape: Shape) -> tuple[Declarations, str, tuple[int, ...]]:
    scope = declarations.get(None)
    if scope is None:
        raise WorkloadError("tensors can only be made inside a function decorated with @autotune.workload")
    name = f"t{len(scope.shapes)}" if name is None else name
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise WorkloadError(f"a tensor's name must be made of letters, digits and underscores, not {name!r}")
    if f"{name}_" in scope.shapes:
        raise WorkloadError(f"two tensors are named {name}")
    lengths = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if len(lengths) > _MOST_AXES or not all(map(_is_length, lengths)):
        raise WorkloadError(f"the shape of {name} must be up to {_MOST_AXES} positive whole numbers, not {shape!r}")
    scope.shapes[f"{name}_"] = tuple(n if varies(n) else int(n) for n in lengths)
    return scope, f"{name}_", scope.shapes[f"{name}_"]


def tensor(name: str, shape: Shape, dtype: str = "float32", constant: bool = False) -> Tensor:
    """An input. What is computed from `constant` inputs alone is computed once, and is not timed."""
    scope, name, lengths = _declare(name, shape)
    scope.inputs.append(Tensor(name, lengths or (1,), any_type(dtype), unchanging=constant))
    return scope.inputs[-1]


def scalar(name: str, dtype: str = "float32", example: float | None = None) -> Scalar:
    """An input that is passed by value. Candidates are checked and timed at `example`, or else at a random number."""
    scope, name, _ = _declare(name, ())
    scope.inputs.append(held := Tensor(name, (1,), any_type(dtype, RESULT_TYPES), by_value=True))
    if example is not None:
        scope.examples[name] = scalar_bytes(held.label, example, held.dtype)
    return Scalar(held, (as_expr(0),))


def table(values: Any, name: str | None = None) -> Tensor:
    """A small tensor of known numbers. In a short sum its zeros and ones cost no arithmetic."""
    array = np.array(values, dtype=object)
    if array.size > _LARGEST_TABLE or not all(isinstance(entry, numbers.Real) for entry in array.flat):
        raise WorkloadError(
            f"a table is a regular array of up to {_LARGEST_TABLE} numbers: use a constant input for more"
        )
    _, name, lengths = _declare(name, array.shape)
    entries = tuple(entry if isinstance(entry, Fraction) else float(entry) for entry in array.flat)
    return Tensor(name, lengths or (1,), "float32", table=entries)


def axis(extent: int) -> Axis:
    """An axis to reduce over."""
    if not _is_length(extent):
        raise WorkloadError(f"an axis needs a positive whole length, not {extent!r}")
    return Axis(extent if varies(extent) else int(extent))


def compute(
    shape: Shape, element: Callable[..., ExprLike], name: str | None = None, dtype: str | None = None
) -> Tensor:
    """The tensor whose element at each index is `element(*index)`."""
    scope, name, lengths = _declare(name, shape)
    axes = tuple(Axis(extent, f"i{position}") for position, extent in enumerate(lengths or (1,)))
    try:
        inspect.signature(element).bind(*axes[: len(lengths)])
    except TypeError:
        raise WorkloadError(f"the function for {name[:-1]} must take {len(lengths)} indices") from None
    body = as_expr(element(*axes[: len(lengths)]))
    if not as_number.get():  # a range is checked at its ends
        check_body(name[:-1], body, axes)
    dtype = any_type(dtype, RESULT_TYPES if isinstance(body, External) else ELEMENT_TYPES) if dtype else None
    if isinstance(body, Call) and body.op.startswith("as_") and dtype is None:
        dtype, body = body.dtype, body.args[0]
    if dtype and dtype not in FLOATS and not isinstance(body, External):  # for those, storing does the rounding
        body = converted(body, dtype)
    result = Tensor(name, lengths or (1,), dtype or ("float32" if body.dtype.is_float else body.dtype), axes, body)
    if dtype:
        scope.typed.add(result)
    return result


def external(
    shape: Shape,
    function: Callable[..., Any],
    *inputs: Tensor | Scalar,
    dtype: str | None = None,
    updates: Tensor | None = None,
) -> Tensor:
    """`function` of the inputs as NumPy arrays, floats as float64: a reference that only templates schedule.

    With `updates`, kernels write the result to that input, and take no further pointer for it.
    """
    tensors = tuple(each.tensor if isinstance(each, Scalar) else each for each in inputs)
    if not callable(function) or not all(isinstance(each, Tensor) for each in tensors):
        raise WorkloadError("external takes a shape, a NumPy function, and the tensors and scalars to call it with")
    if updates is None:
        return compute(shape, lambda *_: External(function, tensors), dtype=dtype)
    if not isinstance(updates, Tensor) or updates.body or updates.table or updates.unchanging:
        raise WorkloadError("updates must be an input made by autotune.tensor, and not a constant one")
    result = compute(shape, lambda *_: External(function, tensors), dtype=dtype or updates.dtype)
    object.__setattr__(result, "updates", updates)  # in place, since the declarations know it already
    if (result.shape, result.dtype) != (updates.shape, updates.dtype):
        theirs, own = (f"{each.dtype} of shape {each.shape}" for each in (updates, result))
        raise WorkloadError(f"a result that is {own} cannot update {updates.label}, which is {theirs}")
    return result


def _reduce(op: str, body: ExprLike, given: tuple[Axis | Sequence[Axis], ...]) -> Expr:
    axes = [each for group in given for each in (group if isinstance(group, Sequence) else [group])]
    if not axes or len(set(axes)) < len(axes) or not all(isinstance(each, Axis) for each in axes):
        raise WorkloadError("a reduction takes an expression, then distinct axes made by autotune.axis")
    if any(each.name != "r" for each in axes):
        raise WorkloadError("a tensor cannot reduce over one of its own indices: make an axis with autotune.axis")
    fresh = {each: Axis(each.extent) for each in axes}  # so that one axis can serve nested reductions
    return Reduce(substitute(as_expr(body), fresh), tuple(fresh.values()), op)


def sum(body: ExprLike, *axes: Axis | Sequence[Axis]) -> Expr:
    return _reduce("add", body, axes)


def max(body: ExprLike, *axes: Axis | Sequence[Axis]) -> Expr:
    """Over axes. For the larger of two values, use `maximum`."""
    return _reduce("maximum", body, axes)


def min(body: ExprLike, *axes: Axis | Sequence[Axis]) -> Expr:
    """Over axes. For the smaller of two values, use `minimum`."""
    return _reduce("minimum", body, axes)


def argmax(body: ExprLike, axis: Axis) -> Expr:
    """The first position of the largest value, or of a NaN, as int64."""
    return _reduce("argmax", body, ([axis],))


def argmin(body: ExprLike, axis: Axis) -> Expr:
    """The first position of the smallest value, or of a NaN, as int64."""
    return _reduce("argmin", body, ([axis],))


def where(condition: Expr, if_true: ExprLike, if_false: ExprLike) -> Expr:
    """An index in either branch has to be in range only where that branch is taken."""
    return call("where", condition, if_true, if_false)


def cast(value: ExprLike, dtype: str) -> Expr:
    """Converts to `dtype`. As the last step of a tensor, it also makes that the tensor's type."""
    return call(f"as_{any_type(dtype, ELEMENT_TYPES)}", value)


def _unary(op: str) -> Callable[[ExprLike], Expr]:
    return lambda x: call(op, x)


def _binary(op: str) -> Callable[[ExprLike, ExprLike], Expr]:
    return lambda a, b: call(op, a, b)


exp, log, sqrt, rsqrt, sin, cos, tanh, erf = map(_unary, ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf"))
maximum, minimum, equal = map(_binary, ("maximum", "minimum", "equal"))
