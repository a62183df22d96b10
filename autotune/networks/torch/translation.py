"""Translates ATen nodes into the shared graph. One with no converter is translated as PyTorch decomposes it."""

import operator
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg

from autotune.networks.graph import Graph, Value
from autotune.networks.lengths import same_shapes
from autotune.networks.torch import folding
from autotune.networks.torch.converters import CONVERTERS
from autotune.networks.torch.converters.call import Call, Layer, aten, type_name
from autotune.networks.torch.symbols import Unsupported, require, size_of, tensors_in
from autotune.networks.torch.weights import has_fixed_shape, is_pure
from autotune.operators.quantization import EIGHT_BITS, FLOAT8
from autotune.ops.torch_operator import CALL
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import Sizes

_TYPES = (*FLOATS, "bool", *EIGHT_BITS, "int32", "int64")
_MOST_KNOWN = 1 << 22  # elements of a tensor that is computed while compiling
_DEEPEST = 6  # decompositions within decompositions


def is_folding(node: Any) -> bool:
    return getattr(node.target, "__module__", None) == folding.__name__


def is_number(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def note_known(module: Any) -> None:
    """Computes what follows from no argument, such as a mask of positions, as `meta["known"]`."""
    for node in module.graph.nodes:
        traced, inputs = node.meta.get("val"), node.all_input_nodes
        if node.op == "get_attr" and torch.is_tensor(tensor := operator.attrgetter(node.target)(module)):
            node.meta["known"] = tensor
        elif is_pure(node) and all("known" in each.meta for each in inputs):
            is_small = all(has_fixed_shape(each) and each.numel() <= _MOST_KNOWN for each in tensors_in(node))
            if traced is not None and is_small and not node.is_impure():
                args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["known"])
                with unset_fake_temporarily():
                    node.meta["known"] = node.target(*args, **kwargs)


@cache
def _decompositions() -> dict[Any, Any]:
    return {op: function for op, function in decomposition_table.items() if getattr(op, "namespace", "") == "aten"}


