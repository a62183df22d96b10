"""Rewrites a dense layer with a gate or a norm as one product."""

from dataclasses import dataclass, replace

from autotune.codegen import ir
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.lowering import Lowering, Point
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import Access, Axis, Expr, accesses, reductions, substitute, total
from autotune.operators.projection import inverse_root
from autotune.operators.task import Task
from autotune.spec.index import ALWAYS, Guard


@dataclass(frozen=True, eq=False, kw_only=True)
class WithGain(Operand):
    gain: Access

    def read(self, lowering: Lowering, point: Point, dtype: str | None = None, guard: Guard = ALWAYS) -> ir.Value:
        return ir.apply("mul", *(lowering.read(each, point, "float32", guard) for each in (self.access, self.gain)))


def as_one_product(task: Task) -> Contraction:
    problem = _gated(task) if task.gate else Contraction.of(task.definition.output)
    return _normed(task, problem) if task.norm else problem


def _gated(task: Task) -> Contraction:
    """The halves' columns take turns, so that whoever holds a gate holds what it scales."""
    output = task.definition.output
    (row, column), half = output.axes, Axis(2, "half")
    first, second = reductions(output.body)
    x, w = accesses(first)
    w = replace(w, indices=(half, *w.indices[1:]))
    a, b = Operand(x, (), (row,), first.axes), Operand(w, (), (column, half), first.axes)
    return Contraction((output,), total(x * w, *first.axes), a, b, pair=(first, second))


def _normed(task: Task, problem: Contraction) -> Contraction:
    """The gain scales x as it is read, and the row's factor waits for the epilogue."""
    x, gain, a = task.definition.inputs[0], task.definition.inputs[-1], problem.a
    (row,), (k,), output = a.axes, a.k_axes, problem.output
    factor = inverse_root(x, row, k, task.eps)
    assert output.body is not None
    scaled: dict[Expr, Expr] = {each: each * factor for each in problem.pair or [problem.sum]}
    outputs, left = (replace(output, body=substitute(output.body, scaled)),), x[row, k]
    a = WithGain(left, (), a.axes, a.k_axes, gain=gain[k])
    return replace(problem, outputs=outputs, a=a, row_sums=tuple(reductions(factor)))
