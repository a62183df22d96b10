"""What a converter is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from autotune.networks.graph import Graph, Node, Value
from autotune.networks.lengths import same_shapes
from autotune.networks.views import broadcast_to

aten = torch.ops.aten
CONVERTERS: dict[Any, Callable[..., Any]] = {}
Converter = TypeVar("Converter", bound=Callable[..., Any])


class Layer(NamedTuple):
    """A fused product, and what freezing gives it in place of arguments."""

    product: Node
    w: Value | None = None
    bias: Value | None = None
    gain: float | None = None


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def converts(*names: str) -> Callable[[Converter], Converter]:
    """A name is `op.overload`, or `op` for the default one. Older versions of PyTorch lack some."""

    def register(converter: Converter) -> Converter:
        for op, _, overload in (name.partition(".") for name in names):
            if target := getattr(getattr(aten, op, None), overload or "default", None):
                CONVERTERS[target] = converter
        return converter

    return register


class Call(NamedTuple):
    graph: Graph
    node: Any
    shape: tuple[int, ...]  # of its first result
    dtype: str
    numbers: Mapping[Value, Any]  # of the known tensors with one element
    layers: Mapping[int, Layer]  # by number
    shared: dict[object, Any]  # among the graph's calls

    def reshaped(self, x: Value, shape: Sequence[int] | None = None) -> Value:
        own = self.shape if shape is None else tuple(shape)
        return x if x.shape == own else self.graph.view(x, lambda array: array.reshape(own))

    def permuted(self, x: Value, order: Sequence[int]) -> Value:
        return permuted(self.graph, x, order)

    def spread(self, x: Value, shape: Sequence[int] | None = None) -> Value:
        own = self.shape if shape is None else tuple(shape)
        return x if same_shapes(x.shape, own) else self.graph.view(x, lambda array: broadcast_to(array, own))

    def sliced(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        slices = tuple(slice(start, stop, step) if own == axis else slice(None) for own in range(len(x.shape)))
        return self.graph.view(x, lambda array: array[slices])


def permuted(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    own = tuple(order)
    return x if own == tuple(range(len(own))) else graph.view(x, lambda array: array.transpose(own))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def axis_of(x: Value, dim: int) -> int:
    return dim % max(1, len(x.shape))
