"""net.mlp: attention with no softmax. The rows are the queries, and each hidden unit is a key and its value."""

from functools import lru_cache

from autotune.codegen.kernels.attention.problem import Attention
from autotune.language.expr import accesses, reductions, substitute
from autotune.operators.task import Task
from autotune.schedule.attention import schedules_for


@lru_cache(maxsize=256)
def _problem(task: Task) -> Attention:
    output = task.definition.output
    [result] = reductions(output.body)
    (row, column), [unit], (hidden, second) = output.axes, result.axes, accesses(result)
    assert hidden.tensor.body is not None
    score = substitute(hidden.tensor.body, dict(zip(hidden.tensor.axes, (row, unit), strict=True)))
    [dot] = reductions(score)
    (x, first), [depth] = accesses(dot), dot.axes
    return Attention(output, result, x, first, second, row, unit, depth, column, dot, score, has_softmax=False)


SCHEDULES = schedules_for("mlp", "net.mlp", _problem)
