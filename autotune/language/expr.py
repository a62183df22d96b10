"""The definition language: tensors whose elements are expressions of their axes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

from autotune.spec.dtypes import BOOL, DTYPES, FLOAT32, INT32, INT64, SIZES, DType
from autotune.spec.errors import WorkloadError
from autotune.spec.integers import dense_strides, power_of_two_in
from autotune.spec.sizes import between, highest, lowest, varies

ExprLike: TypeAlias = "Expr | int | float"

COMPARISONS = ("less", "less_equal", "equal")
LOGIC = {"where": 1, "not": 1, "and": 2, "or": 2}  # how many of the first arguments are conditions
LONGEST_STRIDE = 1 << 38  # elements; a tensor map takes under 2^40 bytes
POSITIONS = ("argmax", "argmin")
_CHOICES = ("where", "maximum", "minimum", "and", "or", "not")  # of truth values, these give a truth value
_EXACT = ("add", "sub", "mul", "floordiv", "mod", *_CHOICES)  # of whole numbers, these give a whole number

declarations: ContextVar[Any] = ContextVar("autotune_declarations")  # set while a user's function runs


class Expr:
    """Nodes compare by identity, so a shared subexpression is one value."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to us

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def dtype(self) -> DType:
        """An element or a cast has its own type. Arithmetic is in float32, int32 or int64."""
        return FLOAT32

    @property
    def is_index(self) -> bool:
        """Whether it is a whole number that depends on axes alone, in a way that addresses can."""
        return False

    @cached_property
    def free_axes(self) -> tuple[Axis, ...]:
        return tuple(dict.fromkeys(axis for child in self.children for axis in child.free_axes))

    def walk(self, *skipped: Expr | None) -> Iterator[Expr]:
        """Every node of the tree once, leaving out those `skipped` and what lies under them."""
        seen = set(skipped)
        pending: list[Expr] = [self]
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                yield node
                pending.extend(reversed(node.children))

    def __add__(self, other: ExprLike) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: ExprLike) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: ExprLike) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: ExprLike) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: ExprLike) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: ExprLike) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: ExprLike) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: ExprLike) -> Expr:
        return call("div", other, self)

    def __floordiv__(self, other: ExprLike) -> Expr:
        return call("floordiv", self, other)

    def __rfloordiv__(self, other: ExprLike) -> Expr:
        return call("floordiv", other, self)

    def __mod__(self, other: ExprLike) -> Expr:
        return call("mod", self, other)

    def __rmod__(self, other: ExprLike) -> Expr:
        return call("mod", other, self)

    def __neg__(self) -> Expr:
        return call("mul", -1, self)

    def __abs__(self) -> Expr:
        return call("maximum", self, -self)

    def __pow__(self, power: ExprLike) -> Expr:
        if isinstance(power, int) and 1 <= power <= 8:
            return self if power == 1 else self ** (power - 1) * self
        return call("pow", self, power)

    def __rpow__(self, base: ExprLike) -> Expr:
        return call("pow", base, self)

    def __lt__(self, other: ExprLike) -> Expr:
        return call("less", self, other)

    def __gt__(self, other: ExprLike) -> Expr:
        return call("less", other, self)

    def __le__(self, other: ExprLike) -> Expr:
        return _at_most(self, as_expr(other))

    def __ge__(self, other: ExprLike) -> Expr:
        return _at_most(as_expr(other), self)

    def __and__(self, other: Expr) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return call("or", self, other)

    def __invert__(self) -> Expr:
        return call("not", self)

    def __bool__(self) -> bool:
        if declarations.get(None) and self.dtype == BOOL:
            raise WorkloadError("a condition has no value while defining: use autotune.where, and & | ~ to combine")
        return True


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: int | float

    @property
    def dtype(self) -> DType:
        low, high = lowest(self.value), highest(self.value)
        wide_enough = (dtype for dtype in (INT32, INT64) if dtype.limits[0] <= low and high <= dtype.limits[1])
        return next(wide_enough, FLOAT32) if self.is_index else FLOAT32

    @property
    def is_index(self) -> bool:
        return isinstance(self.value, int) or varies(self.value)


@dataclass(frozen=True, eq=False)
class Axis(Expr):
    extent: int
    name: str = "r"

    @property
    def dtype(self) -> DType:
        return Const(self.extent - 1).dtype

    @property
    def is_index(self) -> bool:
        return True

    @cached_property
    def free_axes(self) -> tuple[Axis, ...]:
        return (self,)


