"""The definition language: tensors whose elements are expressions of their axes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

from autotune.spec.dtypes import SIZES
from autotune.spec.errors import WorkloadError

ExprLike: TypeAlias = "Expr | int | float"


class Expr:
    """Nodes compare by identity, so a shared subexpression is one value."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to us

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def is_index(self) -> bool:
        """Whether it is a whole number that depends on axes alone, in a way that addresses can."""
        return False

    @cached_property
    def free_axes(self) -> tuple[Axis, ...]:
        return tuple(dict.fromkeys(axis for child in self.children for axis in child.free_axes))

    def walk(self, skip: Expr | None = None) -> Iterator[Expr]:
        """Every node of the tree once, leaving out `skip` and what lies under it."""
        seen: set[Expr | None] = {skip}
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

    def __floordiv__(self, other: int) -> Expr:
        return call("floordiv", self, other)

    def __mod__(self, other: int) -> Expr:
        return call("mod", self, other)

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
        if is_condition(self):
            raise WorkloadError("a condition has no value while defining: use autotune.where, and & | ~ to combine")
        return True


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: int | float

    @property
    def is_index(self) -> bool:
        return isinstance(self.value, int)


@dataclass(frozen=True, eq=False)
class Axis(Expr):
    extent: int
    name: str = "r"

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

    @cached_property
    def is_index(self) -> bool:
        if self.op not in ("add", "sub", "mul", "floordiv", "mod", "maximum", "minimum"):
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

    def only_below(self, index: Expr, limit: int) -> Access:
        return replace(self, limits=(*self.limits, (index, limit)))


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    body: Expr
    axes: tuple[Axis, ...]
    op: str = "add"  # or "maximum" or "minimum"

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
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        hints = {bool: ": compare with autotune.equal, not with == or !=", Tensor: ": index it, as in x[i, j]"}
        raise WorkloadError(
            f"expected an expression or a number, not {type(value).__name__}{hints.get(type(value), '')}"
        )
    return Const(int(value) if isinstance(value, numbers.Integral) else float(value))


def is_condition(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.op in ("less", "less_equal", "equal", "and", "or", "not")


def _at_most(left: Expr, right: Expr) -> Expr:
    return call("less", left, right + 1) if left.is_index and right.is_index else call("less_equal", left, right)


def call(op: str, *args: ExprLike) -> Expr:
    return Call(op, tuple(map(as_expr, args)))


def tensor(name: str, shape: Sequence[int], dtype: str, unchanging: bool = False) -> Tensor:
    return Tensor(name, tuple(shape), dtype, unchanging=unchanging)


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


def accesses(expr: Expr, skip: Expr | None = None) -> list[Access]:
    """The reads of memory in `expr`."""
    return [node for node in expr.walk(skip) if isinstance(node, Access) and node.tensor.table is None]


def operands(expr: Expr, op: str) -> list[Expr]:
    """The factors of a product, or the parts of any other chain of `op`."""
    is_chain = isinstance(expr, Call) and expr.op == op and not expr.is_index
    return [part for arg in expr.children for part in operands(arg, op)] if is_chain else [expr]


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
