"""A graph's parameters, and what is computed from them alone. They arrive with each call, and may have changed."""

import gc
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.language.reference import Array


def has_fixed_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and all(isinstance(length, int) for length in value.shape)


class _Derived(NamedTuple):
    sources: list[weakref.ref[Any]]
    counters: list[Any]
    stamps: list[tuple[int, int]]
    result: Any


def _stamps(tensors: list[Any]) -> list[tuple[int, int]]:
    return [(tensor._version, tensor.data_ptr()) for tensor in tensors]


def _batch_counters(tensors: list[Any]) -> list[Any]:
    """In training mode batch norm moves its statistics without a new version. The counter beside them does get one.

    That counter is no input of the graph, so it is looked up in the module's own table of buffers.
    """
    buffers = [tensor for tensor in tensors if not isinstance(tensor, torch.nn.Parameter)]
    tables = (each for each in (gc.get_referrers(*buffers) if buffers else ()) if isinstance(each, dict))
    counters = (table.get("num_batches_tracked") for table in tables)
    return [each for each in counters if isinstance(each, torch.Tensor) and not each.is_inference()]


class Weights:
    def __init__(self, graph: Any, positions: Iterable[int]) -> None:
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self._positions = {
            placeholders[at]: at for at in positions if has_fixed_shape(placeholders[at].meta.get("val"))
        }
        # Copies of the nodes' calls, since the graph itself is rewritten.
        self._calls: dict[Any, tuple[Any, Any, Any]] = {}
        for node in graph.nodes:
            if _is_pure(node) and node.all_input_nodes and all(map(self.is_constant, node.all_input_nodes)):
                self._calls[node] = node.target, node.args, node.kwargs
        self._arguments: Sequence[Any] = ()
        self._used: set[int] = set()
        self._derived: dict[tuple[int, ...], _Derived] = {}  # models of one class share a compiled graph
        self._lock = threading.Lock()
        _all_weights.add(self)

    def is_constant(self, node: Any) -> bool:
        return node in self._positions or node in self._calls

    def array(self, node: Any) -> Array:
        """Only within the `derive` of `current`."""
        return self._tensor(node).detach().to("cpu", torch.float64).numpy()

    def _tensor(self, node: Any) -> Any:
        if node in self._positions:
            self._used.add(self._positions[node])
            return self._arguments[self._positions[node]]
        function, *arguments = self._calls[node]
        args, kwargs = torch.fx.node.map_arg(tuple(arguments), self._tensor)
        return function(*args, **kwargs)

    def current(self, arguments: Sequence[Any], derive: Callable[[], Any]) -> Any:
        """What `derive` makes of these arguments' weights. It runs again when any that it read has changed."""
        with self._lock:
            tensors = [arguments[position] for position in self._used]
            known = self._derived.get(tuple(map(id, tensors)))
            if known and known.stamps == _stamps(tensors + known.counters):
                return known.result
            self._arguments = arguments
            try:
                result = derive()
            finally:
                self._arguments = ()
            tensors = [arguments[position] for position in self._used]
            key, derived = tuple(map(id, tensors)), self._derived
            sources = [weakref.ref(tensor, lambda _: derived.pop(key, None)) for tensor in tensors]
            counters = _batch_counters(tensors)
            derived[key] = _Derived(sources, counters, _stamps(tensors + counters), result)
            return result

    def forget(self, identities: set[int]) -> None:
        """Drops what was derived from any of those tensors."""
        with self._lock:
            for key in list(self._derived):
                if not identities.isdisjoint(key):
                    self._derived.pop(key, None)


def _after_step(optimizer: Any, *_: object) -> None:
    """A fused optimizer changes parameters without giving them a new version."""
    if not torch.compiler.is_compiling():
        stepped = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        for weights in list(_all_weights):
            weights.forget(stepped)


_all_weights: weakref.WeakSet[Weights] = weakref.WeakSet()
register_optimizer_step_post_hook(_after_step)


def _is_pure(node: Any) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return node.op == "call_function"
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return is_aten and torch.Tag.nondeterministic_seeded not in node.target.tags
