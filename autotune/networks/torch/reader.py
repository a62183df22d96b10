"""Reads an ATen graph. What fusion cannot use becomes an opaque node, and stays with PyTorch."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from autotune.language.elementwise import A, B
from autotune.language.expr import Expr, call
from autotune.networks.graph import Graph, Node, Value
from autotune.networks.products import as_2d
from autotune.networks.torch.folding import norm_factor, norm_shift
from autotune.networks.torch.weights import has_fixed_shape
from autotune.spec.dtypes import FLOATS

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten._unsafe_view.default)


def _clamp(low: Any = None, high: Any = None) -> Expr:
    above = A if low is None else call("maximum", A, float(low))
    return above if high is None else call("minimum", above, float(high))


_PLAIN = ("relu", "sigmoid", "silu", "hardswish", "tanh", "erf")
# From the arguments after the tensor.
_UNARY: dict[Any, Callable[..., Expr]] = {
    **{getattr(aten, name).default: partial(call, name, A) for name in _PLAIN},
    aten.alias.default: lambda: A,
    aten.clone.default: lambda memory_format=None: A,
    aten.detach.default: lambda: A,
    aten.clamp.default: _clamp,
    aten.hardtanh.default: lambda low=-1, high=1: _clamp(low, high),
    aten.hardsigmoid.default: lambda: call("relu6", A + 3) / 6,
    aten.gelu.default: lambda approximate="none": call("gelu" if approximate == "none" else "gelu_tanh", A),
    aten.pow.Tensor_Scalar: lambda exponent: A ** float(exponent),
}
_BINARY = {getattr(aten, name).Tensor: name for name in ("add", "sub", "mul", "div")}
BATCH_NORMS = (aten._native_batch_norm_legit_no_training.default, aten.cudnn_batch_norm.default)


def _length(length: Any) -> int | str:
    return length if isinstance(length, int) else str(length.node.expr)


def _is_known(numbers: Any) -> bool:
    """Whether arguments hold nothing that is computed while the graph runs."""
    found: list[Any] = []
    torch.fx.node.map_arg(numbers, found.append)
    return not found


def _ask_lengths_late(graph: Any) -> None:
    """A length that varies is asked of the first tensor to have it, which would keep that one from being fused."""
    for node in [node for node in graph.nodes if node.target is aten.sym_size.int and node.users]:
        length, earlier = _length(node.meta["val"]), node
        while earlier.next not in node.users:
            earlier = earlier.next
            shape = list(map(_length, getattr(earlier.meta.get("val"), "shape", ())))
            if length in shape:
                node.args = (earlier, shape.index(length))
        if earlier is not node:
            earlier.append(node)


def _unknown() -> NoReturn:
    raise AssertionError("PyTorch's weights have no values until the graph is called")


class Source(NamedTuple):
    """A product's ATen node, and its weights before fusion."""

    node: Any
    w: Value
    bias: Value | None


