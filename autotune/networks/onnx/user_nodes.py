"""Asks a user's converter for a node's task, and holds that task against the node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx

from autotune.execute.shapes import spelled
from autotune.language.expr import Tensor
from autotune.networks.graph import Value
from autotune.networks.lengths import same_shapes
from autotune.networks.onnx.call import Call, require
from autotune.networks.onnx.formulas import as_tensor
from autotune.networks.onnx.narrow import Narrow
from autotune.networks.onnx.tensors import array_of
from autotune.networks.user_tasks import TaskCall
from autotune.operators.task import Task, holds
from autotune.spec.dtypes import DTYPES, FLOATS
from autotune.spec.errors import WorkloadError
from autotune.spec.scalars import scalar_bytes
from autotune.spec.sizes import Sizes, bound


class NodeInput(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def converted(call: Call, node: onnx.NodeProto, converter: Callable[..., Any]) -> list[Value] | None:
    """The node's outputs, or None where the converter passes it on."""
    described = [each and NodeInput(tuple(each.shape), call.typed(each.dtype)) for each in call.inputs]
    attributes = {each.name: _plain(onnx.helper.get_attribute_value(each)) for each in node.attribute}
    try:
        returned = converter(*described, **attributes)
    except WorkloadError:
        raise
    except Exception as error:
        raise WorkloadError(f"its converter raised {type(error).__name__}: {error}") from error
    if returned is None:
        return None
    if not isinstance(returned, Task | str):
        raise WorkloadError(f"its converter must return a task, not {type(returned).__name__}")
    task, values = Task.parse(returned), list(filter(None, call.inputs))
    definition = task.definition
    wanted = max((number for number, name in enumerate(call.outputs, 1) if name), default=0)
    if len(values) != len(definition.inputs) or wanted > len(definition.outputs):
        counts = f"{len(definition.inputs)} inputs and {len(definition.outputs)} outputs"
        raise WorkloadError(f"{task} has {counts}, and the node has {len(values)} and {wanted}")

    sizes, arrays, scalars = _sizes(task, values), [], []
    for tensor, value in zip(definition.inputs, values, strict=True):
        if tensor.by_value:
            require(value.data and value.size == 1, f"whose scalar {tensor.label} is not a constant of one element")
            scalars.append(scalar_bytes(tensor.label, value.array().item(), tensor.dtype))
        else:
            require(not isinstance(value, Narrow), f"on {value.dtype}")
            arrays.append(value if value.formulas is None else as_tensor(call.graph, value, call.dtype))
            _check_input(task, tensor, arrays[-1], _shape(task, tensor, sizes))
    own, results = TaskCall(task, sizes, tuple(scalars)), []
    for number, tensor in enumerate(definition.outputs):
        if tensor.dtype in FLOATS and call.typed(tensor.dtype) != tensor.dtype:
            raise WorkloadError(f"{task} gives {tensor.dtype}, but the model's floats are to be {call.dtype}")
        shape = _shape(task, tensor, sizes)
        results.append(call.graph.add("task", arrays, shape, tensor.dtype, call=own, number=number))
    return results


def check_declared(result: Value, name: str, shape: list[Any] | None, dtype: str) -> None:
    """Against what the model says of an output, where it says anything."""
    lengths = zip(shape or (), result.shape, strict=False)
    differs = any(type(theirs) is type(own) is int and theirs != own for theirs, own in lengths)
    if differs or (shape is not None and len(shape) != len(result.shape)):
        raise WorkloadError(f"its task gives shape {spelled(result.shape)}, but {name} has {spelled(shape or ())}")
    if dtype in DTYPES and dtype != result.dtype:
        raise WorkloadError(f"its task gives {result.dtype}, but {name} is {dtype}")


def _plain(value: Any) -> Any:
    """A float is the shortest number that float32 rounds to it, since it may go into a workload string."""
    match value:
        case list():
            return tuple(map(_plain, value))
        case bytes():
            return value.decode()
        case float():
            return float(str(np.float32(value)))
        case onnx.TensorProto():
            return array_of(value)
    return value


def _sizes(task: Task, values: list[Value]) -> Sizes:
    """The model's size that each of the task's ranges stands for."""
    pairs = zip(task.definition.inputs, values, strict=True)
    lengths = [pair for t, value in pairs for pair in zip(task.definition.shape_of(t), value.shape, strict=False)]
    sizes = {}
    for name, size in task.ranges.items():
        if (found := next((theirs for own, theirs in lengths if own == size and holds(size, theirs)), None)) is None:
            raise WorkloadError(f"in {task}, the range of {name} must be the length of an axis of an input")
        sizes[name] = found
    return sizes


def _shape(task: Task, tensor: Tensor, sizes: Sizes) -> tuple[int, ...]:
    return tuple(bound(length, sizes) for length in task.definition.shape_of(tensor))


def _check_input(task: Task, tensor: Tensor, value: Value, shape: tuple[int, ...]) -> None:
    """A constant float takes the type that the task wants."""
    if not same_shapes(shape or (1,), value.shape or (1,)):
        shapes = f"{spelled(shape)}, and the node gives {spelled(value.shape)}"
        raise WorkloadError(f"{task} takes {tensor.label} in shape {shapes}")
    are_floats = all(each in DTYPES and DTYPES[each].is_float for each in (tensor.dtype, value.dtype))
    if value.dtype != tensor.dtype and not (value.data and are_floats):
        raise WorkloadError(f"{task} takes {tensor.label} as {tensor.dtype}, and the node gives {value.dtype}")
