"""Rewrites a dense layer with a gate, a norm or a rotation as one product."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from autotune.codegen import ir
from autotune.codegen.kernels.gemm.problem import Contraction, with_sum
from autotune.codegen.lowering import Lowering, Point
from autotune.codegen.tiles.codes import Coded
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import (
    Access,
    Axis,
    Call,
    Expr,
    Reduce,
    Tensor,
    call,
    compute,
    in_order,
    reductions,
    substitute,
    total,
)
from autotune.operators import projection, rotary
from autotune.operators.task import Task, task_of
from autotune.spec.dtypes import SIZES
from autotune.spec.index import ALWAYS, Guard

_SHORTEST_ROW = 8  # in shorter ones, the mean often dwarfs the deviation by chance
_TINY, _LARGEST_FOLDED = 1e-30, 2.0**15
# Of the mean's square. Below it lies the rounding of the sums, which the factor would blow up.
_LEAST_VARIANCE = 2.0**-22


@dataclass(frozen=True, eq=False, kw_only=True)
class WithGain(Operand):
    gain: Access

    def read(self, lowering: Lowering, point: Point, dtype: str | None = None, guard: Guard = ALWAYS) -> ir.Value:
        return ir.apply("mul", *(lowering.read(each, point, "float32", guard) for each in (self.access, self.gain)))


def layer_within(task: Task) -> Task:
    return task_of(task.op, projection.layer_of(task.values)) if projection.is_projection(task.values) else task


def is_one_product(task: Task) -> bool:
    """A layer norm must be folded into the weights. Its variance then comes in one pass, too coarse for float32."""
    if task.values.get("norm") != "layer":
        return True
    return bool(task.gain == "constant" and SIZES[task.dtype] == 2 and task.k >= _SHORTEST_ROW)


def as_one_product(task: Task, layer: Contraction) -> Contraction:
    if task.values.get("norm"):
        layer = _folded(task, layer) if task.gain == "constant" else _with_gain(task, layer)
    if task.values.get("rotary"):
        return _rotated(task, layer)
    return _gated(task, layer) if task.values.get("gate") else layer


def in_stages(task: Task, layer: Contraction) -> tuple[Contraction, tuple[Tensor, ...]]:
    """With the norm as earlier stages, and the outputs that later ones write."""
    definition, output = task.definition, layer.output
    if task.values.get("norm"):
        normed = next(each for each in in_order(definition.outputs) if each.name == "normed")
        earlier = ((each, None) for each in in_order([normed]) if each.body)
        a = replace(layer.a, access=normed[layer.a.access.indices])
        layer = replace(layer, a=a, packed=(*layer.packed, *earlier))
    wide = replace(output, name="wide")
    if task.values.get("rotary"):
        ends = rotary.outputs_of(task.values, {each.name: each for each in definition.inputs}, wide)
        return replace(layer, outputs=(wide,)), (*(each for each in ends[1].sources if each.name == "named"), *ends)
    if not task.values.get("gate"):
        return layer, definition.outputs[1:]
    own = Axis(task.n, "column")
    gated = projection.gated(task.values, wide, own, wide[wide.axes[0], own], wide[wide.axes[0], own + task.n])
    return replace(layer, outputs=(wide,)), (gated, *definition.outputs[1:])


def _in_pairs(layer: Contraction, pairs: Axis, column_of: Callable[[Any], Expr]) -> tuple[Contraction, list[Expr]]:
    """With the columns of each pair side by side, so that whoever holds one holds the other. Also both results."""
    body, (column,), side = layer.output.body, layer.b.axes, Axis(2, "half")
    assert body is not None
    sums: list[Any] = [substitute(layer.sum, {column: column_of(n)}) for n in range(2)]
    results = [substitute(body, {layer.sum: own, column: column_of(n)}) for n, own in enumerate(sums)]
    moved: Callable[[Expr], Any] = partial(substitute, values={column: column_of(side)})
    b = replace(layer.b, access=moved(layer.b.access), axes=(pairs, side))
    b = replace(b, factors=tuple(map(moved, b.factors))) if isinstance(b, Coded) else b
    return replace(layer, sum=moved(layer.sum), b=b, pair=tuple(sums)), results


def _gated(task: Task, layer: Contraction) -> Contraction:
    own = Axis(task.n, "column")
    layer, results = _in_pairs(layer, own, lambda side: own + side * task.n)
    return replace(layer, outputs=(projection.gated(task.values, layer.output, own, *results),))


def _rotated(task: Task, layer: Contraction) -> Contraction:
    """Each side of the pairs is an output, which lies partly in the queries and partly in the caches."""
    values, inputs, wide = task.values, {each.name: each for each in task.definition.inputs}, layer.output
    row, pair = wide.axes[0], Axis(layer.n // 2, "pair")
    layer, results = _in_pairs(layer, pair, partial(rotary.column_of, values, pair))
    is_rotated = pair < (task.n + rotary.cached_columns(values)) // 2
    outputs, targets = [], []
    for side, own in enumerate(results):
        body = call("where", is_rotated, rotary.rotated(values, inputs, row, pair, side, own, results[1 - side]), own)
        outputs.append(Tensor(wide.name, (task.m, pair.extent), wide.dtype, (row, pair), body))
        targets.append(rotary.places(values, task.definition, row, rotary.column_of(values, pair, side)))
    return replace(layer, outputs=tuple(outputs), targets=tuple(targets))


def _with_gain(task: Task, layer: Contraction) -> Contraction:
    """The gain scales x as it is read, and the row's factor waits for the epilogue."""
    a, (k,) = layer.a, layer.a.k_axes
    gain = next(each for each in task.definition.inputs if each.name == "gain")
    factor = projection.inverse_root(a.access, k, task.eps)
    scaled = WithGain(a.access, (), a.axes, a.k_axes, gain=gain[k])
    return replace(with_sum(layer, layer.sum * factor), a=scaled, row_sums=tuple(reductions(factor)))