class GraphReading:
    """`nodes` gives the ATen node behind a value, and `sources` what each product was."""

    def __init__(self, graph: Any, constants: set[Any]) -> None:
        self.graph, self._constants = Graph(), constants
        self.nodes: dict[Value, Any] = {}
        self.sources: dict[Node, Source] = {}
        self._values: dict[Any, Value] = {}
        _ask_lengths_late(graph)
        for node in graph.nodes:
            if node.op == "output":
                self.graph.outputs = [self._values[each] for each in node.all_input_nodes]
            elif node not in self._values:
                self._read(node)

    def _value_of(self, node: Any) -> Value:
        tensor = node.meta.get("val")
        value = Value((), "")
        if isinstance(tensor, torch.Tensor):
            value = Value(tuple(map(_length, tensor.shape)), str(tensor.dtype).removeprefix("torch."))
        if node in self._constants and has_fixed_shape(tensor) and not tensor.is_complex():
            value.data = _unknown
        self._values[node], self.nodes[value] = value, node
        return value

    def _derived(self, reader: Any, shape: tuple[int, ...], function: Any, *arguments: Any) -> Value:
        """A constant from a new node, which is dead code unless a layer takes it in."""
        value = Value(shape, "float32", _unknown)
        with reader.graph.inserting_before(reader):
            self.nodes[value] = reader.graph.call_function(function, arguments)
        return value

    def _detached(self, value: Any) -> Any:
        """Products that only compute a constant weight, as a low-rank update does, then stay with PyTorch."""
        if not value or not value.data:
            return value
        self.nodes[twin := replace(value)] = self.nodes[value]
        return twin

    def _add(self, op: str, inputs: list[Any], node: Any, formula: Expr = A, **settings: Any) -> bool:
        self.graph.nodes.append(Node(op, inputs, self._value_of(node), settings, formula))
        return True

    def _operand(self, argument: Any) -> Value:
        return self._values[argument] if isinstance(argument, torch.fx.Node) else Value.of(np.array(argument))

    def _read(self, node: Any) -> None:
        readers = (self._conv, self._dense, self._batch_norm, self._pad, self._elementwise)
        if node.op != "call_function" or not any(read(node) for read in readers):
            self._add("opaque", [self._values[each] for each in node.all_input_nodes], node)

    def _suits_kernels(self, node: Any, w: Any) -> bool:
        tensors = [each.meta["val"] for each in (node, *node.all_input_nodes)]
        return has_fixed_shape(w.meta["val"]) and all(
            isinstance(each, torch.Tensor)
            and each.dtype == tensors[0].dtype
            and str(each.dtype).removeprefix("torch.") in FLOATS
            and each.device.type in ("cpu", "cuda")
            and each.layout == torch.strided
            and 0 not in map(_length, each.shape)
            for each in tensors
        )

    def _product(self, op: str, inputs: list[Any], source: Any, end: Any, **settings: Any) -> bool:
        w, bias = map(self._detached, inputs[1:])
        self._add(op, [inputs[0], w, bias, None], end, **settings)
        self.sources[self.graph.nodes[-1]] = Source(source, w, bias)
        return True

    def _conv(self, node: Any) -> bool:
        if node.target is not aten.convolution.default:
            return False
        x, w, bias, stride, pad, dilation, is_transposed, _, groups = node.args
        count = len(self._values[x].shape) - 2
        if is_transposed or count > 2 or not self._suits_kernels(node, w):
            return False
        stride, pad, dilation = ([*each, *each][:count] for each in (stride, pad, dilation))
        window = {"stride": as_2d(stride), "pad": as_2d(pad, 0) * 2, "dilation": as_2d(dilation)}
        inputs = [self._values[x], self._values[w], self._values.get(bias)]
        return self._product("conv2d", inputs, node, node, groups=groups, **window)

    def _dense(self, node: Any) -> bool:
        """A linear layer is a product of matrices, with a view after it that brings back the leading axes."""
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            return False
        (x, transposed), bias = node.args[-2:], node.args[0] if len(node.args) == 3 else None
        if not self._suits_kernels(node, transposed):
            return False
        matrix, vector = self._values[transposed], self._values.get(bias)
        if (not matrix.data and transposed.target is not aten.t.default) or (
            vector and vector.shape != matrix.shape[1:]
        ):
            return False
        if transposed.target is aten.t.default:
            w = self._values[transposed.args[0]]
        else:
            w = self._derived(node, matrix.shape[::-1], aten.t.default, transposed)
        end, users = node, list(node.users)
        if len(users) == 1 and users[0].target in RESHAPES and users[0].meta["val"].ndim:
            end = users[0] if _length(users[0].meta["val"].shape[-1]) == w.shape[0] else node
        return self._product("dense", [self._values[x], w, vector], node, end)

    def _batch_norm(self, node: Any) -> bool:
        """As a product and a sum. Unless they fold away, the original node stays."""
        if node.target not in BATCH_NORMS or (node.target is aten.cudnn_batch_norm.default and node.args[5]):
            return False
        users = [each for each in node.users if each.target is not operator.getitem or each.users]
        x, epsilon = self._values[node.args[0]], node.args[-1]
        scale, bias, mean, variance = node.args[1:5]
        is_constant = all(self._values[each].data for each in node.args[1:5] if each is not None)
        if len(users) != 1 or users[0].args[1] != 0 or not _is_known(epsilon) or not is_constant:
            return False
        shape = (*self._values[mean].shape, *[1] * (len(x.shape) - 2))
        factor = self._derived(node, shape, norm_factor, scale, variance, epsilon)
        shift = self._derived(node, shape, norm_shift, bias, mean, self.nodes[factor])
        self._values[node] = self.graph.add("elementwise", [x, factor], x.shape, x.dtype, formula=A * B)
        return self._add("elementwise", [self._values[node], shift], users[0], A + B)

    def _pad(self, node: Any) -> bool:
        if node.target is not aten.constant_pad_nd.default or not _is_known(node.args[1:]):
            return False
        x, pads, value = self._values[node.args[0]], node.args[1], node.args[2] if node.args[2:] else 0
        if not pads or min(pads) < 0:
            return False
        before, after = (tuple([0] * len(x.shape) + pads[side::2][::-1])[-len(x.shape) :] for side in (0, 1))
        return self._add("pad", [x], node, before=before, after=after, mode="constant", value=value)

    def _elementwise(self, node: Any) -> bool:
        if node.target in _UNARY and _is_known((node.args[1:], node.kwargs)):
            formula = _UNARY[node.target](*node.args[1:], **node.kwargs)
            return self._add("elementwise", [self._values[node.args[0]]], node, formula)
        if node.target in _BINARY and not node.kwargs:
            formula = call(_BINARY[node.target], A, B)
            return self._add("elementwise", list(map(self._operand, node.args)), node, formula)
        return False