@dataclass(frozen=True, eq=False)
class Call(Expr):
    op: str
    args: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    @property
    def operands(self) -> tuple[Expr, ...]:
        """The arguments, but for the condition of a `where`."""
        return self.args[self.op == "where" :]

    @cached_property
    def dtype(self) -> DType:
        if self.op.startswith("as_"):
            return DTYPES[self.op.removeprefix("as_")]
        if self.op in (*COMPARISONS, "bits"):
            return INT32 if self.op == "bits" else BOOL
        for operand in self.operands:  # from here a long chain takes the fewest frames of the stack
            _ = operand.dtype
        return _result_type(self.op, self.operands)

    @cached_property
    def is_index(self) -> bool:
        if self.op in ("floordiv", "mod"):
            left, divisor = self.args
            return left.is_index and isinstance(divisor, Const) and divisor.is_index and lowest(divisor.value) > 0
        if self.op not in ("add", "sub", "mul", "maximum", "minimum"):
            return False
        return all(arg.is_index for arg in self.args) and (self.op != "mul" or not all(a.free_axes for a in self.args))


@dataclass(frozen=True, eq=False)
class Access(Expr):
    """An element of a tensor. It is zero outside the tensor, and where an index in `limits` reaches its limit."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    limits: tuple[tuple[Expr, int], ...] = ()
    is_padding: bool = False  # a rule has put it in place of a condition, so its zeros matter

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices + tuple(index for index, _ in self.limits)

    @property
    def dtype(self) -> DType:
        return DTYPES[self.tensor.dtype]

    @property
    def data_indices(self) -> list[Expr]:
        return [index for index in self.indices if not index.is_index]

    def only_below(self, index: Expr, limit: int) -> Access:
        return replace(self, limits=(*self.limits, (index, limit)))


@dataclass(frozen=True, eq=False)
class Scalar(Access):
    """The one element of a tensor that is passed by value. It may also be read as a 0-d tensor is."""

    def __getitem__(self, indices: object) -> Expr:
        if indices != ():
            raise WorkloadError(f"{self.tensor.label} is a scalar, and takes no index")
        return self


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    body: Expr
    axes: tuple[Axis, ...]
    op: str = "add"  # or "maximum", "minimum", "argmax" or "argmin"

    @cached_property
    def dtype(self) -> DType:
        return INT64 if self.op in POSITIONS else _result_type(self.op, [self.body])

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    @cached_property
    def free_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.body.free_axes if axis not in self.axes)

    @property
    def length(self) -> int:
        return volume(self.axes)


@dataclass(frozen=True, eq=False)
class External(Expr):
    """The whole tensor, as a NumPy function of others. Only a template can compute it on a device."""

    function: Callable[..., Any]
    arguments: tuple[Tensor, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(argument[(0,) * len(argument.shape)] for argument in self.arguments)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A C-ordered array: an input, a computed one (`body` over `axes`), or a small `table` of exact numbers."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[Axis, ...] = ()
    body: Expr | None = None
    table: tuple[Fraction | float, ...] | None = None
    unchanging: bool = False  # an input that is the same in every call
    layout: tuple[int, ...] = ()  # of a view: its first element, and the strides of all axes but the last, as sizes
    by_value: bool = False  # an input of one element, which kernels take as a parameter
    updates: Tensor | None = None  # of an output: the input that it is written to

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype))  # a message cannot hold a DType

    def __getitem__(self, indices: ExprLike | tuple[ExprLike, ...]) -> Access:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if not indices and self.shape == (1,):  # how a 0-d tensor is held
            indices = (0,)
        if len(indices) != len(self.shape):
            raise WorkloadError(f"{self.label} has {len(self.shape)} axes, but is given {len(indices)} indices")
        return Access(self, tuple(map(as_expr, indices)))

    @property
    def label(self) -> str:
        """Users' names end in an underscore, which keeps them apart from ours and from C's."""
        return self.name.removesuffix("_")

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return (*self.layout[1:], 1) if self.layout else dense_strides(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.size * SIZES[self.dtype]

    @cached_property
    def sources(self) -> tuple[Tensor, ...]:
        """The tensors in memory that the body reads."""
        return tuple(dict.fromkeys(access.tensor for access in accesses(self.body))) if self.body else ()

    @cached_property
    def is_constant(self) -> bool:
        return all(source.is_constant for source in self.sources) if self.body else self.unchanging


def as_expr(value: ExprLike) -> Expr:
    if isinstance(value, Expr):
        return value
    if varies(value):
        return Const(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        hints = {bool: ": compare with autotune.equal, not with == or !=", Tensor: ": index it, as in x[i, j]"}
        raise WorkloadError(
            f"expected an expression or a number, not {type(value).__name__}{hints.get(type(value), '')}"
        )
    return Const(int(value) if isinstance(value, numbers.Integral) else float(value))


def common_type(values: Sequence[Expr]) -> DType:
    """That arithmetic on them is done in."""
    types = {value.dtype.accumulator for value in values}
    return FLOAT32 if FLOAT32 in types else INT64 if INT64 in types else INT32


def _result_type(op: str, values: Sequence[Expr]) -> DType:
    if op in _CHOICES and all(value.dtype == BOOL for value in values):
        return BOOL
    return common_type(values) if op in _EXACT else FLOAT32


def converted(value: Expr, dtype: str) -> Expr:
    """A cast, unless it has that type already."""
    return value if value.dtype == dtype else call(f"as_{dtype}", value)


def as_float(value: Expr) -> Expr:
    if isinstance(value, Const) and isinstance(value.value, int):
        return Const(float(value.value))
    return value if value.dtype.is_float else converted(value, FLOAT32)


def reciprocal(size: int) -> ExprLike:
    """A number, unless the size varies."""
    return 1 / as_expr(size) if varies(size) else 1 / size


def _at_most(left: Expr, right: Expr) -> Expr:
    return call("less", left, right + 1) if left.is_index and right.is_index else call("less_equal", left, right)


def call(op: str, *args: ExprLike) -> Expr:
    return Call(op, tuple(map(as_expr, args)))


def tensor(name: str, shape: Sequence[int], dtype: str, unchanging: bool = False) -> Tensor:
    return Tensor(name, tuple(shape), dtype, unchanging=unchanging)


def view_unit(width: int, dtype: str) -> int:
    """The elements that a view's start and strides are multiples of."""
    return power_of_two_in(width, 16 // SIZES[dtype])


def view(dense: Tensor) -> Tensor:
    """The same, but kernels take its layout at run time. Rows keep the alignment that dense ones would have."""
    unit, name = view_unit(dense.shape[-1], dense.dtype), dense.name
    strides = (between(f"{name}.{axis}", unit, LONGEST_STRIDE, unit) for axis in range(len(dense.shape) - 1))
    return replace(dense, layout=(between(f"{name}.start", 0, LONGEST_STRIDE, unit), *strides))


def table(name: str, rows: Sequence[Sequence[Fraction]]) -> Tensor:
    """A matrix known at compile time; its zeros and ones cost no arithmetic."""
    return Tensor(name, (len(rows), len(rows[0])), "float32", table=tuple(entry for row in rows for entry in row))


def compute(name: str, shape: Sequence[int], dtype: str, element: Callable[..., Expr]) -> Tensor:
    axes = tuple(Axis(extent, f"i{position}") for position, extent in enumerate(shape))
    return Tensor(name, tuple(shape), dtype, axes, element(*axes))


def total(body: Expr, *axes: Axis) -> Reduce:
    return Reduce(body, axes)


def volume(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def flat(axes: Sequence[Axis]) -> Expr:
    """Their position, taken as one axis."""
    position = as_expr(0)
    for axis in axes:
        position = position * axis.extent + axis
    return position


def accesses(expr: Expr, skip: Expr | None = None) -> list[Access]:
    """The reads of memory in `expr`."""
    return [node for node in expr.walk(skip) if isinstance(node, Access) and node.tensor.table is None]


def operands(expr: Expr, op: str) -> list[Expr]:
    """The factors of a product, or the parts of any other chain of `op` in one type."""
    if not isinstance(expr, Call) or expr.op != op or expr.is_index:
        return [expr]
    return [part for arg in expr.args for part in (operands(arg, op) if arg.dtype == expr.dtype else [arg])]


def reductions(expr: Expr | None) -> list[Reduce]:
    """Each after those inside it."""
    found = [node for node in expr.walk() if isinstance(node, Reduce)] if expr else []
    return sorted(found, key=lambda node: sum(isinstance(inner, Reduce) for inner in node.walk()))


def substitute(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    """`expr` with some nodes replaced. What does not change, and what was shared, stays so."""
    done: dict[Expr, Expr] = dict(values)

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rebuilt(node)
        return done[node]

    def rebuilt(node: Expr) -> Expr:
        if isinstance(node, Reduce) and any(axis in values for axis in node.free_axes):
            # Its own axes are renamed, or they could capture the same axes in what moves in.
            fresh = {axis: replace(axis) for axis in node.axes}
            inner = {axis: values[axis] for axis in node.free_axes if axis in values}
            return Reduce(substitute(node.body, inner | fresh), tuple(fresh.values()), node.op)
        if isinstance(node, Reduce) and any(axis in values for axis in node.axes):
            return node
        children = tuple(map(visit, node.children))
        if isinstance(node, External) or all(new is old for new, old in zip(children, node.children, strict=True)):
            return node
        if isinstance(node, Access):
            limits = zip(children[len(node.indices) :], (limit for _, limit in node.limits), strict=True)
            return replace(node, indices=children[: len(node.indices)], limits=tuple(limits))
        return replace(node, args=children) if isinstance(node, Call) else replace(node, body=children[0])  # type: ignore[type-var]

    return visit(expr)


def in_order(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Every tensor in memory that the outputs need, and themselves, each after its sources."""
    ordered: dict[Tensor, None] = {}

    def visit(node: Tensor) -> None:
        if node not in ordered:
            for source in node.sources:
                visit(source)
            ordered[node] = None

    for output in outputs:
        visit(output)
    return list(ordered)
