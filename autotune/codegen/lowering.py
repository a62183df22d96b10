"""Turns expressions of the definition language into IR.

A *point* gives each axis an index. Several points are lowered together, so that a thread's tile shares
its loads and partial results. An index that holds the lane variable stands for a vector of elements.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeGuard

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.index import (
    ALWAYS,
    NEVER,
    Atom,
    Guard,
    Index,
    as_index,
    below,
    flatten,
    inside,
    minimum,
    unflatten,
)
from autotune.codegen.ir import Memory, Value
from autotune.language.expr import Access, Axis, Call, Const, Expr, Reduce
from autotune.language.tables import table_factor
from autotune.spec.dtypes import FLOATS

Point = dict[Axis, Index]

IDENTITIES = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}


def lane_index(lanes: int) -> Index:
    return Index({_lane(lanes): 1} if lanes > 1 else {})


def _lane(lanes: int) -> Atom:
    return Atom("var", "vector_lane", (), 0, lanes - 1)


def spread(index: Index, axes: Sequence[Axis]) -> Point:
    """The point at position `index` of `axes` taken as one."""
    return dict(zip(axes, unflatten(index, [axis.extent for axis in axes]), strict=True))


def lower_index(expr: Expr, point: Point) -> Index:
    if isinstance(expr, Axis):
        return point[expr]
    if isinstance(expr, Const):
        return as_index(int(expr.value))
    assert isinstance(expr, Call)
    left, right = (lower_index(arg, point) for arg in expr.args)
    if expr.op in ("add", "sub"):
        return (left + right if expr.op == "add" else left - right).recombined()
    if expr.op == "mul":
        return right * left.constant if right.terms else left * right.constant
    if expr.op in ("minimum", "maximum"):
        return minimum(left, right) if expr.op == "minimum" else minimum(left * -1, right * -1) * -1
    return left // right.constant if expr.op == "floordiv" else left % right.constant


def locate(access: Access, point: Point) -> tuple[Index, Guard]:
    """An element's offset and when it exists. Whatever bounds cannot be proved are in the guard."""
    indices = [lower_index(index, point) for index in access.indices]
    guard = inside(indices, access.tensor.shape)
    for index, limit in access.limits:
        guard &= below(lower_index(index, point), limit)
    return flatten(indices, access.tensor.shape), guard


def _is_product(expr: Expr) -> TypeGuard[Call]:
    return isinstance(expr, Call) and expr.op == "mul"


def _operation(op: str, *args: Value) -> Value:
    if op.startswith("as_"):
        return ir.cast(ir.cast(args[0], op.removeprefix("as_")), "float32")
    if op == "not":
        return ir.apply("sub", ir.Literal(1), *args)
    return ir.apply({"and": "mul", "or": "maximum"}.get(op, op), *args)


