"""A model as both front ends see it. Shapes are the model's own, with channels first; layouts come later.

| op | inputs | settings |
|---|---|---|
| conv2d, dense, batch_matmul | x, w, bias, residual | the workload's window and tail keys |
| elementwise | its operands, which broadcast | formula |
| view | x | rearrange: a NumPy function that only moves elements |
| pool, reduce, resize, pad, concat | as `lowering` reads them | |
| opaque | whatever it reads | |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autotune.language.network.formula import Formula, values_of
from autotune.language.reference import Array


@dataclass(eq=False)
class Value:
    shape: tuple[Any, ...]  # a length that varies between calls is a string
    dtype: str
    data: Callable[[], Array] | None = None  # of a constant. A function, since PyTorch's weights can be replaced
    number: float | None = None  # of a constant with one element that can never change, which kernels take as a literal

    @staticmethod
    def of(array: Array) -> "Value":
        is_number = array.size == 1 and array.dtype.kind not in "OSUc" and array.item() == array.item()
        return Value(array.shape, array.dtype.name, lambda: array, float(array.item()) if is_number else None)

    def array(self) -> Array:
        assert self.data is not None
        return self.data()


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Any]  # values, and None for a product's absent bias or residual
    output: Value
    settings: dict[str, Any]
    label: str = ""  # for messages


@dataclass
class Graph:
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # each after those that it reads

    def add(self, op: str, inputs: Sequence[Any], shape: Sequence[Any], dtype: str = "", **settings: Any) -> Value:
        output = Value(tuple(shape), dtype or _main(inputs).dtype)
        self.nodes.append(Node(op, list(inputs), output, settings))
        return output

    def elementwise(self, formula: Formula, *operands: Value, dtype: str = "") -> Value:
        if all(operand.data for operand in operands):
            return folded(formula, *operands)
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        return self.add("elementwise", operands, shape, dtype, formula=formula)

    def view(self, x: Value, rearrange: Callable[[Array], Array]) -> Value:
        if x.data:
            return rearranged(x, rearrange)
        return self.add("view", [x], _shape_after(x, rearrange), rearrange=rearrange)

    def readers(self) -> dict[Value, list[Node]]:
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(filter(None, node.inputs)):
                readers.setdefault(value, []).append(node)
        return readers

    def drop_unused(self) -> None:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]


def _main(inputs: Sequence[Any]) -> Value:
    return next((value for value in inputs if value and not value.data), inputs[0])


def _shape_after(x: Value, rearrange: Callable[[Array], Array]) -> tuple[int, ...]:
    return rearrange(np.broadcast_to(False, x.shape)).shape


def folded(formula: Formula, *constants: Value) -> Value:
    """In float64, so that a folded weight is rounded only once."""
    shape = np.broadcast_shapes(*(each.shape for each in constants))
    return Value(shape, "float64", lambda: values_of(formula, [each.array() for each in constants]))


def rearranged(constant: Value, rearrange: Callable[[Array], Array]) -> Value:
    return Value(_shape_after(constant, rearrange), constant.dtype, lambda: rearrange(constant.array()))
