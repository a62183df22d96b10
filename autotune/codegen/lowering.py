"""Turns expressions of the definition language into IR.

A *point* gives each axis an index. Several points are lowered together, so that a thread's tile shares
its loads and partial results. An index that holds the lane variable stands for a vector of elements.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import TypeGuard

from autotune.codegen import ir
from autotune.codegen.approximations import normal_cdf
from autotune.codegen.builder import Builder
from autotune.codegen.ir import Memory, Value
from autotune.codegen.long_sums import summing_loop
from autotune.language.expr import (
    COMPARISONS,
    Access,
    Axis,
    Call,
    Const,
    Expr,
    Reduce,
    call,
    common_type,
    volume,
)
from autotune.language.tables import table_factor
from autotune.spec.dtypes import BOOL, DTYPES, FLOAT32, DType
from autotune.spec.index import (
    ALWAYS,
    NEVER,
    Atom,
    Guard,
    Index,
    as_index,
    below,
    flatten,
    inside,
    maximum,
    minimum,
    unflatten,
    variable,
)
from autotune.spec.sizes import highest, lowest, varies

Point = dict[Axis, Index]

_ROUNDER = 1.5 * 2**23  # floats near it are whole


def identity(node: Reduce, lanes: int = 1) -> ir.Literal:
    """The value that changes nothing in the reduction, in its accumulator's type."""
    lowest, highest = (-math.inf, math.inf) if node.dtype.is_float else node.dtype.limits
    return ir.Literal(
        {"add": 0, "maximum": lowest, "minimum": highest}[node.op], ir.Type(node.dtype.accumulator, lanes)
    )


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
        return as_index(expr.value if varies(expr.value) else int(expr.value))  # type: ignore[arg-type]
    assert isinstance(expr, Call)
    left, right = (lower_index(arg, point) for arg in expr.args)
    if expr.op in ("add", "sub"):
        return (left + right if expr.op == "add" else left - right).recombined()
    if expr.op == "mul":
        return left * right
    if expr.op in ("minimum", "maximum"):
        return minimum(left, right) if expr.op == "minimum" else maximum(left, right)
    return left // right if expr.op == "floordiv" else left % right


def locate(access: Access, point: Point) -> tuple[Index, Guard]:
    """An element's offset and when it exists. Whatever bounds cannot be proved are in the guard."""
    indices = [lower_index(index, point) for index in access.indices]
    guard = inside(indices, access.tensor.shape)
    for index, limit in access.limits:
        guard &= below(lower_index(index, point), limit)
    if layout := access.tensor.layout:
        steps = (index * stride for index, stride in zip(indices, access.tensor.strides, strict=True))
        return sum(steps, as_index(layout[0])), guard
    return flatten(indices, access.tensor.shape), guard


def _is_product(expr: Expr) -> TypeGuard[Call]:
    return isinstance(expr, Call) and expr.op == "mul"


def _exactly(steps: Expr) -> Expr:
    """CUDA's usual division may miss by two units in the last place, which moves a value at a tie to the next code."""
    return call("quotient", *steps.args) if isinstance(steps, Call) and steps.op == "div" else steps


def _is_small(limit: Expr) -> bool:
    """A byte's limit, less a zero point."""
    match limit:
        case Call("sub", (Const(-128 | 0 | 127 | 255), zero)):
            return zero.dtype in ("int8", "uint8")
    return False


@lru_cache(maxsize=256)
def _rounded_by_adding(value: Expr) -> Expr:
    """Quicker than a GPU's rounding, and as good for what then saturates in a byte."""
    match value:
        case Call("round", (inner,)):
            return _exactly(inner) + _ROUNDER - _ROUNDER
        case Call("add", (Call("round", (inner,)), zero)) if zero.dtype in ("int8", "uint8"):
            return _exactly(inner) + _ROUNDER + (zero - _ROUNDER)
    return value


def _operation(op: str, *args: Value) -> Value:
    if op == "not":
        return ir.apply("sub", ir.Literal(1, ir.Type(args[0].type.dtype)), *args)
    if op == "bits":
        return ir.Apply(op, args, ir.Type("int32", args[0].type.lanes))
    return ir.apply({"and": "mul", "or": "maximum"}.get(op, op), *args)


