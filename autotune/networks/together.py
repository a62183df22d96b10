"""Makes one step of nearby ones that are each element-wise and need nothing of each other.

Rotating the queries and writing the two caches are such steps. A launch costs more than what each has to do.
"""

from dataclasses import replace

from autotune.execute.link import Step, Steps
from autotune.language.expr import reductions
from autotune.operators.network.compute import COMPUTE, followed_by
from autotune.operators.task import LONGEST_WORKLOAD, task_of
from autotune.spec.dtypes import DTYPES

_MOST_TENSORS = 16
_MOST_BUFFERS = 96  # OpenCL promises room for 128 addresses among a kernel's arguments
_REACH = 3  # steps that one may be put off by, for which its inputs stay in memory


def launched_together(steps: Steps) -> Steps:
    merged: list[Step] = []
    for step in steps.steps:
        for at in reversed(range(len(merged))[-_REACH:] if _is_map(step) else ()):
            earlier, passed = merged[at], (*merged[at + 1 :], step)
            if _is_map(earlier) and _fit(earlier, step) and all(_are_apart(earlier, each) for each in passed):
                task = task_of(COMPUTE.name, followed_by(earlier.task.values, step.task.values))
                step = Step(task, earlier.inputs + step.inputs, earlier.outputs + step.outputs)
                del merged[at]
        merged.append(step)
    return replace(steps, steps=merged)


def _is_map(step: Step) -> bool:
    is_fixed = step.task.op == COMPUTE.name and not step.task.sizes
    return is_fixed and not any(reductions(each.body) for each in step.task.definition.outputs)


def _fit(first: Step, second: Step) -> bool:
    """A workload has one tolerance, so its floats have one type."""
    outputs = first.task.definition.outputs + second.task.definition.outputs
    floats = {each.dtype for each in outputs if DTYPES[each.dtype].is_float}
    are_few = len(outputs) <= _MOST_TENSORS and len(first.inputs + second.inputs + outputs) <= _MOST_BUFFERS
    return len(floats) <= 1 and are_few and len(f"{first.task}{second.task}") <= LONGEST_WORKLOAD


def _are_apart(first: Step, second: Step) -> bool:
    pairs = (first, second), (second, first)
    return all(set(one.outputs).isdisjoint(other.inputs + other.outputs) for one, other in pairs)
