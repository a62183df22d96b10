"""attention: the operator's keys say all that a core needs, so each core's knobs apply unchanged."""

from functools import lru_cache

from autotune.codegen.kernels.attention.problem import Attention
from autotune.language.expr import Axis, total
from autotune.operators.attention import masked, scale_of
from autotune.operators.task import Task
from autotune.schedule.attention import schedules_for


@lru_cache(maxsize=256)
def problem_of(task: Task) -> Attention:
    output, inputs = task.definition.output, {each.name: each for each in task.definition.inputs}
    (b, h, i, e), j, c = output.axes, Axis(task.kv, "key"), Axis(task.d, "depth")
    group = task.heads // (task.kv_heads or task.heads)
    q, k, v = inputs["q"][b, h, i, c], inputs["k"][b, h // group, j, c], inputs["v"][b, h // group, j, e]
    score = (dot := total(q * k, c)) * scale_of(task.values)
    assert output.body is not None
    return Attention(
        output,
        output.body,
        *(q, k, v),
        *(i, j, c, e),
        dot=dot,
        score=masked(task.values, inputs["mask"], score, b, h, i, j) if task.mask else score,
        ends=(i + (task.kv - task.q + 1),) if task.causal else (),
        lengths=(inputs["kv_lengths"][b],) if task.kv_lengths else (),
        head=h,
        group=group,
    )


SCHEDULES = schedules_for("attention", "attention", problem_of)
