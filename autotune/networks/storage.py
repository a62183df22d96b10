"""Where each of a graph's values is, and the steps that have put it there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from autotune.language.reference import Array
from autotune.language.task import Task
from autotune.networks.graph import Value
from autotune.networks.pending import Order, Pending
from autotune.spec.dtypes import numpy_dtype


class Step(NamedTuple):
    task: Task
    inputs: tuple[int, ...]  # buffers, in the order of the task's inputs
    output: int


@dataclass
class Steps:
    """Buffers are numbered. The caller's inputs and outputs are C-ordered, and each output has its own buffer."""

    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    constants: dict[int, Callable[[], Array]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)


class Storage:
    def __init__(self) -> None:
        self.steps = Steps()
        self.pending: dict[Value, Pending] = {}
        self._stored: dict[tuple[Value, Order, str], int] = {}
        self._buffers = 0

    def buffer(self) -> int:
        self._buffers += 1
        return self._buffers

    def new(self, value: Value, order: Order | None = None) -> int:
        buffer = self.buffer()
        self.pending[value] = Pending.stored(buffer, value.shape, value.dtype, order or in_order(value))
        return buffer

    def emit(self, task: Task, inputs: Sequence[int], output: int) -> int:
        self.steps.steps.append(Step(task, tuple(inputs), output))
        return output

    def operand(self, value: Value, dtype: str) -> Pending:
        """Constants take the type of what they meet."""
        if value.data:
            order = in_order(value)
            return Pending.stored(self.in_memory(value, order, dtype), value.shape, dtype, order)
        return self.pending[value]

    def store(self, pending: Pending, order: Order) -> Pending:
        task, buffers = pending.task(order)
        return Pending.stored(self.emit(task, buffers, self.buffer()), pending.shape, pending.dtype, order)

    def in_memory(self, value: Value, order: Order, dtype: str) -> int:
        """A buffer that holds the value densely, with its axes in `order`."""
        key = (value, order, dtype)
        if key not in self._stored:
            if value.data:
                self._stored[key] = self.buffer()
                self.steps.constants[self._stored[key]] = partial(_laid_out, value, order, dtype)
            else:
                pending = self.pending[value]
                self._stored[key] = (pending if pending.is_dense(order) else self.store(pending, order)).views[0].buffer
        return self._stored[key]

    def add_output(self, value: Value) -> None:
        """It is copied unless a step writes exactly it, to a buffer that no other output has."""
        order, nbytes = in_order(value), math.prod(value.shape) * numpy_dtype(value.dtype).itemsize
        buffer = self.in_memory(value, order, value.dtype)
        sizes = {step.output: step.task.definition.output.nbytes for step in self.steps.steps}
        if buffer in self.steps.outputs or sizes.get(buffer) != nbytes:
            buffer = self.store(Pending.stored(buffer, value.shape, value.dtype, order), order).views[0].buffer
        self.steps.outputs.append(buffer)


def in_order(value: Value) -> Order:
    return tuple(range(len(value.shape)))


def _laid_out(constant: Value, order: Order, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return constant.array().transpose(order).astype(numpy_dtype(dtype), order="C")
