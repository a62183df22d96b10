"""A graph's weights, and what is computed from them alone. They arrive with each call, and may have changed."""

import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from autotune.execute.arrays.base import CAPTURE_ADVICE
from autotune.execute.constant import Constant
from autotune.execute.executor import outlive_graphs
from autotune.execute.kernels import picker
from autotune.spec.errors import AutotuneError

_ALIGNMENT = 64  # bytes, at which a CPU reads a weight where it lies


def has_fixed_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and all(isinstance(length, int) for length in value.shape)


def constant_nodes(graph: Any, positions: Iterable[int]) -> set[Any]:
    """The arguments at those positions, and all that follows from them alone."""
    arguments = graph.find_nodes(op="placeholder")
    constants = {arguments[at] for at in positions if has_fixed_shape(arguments[at].meta.get("val"))}
    for node in graph.nodes:
        if is_pure(node) and node.all_input_nodes and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def is_pure(node: Any) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return node.op == "call_function"
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return is_aten and torch.Tag.nondeterministic_seeded not in node.target.tags


def excerpt(graph: Any, results: Any) -> Any:
    """A module that takes the graph's arguments, and computes only the nodes in `results`."""
    needed: set[Any] = set()
    torch.fx.node.map_arg(results, needed.add)
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    part, copies = torch.fx.Graph(), dict[Any, Any]()
    for node in graph.nodes:
        if node in needed or node.op == "placeholder":
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(torch.fx.node.map_arg(results, copies.__getitem__))
    return torch.fx.GraphModule({}, part)


class Operands(NamedTuple):
    """What a layer takes from the weights. `gain` multiplies its input."""

    w: Any = None
    bias: Any = None
    gain: Any = None


class _Copy:
    """Of a weight, or of what is computed from weights."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @cached_property
    def constant(self) -> Constant:
        return Constant(self.tensor, is_snapshot=True)


# By recipe. A model has several graphs: PyTorch compiles one for each new kind of call.
_copies = weakref.WeakValueDictionary[object, _Copy]()
thaw = _copies.clear
_stacks = weakref.WeakValueDictionary[tuple[Constant, ...], Constant]()  # by their parts
_constants = weakref.WeakValueDictionary[object, Constant]()  # by the memory that each keeps alive


def constant_of(copy: Any) -> Constant:
    """Of a frozen copy. All graphs get the same one, and so share what is packed with it."""
    key = copy.data_ptr(), copy.shape, copy.dtype, copy.device
    return _constants.get(key) or _constants.setdefault(key, Constant(copy, is_snapshot=True))


def _stacked(tensors: Sequence[Any]) -> Any:
    """With no copy, where they lie one after another."""
    first, ends = tensors[0], [each.data_ptr() + each.nbytes for each in tensors]
    storages = {each.untyped_storage().data_ptr() for each in tensors}
    if len(storages) > 1 or ends[:-1] != [each.data_ptr() for each in tensors[1:]]:
        return torch.cat(list(tensors))
    return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), (first.shape[1], 1))


def _source(node: Any) -> Any:
    """The argument that it is made from. Nodes sort in their graph's order."""
    return _source(node.all_input_nodes[0]) if node.all_input_nodes else node


def _run_of(tensor: Any) -> object:
    """Equal for weights that may lie one after another, each aligned."""
    is_aligned = tensor.ndim == 2 and tensor.nbytes % _ALIGNMENT == 0
    return (tensor.shape[1], tensor.dtype, tensor.device) if is_aligned else id(tensor)


def _recipe(node: Any, recipes: dict[Any, object]) -> object:
    """Equal in any graph that computes the same from the same tensors."""
    inputs = node.all_input_nodes
    arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: f"%{inputs.index(each)}")
    return node.target, repr(arguments), *(recipes[each] for each in inputs)


def _identity(tensor: Any) -> object:
    return weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Folded:
    """Each layer's operands. `packed` keeps what regions have made of them."""

    def __init__(self, layers: list[Operands]) -> None:
        self.layers, self.gains = layers, tuple(each.gain for each in layers)
        self.packed = weakref.WeakKeyDictionary[Any, Any]()
        self.addresses: dict[Any, tuple[int, ...]] = {}  # of the other copies that each region reads
        self._joined: dict[object, Any] = {}

    def operand(self, numbers: tuple[int, ...], name: str) -> Any:
        """The rows of those layers' weights or biases, in turn."""
        parts = tuple(getattr(self.layers[number], name) for number in numbers)
        if len(parts) > 1 and (numbers, name) not in self._joined:
            if name == "w":
                whole = _stacks.get(parts) or Constant(_stacked([each._array for each in parts]), is_snapshot=True)
                self._joined[numbers, name] = _stacks[parts] = whole
            else:
                self._joined[numbers, name] = Constant(torch.cat(parts), is_snapshot=True)._array  # it waits for them
        return self._joined.get((numbers, name), parts[0])


