"""One ONNX node, as a converter sees it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from autotune.networks.graph import Graph, Value
from autotune.spec.dtypes import FLOATS


class Unsupported(Exception):
    """The message says what about the node is."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def type_named(to: int | str) -> str:
    """Opset 1 spells it out."""
    return onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, to) if isinstance(to, str) else to).name


def name_of(node: onnx.NodeProto) -> str:
    """Of its operator, with any domain but the standard's."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


class Call:
    def __init__(self, graph: Graph, node: onnx.NodeProto, inputs: list[Any], opset: int, dtype: str | None) -> None:
        """`dtype` is the type that all floating-point tensors take, if there is one."""
        self.graph, self.op, self.inputs, self.opset, self.dtype = graph, name_of(node), inputs, opset, dtype
        self.outputs = list(node.output)
        self._attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    def as_op(self, op: str, inputs: list[Any], **attributes: Any) -> "Call":
        """A part of this node, with its attributes and those. Its floats keep the types that they come in."""
        part = copy.copy(self)
        part.op, part.inputs, part.dtype, part._attributes = op, inputs, None, self._attributes | attributes
        return part

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def input(self, position: int) -> Any:
        """None where it is left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def setting(self, name: str, default: Any = None, position: int | None = None, sizes: bool = False) -> Any:
        """An attribute, or the constant input that later opsets put in its place. An empty one counts as left out.

        With `sizes`, it may hold those.
        """
        if position is not None and (given := self.input(position)):
            if given.formulas is not None:
                require(sizes, f"with {name} computed from sizes that vary")
                return given.formulas.tolist()
            require(given.data, f"with {name} computed while the model runs")
            return given.array().tolist() if given.array().size else default
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else default if value == [] else value

    def numbers(self, name: str, default: Any = (), position: int | None = None, sizes: bool = False) -> list[Any]:
        """A setting that is a list, which models also give as a scalar."""
        given = self.setting(name, None, position, sizes)
        return list(default if given is None else np.ravel(given).tolist())

    def axes(self, axes: Any, rank: int | None = None) -> tuple[int, ...]:
        """Of the first input, counted from the front."""
        rank = len(self.x.shape) if rank is None else rank
        given = np.ravel(axes).tolist()
        if any(not -rank <= axis < rank for axis in given):
            raise ValueError(f"axes {given} do not fit {rank} dimensions")
        return tuple(axis % rank for axis in given)

    def axis(self, default: int) -> int:
        return self.axes(self.setting("axis", default))[0]

    def typed(self, dtype: str) -> str:
        """What a tensor that the model gives this type runs in."""
        return self.dtype if self.dtype and dtype in (*FLOATS, "float64") else dtype

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        return x if tuple(shape) == x.shape else self.graph.view(x, lambda array: array.reshape(shape))


Converter = Callable[[Call], Value | list[Value]]
