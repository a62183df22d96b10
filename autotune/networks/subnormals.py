"""Keeps an activation's far tail from stalling a CPU, which takes a hundred times as long for a subnormal factor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from autotune.codegen.targets.opencl import flushing_subnormals
from autotune.execute.link import Step, Steps
from autotune.language.expr import Call, in_order
from autotune.operators.products import PRODUCTS
from autotune.operators.task import Task
from autotune.spec.program import Program


def _has_tail(task: Task) -> bool:
    bodies = (each.body for each in in_order(task.definition.outputs) if each.body is not None)
    return any(isinstance(node, Call) and node.op in ("exp", "normal_cdf") for body in bodies for node in body.walk())


def flushed_between_products(program: Program, origins: Sequence[Step], steps: Steps) -> Program:
    """A product with such a tail gives zeros there, if its result is only ever a term of other products' sums."""
    has_tail, seen = cache(_has_tail), set(steps.outputs)
    for step in steps.steps:
        seen.update(step.inputs[step.task.op in PRODUCTS :])
    run = (
        flushing_subnormals(launch)
        if step.task.op in PRODUCTS and seen.isdisjoint(step.outputs) and has_tail(step.task)
        else launch
        for launch, step in zip(program.run, origins, strict=True)
    )
    return replace(program, run=tuple(run))