class _Snapshot(NamedTuple):
    folded: Folded
    tensors: list[Any]  # the copies that the rest of the graph reads
    pick: Callable[[Sequence[Any]], tuple[Any, ...]]  # its arguments, from a call's followed by those
    copies: set[_Copy]
    finalizers: list[Any]


class FrozenWeights:
    """Each model's weights as they were at its first call. Models of one class share a compiled graph."""

    def __init__(self, folding: Any, copied: list[int], passed: Sequence[int]) -> None:
        """`folding` gives each layer's operands.

        The rest of the graph takes the arguments at the positions `passed`, of which those `copied` are weights.
        """
        arguments = folding.graph.find_nodes(op="placeholder")
        self._folding, self._copied, self._passed = folding, copied, passed
        self._positions = [at for at, node in enumerate(arguments) if node.users or at in copied]
        self._sources = picker(tuple(self._positions))
        self._snapshots: dict[object, _Snapshot] = {}
        self._lock = threading.Lock()

    def of(self, arguments: Sequence[Any]) -> tuple[Folded, Sequence[Any]]:
        """The layers' operands, and the arguments for the rest of the graph. Every call comes here."""
        key = (*map(torch.Tensor.data_ptr, sources := self._sources(arguments)),)
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not (snapshot := self._snapshots.get(key)):
            if is_capturing:
                raise AutotuneError(CAPTURE_ADVICE)
            with self._lock:
                snapshot = self._snapshots[key] = self._snapshots.get(key) or self._take(arguments, sources, key)
        if is_capturing:
            outlive_graphs(snapshot)
        return snapshot.folded, snapshot.pick([*arguments, *snapshot.tensors])

    def _take(self, arguments: Sequence[Any], sources: Sequence[Any], key: object) -> _Snapshot:
        graph, held = self._folding.graph, set[_Copy]()
        nodes = graph.find_nodes(op="placeholder")
        recipes = {nodes[at]: _identity(arguments[at]) for at in self._positions}
        for node in graph.nodes:
            if node.op == "call_function":
                recipes[node] = _recipe(node, recipes)
        # Where this graph has them already, other tensors of the model were replaced, and it is frozen anew.
        older = {each for snapshot in list(self._snapshots.values()) for each in snapshot.copies}

        def is_new(node: Any) -> bool:
            return not (found := _copies.get(recipes[node])) or found in older

        def copy(node: Any, tensor: Any, is_own: bool = False) -> _Copy:
            if not (found := _copies.get(recipes[node])) or found in older:
                found = _copies[recipes[node]] = _Copy(tensor if is_own else tensor.detach().clone())
            held.add(found)
            return found

        layers, folded = [], list(zip(graph.output_node().args[0], self._folding(*arguments), strict=True))
        # Neighbouring layers' weights share their memory, so that joining the layers needs no second copy.
        fresh = {recipes[own[0]]: (own[0], tensors[0].detach()) for own, tensors in folded if own[0] and is_new(own[0])}
        by_first_use = sorted(fresh.values(), key=lambda each: _source(each[0]))
        for _, run in itertools.groupby(by_first_use, lambda each: _run_of(each[1])):
            nodes_of_run, weights = zip(*run, strict=True)
            for node, part in zip(nodes_of_run, torch.cat(weights).split([*map(len, weights)]), strict=True):
                copy(node, part, is_own=True)
        for own, tensors in folded:
            w, bias, gain = (node and copy(node, tensor) for node, tensor in zip(own, tensors, strict=True))
            factor = float(gain.tensor) if gain else 1
            layers.append(Operands(w and w.constant, bias and bias.tensor, None if factor == 1 else factor))
        copies = {at: copy(nodes[at], arguments[at]).tensor for at in self._copied}
        copies = {at: each for at, each in copies.items() if each.stride() == arguments[at].stride()}  # as compiled for
        for device in {each.device for each in sources if each.is_cuda}:
            torch.cuda.synchronize(device)  # any stream may use them next
        # swap_tensors refuses a tensor that has a weak reference, so these go to its storage.
        known = self._snapshots
        finalizers = [weakref.ref(each.untyped_storage(), lambda _: known.pop(key, None)) for each in sources]
        places = {at: place for place, at in enumerate(copies, len(arguments))}
        pick = picker(tuple(places.get(at, at) for at in self._passed))
        return _Snapshot(Folded(layers), [*copies.values()], pick, held, finalizers)
