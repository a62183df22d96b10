"""The tasks of a model file, whether or not it can be run."""

from typing import NamedTuple

from autotune.dispatch.scope import TaskCounts
from autotune.execute.arguments import Port
from autotune.logs.files import PathLike
from autotune.networks.finals import finals_of
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import Shapes, read_model
from autotune.networks.patterns.logged import rivals_of


class ModelTasks(NamedTuple):
    counts: TaskCounts
    passed_over: dict[str, list[str]]  # the nodes of each unsupported operator


def model_tasks(
    model: PathLike, shapes: Shapes | None = None, dtype: str | None = None, residual_fusion: bool = True
) -> ModelTasks:
    reading = read_model(model, shapes, dtype)
    rivals = rivals_of(reading.graph, residual_fusion)
    fuse(reading.graph, residual_fusion)
    steps = lower(reading.graph)
    counts = TaskCounts(step.task for step in steps.steps)
    if not reading.passed_over:
        counts.rivals = rivals
        counts.finals = finals_of(steps, [Port(name, *value.port) for name, value in reading.graph.inputs.items()])
    return ModelTasks(counts, reading.passed_over)
