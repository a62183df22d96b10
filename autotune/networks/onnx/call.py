"""One ONNX node, as a converter sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from autotune.networks.graph import Graph, Value


class Unsupported(Exception):
    """The message says what about the node is."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


class Call:
    def __init__(self, graph: Graph, node: onnx.NodeProto, inputs: list[Any], opset: int, dtype: str | None) -> None:
        """`dtype` is the type that all floating-point tensors take, if there is one."""
        self.graph, self.op, self.inputs, self.opset, self.dtype = graph, node.op_type, inputs, opset, dtype
        self.outputs = list(node.output)
        self._attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def input(self, position: int) -> Any:
        """None where it is left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def setting(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """An attribute, or the constant input that later opsets put in its place. An empty one counts as left out."""
        if position is not None and (given := self.input(position)):
            require(given.data, f"with {name} computed while the model runs")
            return given.array().tolist() if given.array().size else default
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def axes(self, axes: Any, rank: int | None = None) -> tuple[int, ...]:
        """Of the first input, counted from the front."""
        rank = len(self.x.shape) if rank is None else rank
        given = np.ravel(axes).tolist()
        if any(not -rank <= axis < rank for axis in given):
            raise ValueError(f"axes {given} do not fit {rank} dimensions")
        return tuple(axis % rank for axis in given)

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        return x if tuple(shape) == x.shape else self.graph.view(x, lambda array: array.reshape(shape))


Converter = Callable[[Call], Value | list[Value]]
