"""Runs a graph in NumPy, each task by its definition, which takes no device and no compiling."""

from collections.abc import Sequence

import numpy as np

from autotune.language.reference import Array, evaluate
from autotune.networks.graph import Graph
from autotune.networks.lowering import lower
from autotune.runtime.base import as_bytes
from autotune.spec.dtypes import numpy_dtype


def _as(data: Array, dtype: str, nbytes: int) -> Array:
    """A task may read the start of a buffer, and in words of another type."""
    return as_bytes(data)[:nbytes].view(numpy_dtype(dtype))


def outputs_of(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    steps = lower(graph)
    memory = {buffer: data() for buffer, data in steps.constants.items()} | dict(zip(steps.inputs, inputs, strict=True))
    for task, sources, target in steps.steps:
        tensors, output = task.definition.inputs, task.definition.output
        arrays = {t.name: _as(memory[buffer], t.dtype, t.nbytes) for t, buffer in zip(tensors, sources, strict=True)}
        with np.errstate(all="ignore"):
            memory[target] = evaluate(output, arrays).astype(numpy_dtype(output.dtype))
    ends = zip(steps.outputs, graph.outputs, strict=True)
    return [as_bytes(memory[buffer]).view(numpy_dtype(value.dtype)).reshape(value.shape) for buffer, value in ends]