class Translation:
    """`values` has a value for each tensor so far, and a list of them for a node with several."""

    def __init__(self, sizes: Sizes, layers: Mapping[int, Layer], traced: dict[object, Any]) -> None:
        """`traced` keeps the decompositions, which can only be made while PyTorch is compiling."""
        self.graph, self.sizes, self.layers, self._traced = Graph(knows_constants=True), sizes, layers, traced
        self.values: dict[Any, Any] = {}
        self._numbers: dict[Value, Any] = {}
        self._results: dict[object, Any] = {}

    def like(self, tensor: Any) -> Value:
        require(tensor.layout == torch.strided and not tensor.is_nested, "on sparse or nested tensors")
        require(type_name(tensor.dtype) in _TYPES, f"in {type_name(tensor.dtype)}")
        return Value(tuple(size_of(length, self.sizes) for length in tensor.shape), type_name(tensor.dtype))

    def of(self, node: Any) -> Any:
        if is_number(node):
            number = node.meta["val"]
            require(not isinstance(number, torch.SymFloat | torch.SymBool), "with a number that varies")
            return size_of(number, self.sizes) if isinstance(number, torch.SymInt) else number
        if node not in self.values:
            require(torch.is_tensor(node.meta.get("known", node.meta.get("val"))), "on what is no tensor")
            is_known = "known" in node.meta
            self.values[node] = self._constant(node.meta["known"]) if is_known else self.like(node.meta["val"])
        return self.values[node]

    def _constant(self, tensor: Any) -> Value:
        dtype = type_name(tensor.dtype).replace("float64", "float32")
        require(dtype in _TYPES and tensor.layout == torch.strided, f"in {dtype}")
        with unset_fake_temporarily():
            array = (tensor.float() if dtype in FLOATS else tensor).detach().cpu().numpy()
        if not array.size:
            return Value(array.shape, dtype)
        key = (array.tobytes(), array.shape, dtype)
        if key not in self._results:
            value = self._results[key] = self.graph.in_device_memory(Value(array.shape, dtype, lambda: array), dtype)
            self._numbers |= {value: array.item()} if array.size == 1 else {}
        return self._results[key]

    def add(self, node: Any) -> None:
        """Nodes that compute the same share one value, as every layer's copy of a mask does."""
        if "known" in node.meta or is_number(node):
            return
        require(node.op == "call_function" and any(True for _ in tensors_in(node)), "")
        if node.target is operator.getitem:
            require(node.args[0] in self.values, "")
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        require(node.target in CONVERTERS or node.target in _decompositions() or is_folding(node), "")
        args, kwargs = map_arg((node.args, node.kwargs), self.of)
        key = (node.target, _signature((args, kwargs), lambda each: id(each) if isinstance(each, Value) else None))
        if key not in self._results:
            self._results[key] = self._converted(node, args, kwargs), args, kwargs  # which keeps their ids apart
        result = self.values[node] = self._results[key][0]
        if isinstance(result, Value):
            return self._check(result, node.meta["val"])
        for user in node.users:
            place = user.args[1] if user.target is operator.getitem else len(result)
            require(place < len(result) and result[place], "with its further results")
            self._check(result[place], node.meta["val"][place])

    def _check(self, value: Value, traced: Any) -> None:
        wanted = self.like(traced)
        require(same_shapes(value.shape, wanted.shape), "at some of the sizes that may come")
        require(value.dtype == wanted.dtype, f"in {wanted.dtype}")

    def _converted(self, node: Any, args: Any, kwargs: Any) -> Any:
        if node.target not in CONVERTERS:
            return self._decomposed(node)
        result, given = self.like(next(tensors_in(node))), map(self.of, node.all_input_nodes)
        shapes = [each.shape for each in given if isinstance(each, Value) and node.target is not aten.cat.default]
        require(not any(0 in shape for shape in (result.shape, *shapes)), "on empty tensors")
        is_moved = node.target is CALL or getattr(node.target, "is_view", False) or node.target is aten.clone.default
        require(result.dtype != FLOAT8 or is_moved, f"in {FLOAT8}")  # PyTorch has its own rule for an overflow
        call = Call(self.graph, node, result.shape, result.dtype, self._numbers, self.layers, self._results)
        return CONVERTERS[node.target](call, *args, **kwargs)

    def _decomposed(self, node: Any) -> Any:
        inputs, depth = node.all_input_nodes, node.meta.get("depth", 0)
        require(depth < _DEEPEST, "")
        if "parts" not in node.meta:
            places = {each: (at, repr(each.meta["val"])) for at, each in enumerate(inputs)}
            key = (node.target, _signature((node.args, node.kwargs), lambda each: _place(each, places)))
            node.meta["parts"] = self._traced[key] = self._traced.get(key) or _trace(node, depth + 1)
        graph = node.meta["parts"].graph
        for part in graph.nodes:
            self.values.pop(part, None)
        self.values |= zip(graph.find_nodes(op="placeholder"), map(self.of, inputs), strict=True)
        for part in graph.nodes:
            if part.op == "call_function":
                self.add(part)
        is_several = isinstance(node.meta["val"], tuple | list)
        used = {user.args[1] for user in node.users if user.target is operator.getitem} if is_several else {0}
        results = graph.output_node().args[0]
        results = [self.of(each) if at in used or each in self.values else None for at, each in enumerate(results)]
        return results if is_several else results[0]


def _place(argument: Any, places: Mapping[Any, object]) -> object:
    return places[argument] if isinstance(argument, torch.fx.Node) else None


def _signature(arguments: Any, name: Any) -> str:
    return repr(map_aggregate(arguments, lambda each: (name(each),) if name(each) else each))


def _trace(node: Any, depth: int) -> Any:
    inputs, function = node.all_input_nodes, _decompositions().get(node.target, node.target)

    def parts(*given: Any) -> list[Any]:
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: given[inputs.index(each)])
        results = function(*args, **kwargs)
        require(results is not NotImplemented, "")
        return list(results) if isinstance(results, tuple | list) else [results]

    traced = [each.meta["val"] for each in inputs]
    try:
        module = make_fx(parts, tracing_mode="symbolic")(*(n.detach() if torch.is_tensor(n) else n for n in traced))
    except Exception:  # PyTorch's decompositions refuse in many ways, and it can still run the operator itself
        raise Unsupported from None
    require(not any(each.op == "call_function" and each.is_impure() for each in module.graph.nodes), "")
    module.graph.eliminate_dead_code()
    for part in module.graph.nodes:
        part.meta["depth"] = depth
    note_known(module)
    return module
