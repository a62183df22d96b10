"""Rewrites a dense layer with a gate or a norm as one product."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from autotune.codegen import ir
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.lowering import Lowering, Point
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import Access, Axis, Expr, Reduce, accesses, call, compute, reductions, substitute, total
from autotune.operators.projection import inverse_root
from autotune.operators.task import Task
from autotune.spec.dtypes import SIZES
from autotune.spec.index import ALWAYS, Guard

_LEAST_VARIANCE = (
    2.0**-22
)  # of the mean's square. Below it lies the rounding of the sums, which the factor would blow up


@dataclass(frozen=True, eq=False, kw_only=True)
class WithGain(Operand):
    gain: Access

    def read(self, lowering: Lowering, point: Point, dtype: str | None = None, guard: Guard = ALWAYS) -> ir.Value:
        return ir.apply("mul", *(lowering.read(each, point, "float32", guard) for each in (self.access, self.gain)))


def is_one_product(task: Task) -> bool:
    """A layer norm must be folded into the weights. Its variance then comes in one pass, too coarse for float32."""
    return task.values.get("norm") != "layer" or (task.gain == "constant" and SIZES[task.dtype] == 2)


def as_one_product(task: Task) -> Contraction:
    problem = _gated(task) if task.gate else Contraction.of(task.definition.output)
    if not task.norm:
        return problem
    problem = replace(problem, a=replace(problem.a, access=task.definition.inputs[0][*problem.a.access.indices]))
    return _folded(task, problem) if task.gain == "constant" else _with_gain(task, problem)


def _gated(task: Task) -> Contraction:
    """The halves' columns take turns, so that whoever holds a gate holds what it scales."""
    output = task.definition.output
    (row, column), half = output.axes, Axis(2, "half")
    first, second = reductions(output.body)
    x, w = accesses(first)
    w = replace(w, indices=(half, *w.indices[1:]))
    a, b = Operand(x, (), (row,), first.axes), Operand(w, (), (column, half), first.axes)
    return Contraction((output,), total(x * w, *first.axes), a, b, pair=(first, second))


def _with_sums(problem: Contraction, values: Mapping[Reduce, Expr], factor: Expr) -> Contraction:
    """The `values` take the place of the product's sums. A row's `factor` waits for them in the epilogue."""
    assert problem.output.body is not None
    output = replace(problem.output, body=substitute(problem.output.body, values))
    return replace(problem, outputs=(output,), row_sums=tuple(reductions(factor)))


def _with_gain(task: Task, problem: Contraction) -> Contraction:
    """The gain scales x as it is read."""
    a, (k,) = problem.a, problem.a.k_axes
    gain = next(each for each in task.definition.inputs if each.name == "gain")
    factor, scaled = inverse_root(a.access, k, task.eps), WithGain(a.access, (), a.axes, a.k_axes, gain=gain[k])
    return _with_sums(replace(problem, a=scaled), {own: own * factor for own in problem.pair or [problem.sum]}, factor)


def _folded(task: Task, problem: Contraction) -> Contraction:
    """The gain goes into the weights, over its largest so that none overflows. x is then multiplied as it lies."""
    inputs, x, (k,) = {each.name: each for each in task.definition.inputs}, problem.a.access, problem.a.k_axes
    w, gain, shift = inputs["w"], inputs["gain"], inputs.get("shift")
    largest = compute(
        "largest", (1,), "float32", lambda _: Reduce(call("maximum", abs(gain[k]), 1e-30), (k,), "maximum")
    )
    folded = compute("folded", w.shape, w.dtype, lambda *at: w[at] * gain[at[-1]] / call("maximum", largest[0], 1e-30))
    b, packed = replace(problem.b, access=replace(problem.b.access, tensor=folded)), [largest, folded]
    lines = {own: accesses(own)[1].indices[:-1] for own in problem.pair or [problem.sum]}
    if not shift:
        factor = inverse_root(x, k, task.eps)
        problem = _with_sums(problem, {own: own * (factor * largest[0]) for own in lines}, factor)
        return replace(problem, b=b, packed=tuple((each, None) for each in packed))

    # Of the rounded weights, so that a row's mean cancels exactly.
    sums = compute("folded_sums", w.shape[:-1], "float32", lambda *at: total(folded[*at, k], k))
    shifts = compute("shifts", w.shape[:-1], "float32", lambda *at: total(w[*at, k] * shift[k], k))
    mean = total(x, k) * (1 / k.extent)
    variance = total(x * x, k) * (1 / k.extent) - mean * mean
    factor = call("rsqrt", call("maximum", variance, mean * mean * _LEAST_VARIANCE) + task.eps)
    values = {own: (own - mean * sums[at]) * (factor * largest[0]) + shifts[at] for own, at in lines.items()}
    problem, axes = _with_sums(problem, values, factor), problem.output.axes
    # Over the first output's axes, so that whoever has its first two columns writes them.
    moments = (
        replace(each, axes=axes, body=call("where", axes[1] < 1, mean, factor)) for each in task.definition.outputs[1:]
    )
    packed += [sums, shifts]
    return replace(problem, outputs=(problem.output, *moments), b=b, packed=tuple((each, None) for each in packed))
