"""Runs a graph in NumPy, each task by its definition, which takes no device and no compiling."""

from collections.abc import Sequence

import numpy as np

from autotune.language.expr import Tensor
from autotune.language.reference import Array, evaluate_all
from autotune.networks.graph import Graph
from autotune.networks.lowering import lower
from autotune.runtime.base import as_bytes
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.sizes import Sizes, bound


def _elements(data: Array, tensor: Tensor, sizes: Sizes) -> Array:
    """A task may read a part of a buffer, and in words of another type."""
    dtype = numpy_dtype(tensor.dtype)
    start, *strides = (bound(each, sizes) * dtype.itemsize for each in ((*tensor.layout, 0)[0], *tensor.strides))
    return np.ndarray(tensor.shape, dtype, as_bytes(data), start, strides)


def outputs_of(graph: Graph, inputs: Sequence[Array], sizes: Sizes | None = None) -> list[Array]:
    steps, sizes = lower(graph), sizes or {}
    inputs = [array for array in inputs if array.size]
    memory = {buffer: data() for buffer, data in steps.constants.items()} | dict(zip(steps.inputs, inputs, strict=True))
    for step in steps.steps:
        own = {name: bound(size, sizes) for name, size in step.sizes}
        task = step.task.at({name: own[name] for name in step.task.ranges}) if step.task.ranges else step.task
        tensors, outputs = sorted(task.definition.inputs, key=lambda each: each.by_value), task.definition.outputs
        given = [*(memory[buffer] for buffer in step.inputs), *(np.frombuffer(each, np.uint8) for each in step.scalars)]
        arrays = {t.name: _elements(data, t, own) for t, data in zip(tensors, given, strict=True)}
        for output, buffer, values in zip(outputs, step.outputs, evaluate_all(outputs, arrays), strict=True):
            result = memory[buffer] = np.empty(output.size, numpy_dtype(output.dtype))
            with np.errstate(all="ignore"):
                _elements(result, output, own)[...] = values.reshape(output.shape)
    ends = zip(steps.outputs, (value.port for value in graph.outputs), strict=True)
    return [
        as_bytes(memory[buffer]).view(numpy_dtype(dtype)).reshape([bound(n, sizes) for n in shape])
        for buffer, (shape, dtype) in ends
    ]