class Lowering:
    """Remembers the values it has emitted, so one instance serves one block of statements."""

    def __init__(
        self,
        builder: Builder,
        lanes: int = 1,
        *,
        given: Mapping[Expr, Value] | None = None,
        widen: int = 1,
        rolled_axes: int = 0,
        sum_dtype: str = "float32",
    ) -> None:
        """`given` replaces nodes. Scalar loads come from aligned vectors of up to `widen` elements.
        The first `rolled_axes` axes of a sum stay loops; the others are unrolled.
        """
        self._b = builder
        self._lanes = lanes
        self._given = {} if given is None else given
        self._widen = widen
        self._rolled_axes = rolled_axes
        self._sum_dtype = sum_dtype
        self._values: dict[tuple[object, ...], Value] = {}
        self._loads: dict[tuple[object, ...], Value] = {}

    def values(self, expr: Expr, points: Sequence[Point], dtype: str = "float32") -> list[Value]:
        if expr in self._given:
            return [self._given[expr]] * len(points)
        keys = [(expr, dtype, *(point[axis] for axis in expr.free_axes)) for point in points]
        missing = {key: point for key, point in zip(keys, points, strict=True) if key not in self._values}
        if missing:
            self._values.update(zip(missing, self._node(expr, list(missing.values()), dtype), strict=True))
        return [self._values[key] for key in keys]

    def _node(self, expr: Expr, points: list[Point], dtype: str) -> list[Value]:
        if isinstance(expr, Const):
            return [ir.Literal(expr.value)] * len(points)
        if expr.is_index:
            return [self._count(lower_index(expr, point)) for point in points]
        if isinstance(expr, Access):
            return [self.read(expr, point, dtype if expr.tensor.dtype in FLOATS else None) for point in points]
        if isinstance(expr, Reduce):
            return self._sum(expr, points)
        assert isinstance(expr, Call)
        args = expr.args
        if expr.op in ("less", "equal") and all(arg.is_index for arg in args):
            args = (args[0] - args[1], Const(0))  # exact also where a float cannot hold each side
        columns = [self.values(arg, points) for arg in args]
        return [self._b.let("value", _operation(expr.op, *values)) for values in zip(*columns, strict=True)]

    def _count(self, index: Index) -> Value:
        lane = _lane(self._lanes)
        lanes = range(1 if index.step(lane) == 0 else self._lanes)
        return self._b.let("count", ir.join([ir.Count(index.at(lane, i)) for i in lanes]))

    def masked(self, value: Value, guard: Guard, otherwise: float) -> Value:
        """A whole vector, with `otherwise` in the lanes where the guard fails."""
        lane = _lane(self._lanes)
        if not guard.uses(lane):
            return ir.guarded(guard, ir.splat(value, self._lanes), otherwise)
        return ir.join([ir.guarded(guard.at(lane, i), ir.lane(value, i), otherwise) for i in range(self._lanes)])

    def read(self, access: Access, point: Point, dtype: str | None = None, guard: Guard = ALWAYS) -> Value:
        """A vector, or a scalar where all lanes are the same element."""
        offset, exists = locate(access, point)
        guard &= exists
        memory, lane = self._b.memory(access.tensor), _lane(self._lanes)
        dtype = dtype or access.tensor.dtype
        step = offset.step(lane)
        if step == 0 and not guard.uses(lane):
            return self._scalar(memory, offset, guard, dtype)
        if step == 1 and not guard.uses(lane):
            return self._load(memory, offset.at(lane, 0), self._lanes, guard, dtype)
        scalars = [self._scalar(memory, offset.at(lane, i), guard.at(lane, i), dtype) for i in range(self._lanes)]
        return self._b.let("gathered", ir.join(scalars))

    def _scalar(self, memory: Memory, offset: Index, guard: Guard, dtype: str) -> Value:
        # An aligned vector around an element lies inside a tensor whose size is a multiple of its width.
        width = 1 if memory.space == "table" else self._widen
        while memory.size % width or (offset - offset.constant).divisor % width:
            width //= 2
        position = offset.constant % width
        return ir.lane(self._load(memory, offset - position, width, guard, dtype), position)

    def _load(self, memory: Memory, offset: Index, lanes: int, guard: Guard, dtype: str) -> Value:
        key = (memory, offset, lanes, guard, dtype)
        if key not in self._loads:
            self._loads[key] = self._b.load(memory, offset, lanes, dtype, guard)
        return self._loads[key]

    def write(self, access: Access, point: Point, value: Value) -> None:
        offset, guard = locate(access, point)
        if guard == NEVER:
            return
        b, lane = self._b, _lane(self._lanes)
        memory, value = b.memory(access.tensor), ir.splat(value, self._lanes)
        if self._lanes == 1 or (offset.step(lane) == 1 and not guard.uses(lane)):
            with b.when(guard):
                b.store(memory, offset.at(lane, 0), value)
            return
        value = value if isinstance(value, ir.Load) else b.let("stored", value)
        for i in range(self._lanes):
            with b.when(guard.at(lane, i)):
                b.store(memory, offset.at(lane, i), ir.lane(value, i))

    def _sum(self, node: Reduce, points: list[Point]) -> list[Value]:
        b = self._b
        if (factor := table_factor(node)) and all(_is_known(factor, node.axes, point) for point in points):
            return [self._table_sum(node.axes, factor, node.body.children[1], point) for point in points]
        product = node.body if node.op == "add" and _is_product(node.body) else None
        dtype = self._sum_dtype if product and self._lanes > 1 else "float32"
        sums = [b.variable("sum", ir.Literal(IDENTITIES[node.op], ir.Type(dtype, self._lanes))) for _ in points]
        rolled, unrolled = node.axes[: self._rolled_axes], node.axes[self._rolled_axes :]
        with ExitStack() as loops:
            outer = {axis: loops.enter_context(b.loop(axis.name, axis.extent, unroll=1)) for axis in rolled}
            inner = Lowering(b, self._lanes, widen=self._widen)
            for step in _all_points(unrolled):
                at = [point | outer | step for point in points]
                op, factors = ("fma", product.args) if product else (node.op, (node.body,))
                for total, *args in zip(sums, *(inner.values(part, at, dtype) for part in factors), strict=True):
                    b.assign(total, ir.apply(op, *args, total))
        return [b.let("sum", ir.cast(total, "float32")) for total in sums]

    def _table_sum(self, axes: tuple[Axis, ...], factor: Access, operand: Expr, point: Point) -> Value:
        """A combination with known coefficients: zeros read nothing, and ones multiply nothing."""
        assert factor.tensor.table
        terms = []
        for step in _all_points(axes):
            offset, exists = locate(factor, point | step)
            if exists == ALWAYS and (coefficient := factor.tensor.table[offset.constant]):
                terms.append((coefficient, self.values(operand, [point | step])[0]))
        terms.sort(key=lambda term: term[0] != 1)
        total: Value | None = None
        for coefficient, value in terms:
            scale = ir.Literal(float(coefficient))
            if total is None:
                total = value if coefficient == 1 else ir.apply("mul", scale, value)
            elif abs(coefficient) == 1:
                total = ir.apply("add" if coefficient == 1 else "sub", total, value)
            else:
                total = ir.apply("fma", scale, value, total)
        total = total or ir.Literal(0)
        if (total,) not in self._values:
            self._values[total,] = self._b.let("combined", total)
        return self._values[total,]


def _is_known(factor: Access, axes: tuple[Axis, ...], point: Point) -> bool:
    """Whether the tile has unrolled the axes that index a table."""
    return not any(lower_index(index, point | dict.fromkeys(axes, as_index(0))).terms for index in factor.indices)


def _all_points(axes: Sequence[Axis]) -> list[Point]:
    positions = itertools.product(*(range(axis.extent) for axis in axes))
    return [dict(zip(axes, map(as_index, position), strict=True)) for position in positions]


def in_vectors(b: Builder, start: Index, lanes: int, extent: int, emit: Callable[[Index, int], None]) -> None:
    """Calls `emit(position, lanes)` for the vector at `start`, and lane by lane for one that `extent` cuts short."""
    if extent % lanes == 0 or start.high + lanes <= extent:
        emit(start, lanes)
        return
    with b.when(below(start + lanes - 1, extent)):
        emit(b.index("whole", start, below=extent - lanes + 1), lanes)
    with b.otherwise(), b.loop("part", extent % lanes, unroll=1) as part:
        emit(start + part, 1)
