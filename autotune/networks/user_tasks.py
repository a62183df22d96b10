"""Lowers the nodes that a user's task stands for. It runs as it is, on arrays in the model's order of axes."""

from dataclasses import dataclass, replace

from autotune.execute.link import Step
from autotune.networks.graph import Node, Value
from autotune.networks.storage import Pending, Storage, in_order
from autotune.operators.task import Task
from autotune.spec.integers import dense_strides
from autotune.spec.sizes import Sizes, bound, variables


@dataclass(frozen=True, eq=False)
class TaskCall:
    """The `task` nodes of its outputs share it."""

    task: Task
    sizes: Sizes  # the model's, for each of its ranges
    scalars: tuple[bytes, ...]


class UserTasks:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._steps: dict[TaskCall, Step] = {}

    def add(self, node: Node) -> None:
        call, value = node.settings["call"], node.output
        if call not in self._steps:
            self._steps[call] = self._step(call, node.inputs)
            self._storage.add_step(self._steps[call])
        buffer = self._steps[call].outputs[node.settings["number"]]
        self._storage.pending[value] = Pending.stored(buffer, value.shape, value.dtype, in_order(value))

    def _step(self, call: TaskCall, values: list[Value]) -> Step:
        storage, definition, sizes, buffers = self._storage, call.task.definition, dict(call.sizes), {}
        for tensor, value in zip((each for each in definition.inputs if not each.by_value), values, strict=True):
            if any(tensor is output.updates for output in definition.outputs):  # others may still read the original
                pending = replace(storage.operand(value, tensor.dtype), dtype=tensor.dtype)
                buffers[tensor] = storage.store(pending, in_order(value)).operands[0].buffer
            else:
                buffers[tensor] = storage.in_memory(value, in_order(value), tensor.dtype)
        for tensor in definition.inputs + definition.outputs:  # a built-in operator may take layouts
            for size, dense in zip(tensor.layout, (0, *dense_strides(tensor.shape)), strict=False):
                sizes |= dict.fromkeys(variables(size), bound(dense, call.sizes))
        outputs = tuple(buffers[each.updates] if each.updates else storage.buffer() for each in definition.outputs)
        return Step(call.task, tuple(buffers.values()), outputs, tuple(sizes.items()), scalars=call.scalars)
