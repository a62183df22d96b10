"""The definition language: tensors whose elements are expressions of their axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

from autotune.spec.dtypes import SIZES

ExprLike: TypeAlias = "Expr | int | float"


class Expr:
    """Nodes compare by identity, so a shared subexpression is one value."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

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


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: int | float


@dataclass(frozen=True, eq=False)
class Axis(Expr):
    extent: int
    name: str = "r"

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


@dataclass(frozen=True, eq=False)
class Access(Expr):
    """An element of a tensor. It is zero outside the tensor, and where an index in `limits` reaches its limit."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    limits: tuple[tuple[Expr, int], ...] = ()

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices + tuple(index for index, _ in self.limits)

    def only_below(self, index: Expr, limit: int) -> Access:
        return replace(self, limits=(*self.limits, (index, limit)))


@dataclass(frozen=True, eq=False)
class Sum(Expr):
    body: Expr
    axes: tuple[Axis, ...]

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
class Tensor:
    """A C-ordered array: an input, a computed one (`body` over `axes`), or a small `table` of exact numbers."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[Axis, ...] = ()
    body: Expr | None = None
    table: tuple[tuple[Fraction, ...], ...] | None = None
    unchanging: bool = False  # an input that is the same in every call

    def __getitem__(self, indices: ExprLike | tuple[ExprLike, ...]) -> Access:
        indices = indices if isinstance(indices, tuple) else (indices,)
        assert len(indices) == len(self.shape), f"{self.name} has {len(self.shape)} axes"
        return Access(self, tuple(map(as_expr, indices)))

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
    return value if isinstance(value, Expr) else Const(value)


def call(op: str, *args: ExprLike) -> Expr:
    return Call(op, tuple(map(as_expr, args)))


def tensor(name: str, shape: Sequence[int], dtype: str, unchanging: bool = False) -> Tensor:
    return Tensor(name, tuple(shape), dtype, unchanging=unchanging)


def table(name: str, rows: Sequence[Sequence[Fraction]]) -> Tensor:
    """A matrix known at compile time; its zeros and ones cost no arithmetic."""
    return Tensor(name, (len(rows), len(rows[0])), "float32", table=tuple(map(tuple, rows)))


def compute(name: str, shape: Sequence[int], dtype: str, element: Callable[..., Expr]) -> Tensor:
    axes = tuple(Axis(extent, f"i{position}") for position, extent in enumerate(shape))
    return Tensor(name, tuple(shape), dtype, axes, element(*axes))


def total(body: Expr, *axes: Axis) -> Sum:
    return Sum(body, axes)


def volume(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def accesses(expr: Expr, skip: Expr | None = None) -> list[Access]:
    """The reads of memory in `expr`."""
    return [node for node in expr.walk(skip) if isinstance(node, Access) and node.tensor.table is None]


def substitute(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    """`expr` with some nodes replaced. It does not look inside sums."""
    done: dict[Expr, Expr] = dict(values)

    def visit(node: Expr) -> Expr:
        if node not in done and isinstance(node, Call):
            done[node] = Call(node.op, tuple(map(visit, node.args)))
        if node not in done and isinstance(node, Access):
            limits = tuple((visit(index), limit) for index, limit in node.limits)
            done[node] = Access(node.tensor, tuple(map(visit, node.indices)), limits)
        return done.get(node, node)

    return visit(expr)
