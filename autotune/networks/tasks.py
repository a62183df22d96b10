"""The tasks of a model file, whether or not it can be run."""

from collections import Counter
from typing import NamedTuple

from autotune.language.task import Task
from autotune.logs.files import PathLike
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import Shapes, read_model


class ModelTasks(NamedTuple):
    counts: Counter[Task]
    passed_over: dict[str, list[str]]  # the nodes of each unsupported operator


def model_tasks(
    model: PathLike, shapes: Shapes | None = None, dtype: str | None = None, residual_fusion: bool = True
) -> ModelTasks:
    reading = read_model(model, shapes, dtype)
    fuse(reading.graph, residual_fusion)
    passed_over: dict[str, list[str]] = {}
    for what, node in reading.passed_over:
        passed_over.setdefault(what, []).append(node)
    return ModelTasks(Counter(step.task for step in lower(reading.graph).steps), passed_over)