def _with_one_term(output: Tensor, value: Expr, scaled: Expr, shift: Expr) -> Tensor:
    """`value` is the sum of the other two. A bias then meets the shift once for a column, and not at every element."""
    assert output.body is not None
    sums = (
        node for node in output.body.walk() if isinstance(node, Call) and node.op == "add" and node.args[0] is value
    )
    terms = {node: scaled + (shift + node.args[1]) for node in sums if node.args[1].free_axes == shift.free_axes}
    return replace(output, body=substitute(output.body, terms))


def _folded(task: Task, layer: Contraction) -> Contraction:
    """The gain goes into the weights, in a unit that keeps them within float16. x is multiplied as it lies."""
    inputs = {each.name: each for each in task.definition.inputs}
    x, (k,), axes = layer.a.access, layer.a.k_axes, layer.output.axes
    w, gain, shift = inputs["w"], inputs["gain"], inputs.get("shift")
    rows = Axis(w.shape[0], "row")
    peaks = compute("peaks", w.shape[:1], "float32", lambda n: Reduce(abs(w[n, k] * gain[k]), (k,), "maximum"))
    unit = compute("unit", (1,), "float32", lambda _: Reduce(peaks[rows], (rows,), "maximum") / _LARGEST_FOLDED + _TINY)
    folded = compute("folded", w.shape, w.dtype, lambda n, at: w[n, at] * gain[at] / call("maximum", unit[0], _TINY))
    layer = replace(layer, b=replace(layer.b, access=folded[layer.b.access.indices]))
    if not shift:
        factor = projection.inverse_root(x, k, task.eps)
        layer = with_sum(layer, layer.sum * (factor * unit[0]), peaks, unit, folded)
        return replace(layer, row_sums=tuple(reductions(factor)))

    # Of the rounded weights, so that a row's mean cancels exactly.
    sums = compute("folded_sums", w.shape[:1], "float32", lambda n: total(folded[n, k], k))
    shifts = compute("shifts", w.shape[:1], "float32", lambda n: total(w[n, k] * shift[k], k))
    mean = total(x, k) * (1 / k.extent)
    variance = total(x * x, k) * (1 / k.extent) - mean * mean
    factor = call("rsqrt", call("maximum", variance, mean * mean * _LEAST_VARIANCE) + task.eps)
    scaled, shifted = (layer.sum - mean * sums[axes[1]]) * (factor * unit[0]), shifts[axes[1]]
    layer = with_sum(layer, value := scaled + shifted, peaks, unit, folded, sums, shifts)
    layer = replace(layer, outputs=tuple(_with_one_term(each, value, scaled, shifted) for each in layer.outputs))
    at = Axis(2, "moment")
    both = call("where", at < 1, mean, factor)
    moments = (replace(task.definition.outputs[1], axes=(axes[0], at), body=both),) if task.moments else ()
    return replace(layer, row_sums=tuple(reductions(factor)), row_outputs=moments)