def _converted(value: Value, dtype: DType) -> Value:
    """What a cast in a definition gives, in the accumulator of `dtype`."""
    if dtype == BOOL:
        return _operation("not", ir.apply("equal", value, ir.Literal(0, value.type)))
    if value.type.dtype == FLOAT32 and not dtype.is_float and dtype.bits < 32:
        return ir.cast(ir.Apply("cast", (value,), ir.Type(dtype, value.type.lanes)), dtype.accumulator)  # saturates
    return ir.cast(ir.cast(value, dtype), dtype.accumulator)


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
        is_coarse: bool = False,
    ) -> None:
        """`given` replaces nodes. Scalar loads come from aligned vectors of up to `widen` elements.
        The first `rolled_axes` axes of a sum stay loops; the others are unrolled. `is_coarse` suits values that
        end as 16-bit floats.
        """
        self.builder = self._b = builder
        self._lanes = lanes
        self._given = {} if given is None else given
        self._widen = widen
        self._rolled_axes = rolled_axes
        self._sum_dtype = sum_dtype
        self._is_coarse = is_coarse
        self._values: dict[tuple[object, ...], Value] = {}
        self._loads: dict[tuple[object, ...], Value] = {}
        self._indices: dict[tuple[Value, int], Index] = {}

    def widened(self, widen: int) -> "Lowering":
        return Lowering(self._b, self._lanes, widen=widen)

    def values(self, expr: Expr, points: Sequence[Point], dtype: str | None = None) -> list[Value]:
        """As `dtype`, or else in the accumulator of the expression's type. A truth value is 1 or 0."""
        dtype = dtype or expr.dtype.accumulator
        if expr in self._given:
            return [ir.cast(self._given[expr], dtype)] * len(points)
        keys = [(expr, dtype, *(point[axis] for axis in expr.free_axes)) for point in points]
        missing = {key: point for key, point in zip(keys, points, strict=True) if key not in self._values}
        if missing:
            self._values.update(zip(missing, self._node(expr, list(missing.values()), dtype), strict=True))
        return [self._values[key] for key in keys]

    def _node(self, expr: Expr, points: list[Point], dtype: str) -> list[Value]:
        if isinstance(expr, Const) and not varies(expr.value):
            return [ir.Literal(expr.value, ir.Type(dtype))] * len(points)
        if expr.is_index:
            return [self._count(lower_index(expr, point), dtype) for point in points]
        if isinstance(expr, Access):
            return [self.read(expr, point, dtype) for point in points]
        if isinstance(expr, Call) and (expr.dtype == BOOL or dtype == expr.dtype.accumulator):
            return [self._b.let("value", ir.cast(value, dtype)) for value in self._call(expr, points, dtype)]
        if isinstance(expr, Reduce) and dtype == expr.dtype.accumulator:
            return self._sum(expr, points)
        return [self._b.let("value", ir.cast(value, dtype)) for value in self.values(expr, points)]

    def _call(self, expr: Call, points: list[Point], dtype: str) -> list[Value]:
        """Logic is done in `dtype`, the type that its result is wanted in."""
        args = expr.args
        if expr.op == "normal_cdf":
            return self.values(normal_cdf(args[0], self._is_coarse), points, dtype)
        match expr.op, *args:
            case "maximum", x, Call("mul", (Const(-1), negated)) if x is negated and dtype == FLOAT32:
                if self._b.device.kind == "cuda":  # where any instruction takes an absolute value for nothing
                    return [ir.apply("abs", value) for value in self.values(x, points, dtype)]
            # A code that saturates as in a byte, but stays a float.
            case "minimum", Call("maximum", (Call("round") as code, low)), _ if _is_small(low) and _is_small(args[1]):
                args = call("maximum", _rounded_by_adding(code), low), args[1]
        if expr.op.startswith("as_"):
            args = (_rounded_by_adding(*args),) if expr.dtype in ("int8", "uint8") else args
            is_direct = expr.dtype.is_float or (args[0].is_index and expr.dtype != BOOL)
            values = self.values(args[0], points, expr.dtype.accumulator if is_direct else None)
            return [_converted(value, expr.dtype) for value in values]
        if expr.op in ("less", "equal") and all(arg.is_index for arg in args):
            args, dtype = (args[0] - args[1], Const(0)), FLOAT32  # exact also where a float cannot hold each side
        elif expr.op in (*COMPARISONS, "bits"):
            dtype = common_type(args)
        columns = [self.values(arg, points, dtype) for arg in args]
        op = "div" if expr.op == "quotient" and self._b.device.kind != "cuda" else expr.op
        return [_operation(op, *values) for values in zip(*columns, strict=True)]

    def _count(self, index: Index, dtype: str) -> Value:
        lane = _lane(self._lanes)
        lanes = range(1 if index.step(lane) == 0 else self._lanes)
        return self._b.let("count", ir.join([ir.Count(index.at(lane, i), ir.Type(dtype)) for i in lanes]))

    def masked(self, value: Value, guard: Guard, otherwise: float) -> Value:
        """A whole vector, with `otherwise` in the lanes where the guard fails."""
        lane = _lane(self._lanes)
        if not guard.uses(lane):
            return ir.guarded(guard, ir.splat(value, self._lanes), otherwise)
        return ir.join([ir.guarded(guard.at(lane, i), ir.lane(value, i), otherwise) for i in range(self._lanes)])

    def read(self, access: Access, point: Point, dtype: str | None = None, guard: Guard = ALWAYS) -> Value:
        """A vector, or a scalar where all lanes are the same element."""
        memory, lane = self._b.memory(access.tensor), _lane(self._lanes)
        dtype = dtype or access.tensor.dtype
        places = [(offset, guard & exists) for offset, exists in self._places(access, point)]
        offset, guard = places[0]
        if len(places) == 1 and not guard.uses(lane):
            if offset.step(lane) == 0:
                return self._scalar(memory, offset, guard, dtype)
            if offset.step(lane) == 1:
                return self._load(memory, offset.at(lane, 0), self._lanes, guard, dtype)
        scalars = [
            self._scalar(memory, offset.at(lane, i), guard.at(lane, i), dtype)
            for i, (offset, guard) in enumerate(places * (self._lanes // len(places)))
        ]
        return self._b.let("gathered", ir.join(scalars))

    def _places(self, access: Access, point: Point) -> list[tuple[Index, Guard]]:
        """What `locate` gives: once, or for each lane where an index from data differs between them."""
        values = {index: self.values(index, [point])[0] for index in access.data_indices}
        if not values:
            return [locate(access, point)]
        end = max(map(highest, access.tensor.shape))
        axes = {index: Axis(end) for index in values}
        plain = replace(access, indices=tuple(axes.get(index, index) for index in access.indices))
        return [
            locate(plain, point | {axis: self._index(ir.lane(values[i], lane), end) for i, axis in axes.items()})
            for lane in range(max(value.type.lanes for value in values.values()))
        ]

    def _index(self, value: Value, end: int) -> Index:
        """A number from data. It becomes `end`, which no guard lets through, where it is negative or beyond that."""
        if (value, end) not in self._indices:
            dtype = Const(end).dtype
            wide = ir.cast(value, max(dtype, DTYPES[value.type.dtype], key=lambda each: each.bits))
            zero, last = ir.Literal(0, wide.type), ir.Literal(end, wide.type)
            inside = ir.apply("where", ir.apply("less", wide, zero), last, ir.apply("minimum", wide, last))
            self._indices[value, end] = variable(self._b.variable("at", ir.cast(inside, dtype)).name, 0, end)
        return self._indices[value, end]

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
        [(offset, guard)] = self._places(access, point)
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
        own = node.dtype.accumulator
        dtype = self._sum_dtype if product and self._lanes > 1 and own == FLOAT32 else own
        sums = [b.variable("sum", ir.Literal(identity(node).value, ir.Type(dtype, self._lanes))) for _ in points]
        rolled, unrolled = node.axes[: self._rolled_axes], node.axes[self._rolled_axes :]
        with ExitStack() as loops:
            outer = {}
            for position, axis in enumerate(rolled):
                terms = volume(node.axes[position + 1 :]) if (node.op, dtype) == ("add", "float32") else 0
                outer[axis] = loops.enter_context(summing_loop(b, axis.name, axis.extent, 1, sums, terms))
            inner = Lowering(b, self._lanes, widen=self._widen)
            for step in _all_points(unrolled):
                at = [point | outer | step for point in points]
                op, factors = ("fma", product.args) if product else (node.op, (node.body,))
                for total, *args in zip(sums, *(inner.values(part, at, dtype) for part in factors), strict=True):
                    b.assign(total, ir.apply(op, *args, total))
        return [b.let("sum", ir.cast(total, own)) for total in sums]

    def _table_sum(self, axes: tuple[Axis, ...], factor: Access, operand: Expr, point: Point) -> Value:
        """A combination with known coefficients: zeros read nothing, and ones multiply nothing."""
        assert factor.tensor.table
        terms = []
        for step in _all_points(axes):
            offset, exists = locate(factor, point | step)
            if exists == ALWAYS and (coefficient := factor.tensor.table[offset.constant]):
                terms.append((coefficient, self.values(operand, [point | step], FLOAT32)[0]))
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


def in_vectors(
    b: Builder, start: Index, lanes: int, extent: int, emit: Callable[[Index, int], None], unit: int = 1
) -> None:
    """Calls `emit(position, lanes)` for the vector at `start`, and by `unit`s for one that `extent` cuts short."""
    if extent % lanes == 0 or start.high + lanes <= lowest(extent):
        emit(start, lanes)
        return
    with b.when(below(start + lanes - 1, extent)):
        emit(b.index("whole", start, below=extent - lanes + 1), lanes)
    count = extent % lanes // unit
    # As a loop it can crash NVRTC, where indices are halved. Written out, it is no longer than CUDA's whole vector.
    unroll = count if b.device.kind == "cuda" and not varies(count) else 1
    with b.otherwise(), b.loop("part", count, unroll) as part:
        emit(start + part * unit, unit)
