"""The configs and frozen weights of a compiled graph's layers. One that no region can take runs alone, by number."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from autotune.dispatch import scope
from autotune.execute.arrays import Kind, kind_of
from autotune.execute.executor import Executor
from autotune.networks.graph import Node
from autotune.networks.products import product_task
from autotune.networks.torch.bounds import geometry, keyed
from autotune.networks.torch.folding import with_gain
from autotune.networks.torch.folds import Fold
from autotune.networks.torch.weights import Folded, FrozenWeights, Operands
from autotune.operators.formula import spell
from autotune.operators.task import Task
from autotune.ops.families import Family
from autotune.runtime.base import Device
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import AutotuneWarning
from autotune.spec.sizes import Sizes

_MOST_BOUND = 4096  # pairs of a layer and a shape
# Freezing is advised where a call rewrites this many bytes of weights, and this share of all that its layers move.
_NOTABLE_BYTES, _NOTABLE_SHARE = 1 << 20, 0.05
_ADVICE = (
    "this model's weights are folded or packed at every call, so that any change to them is seen. "
    'If they will not change, compile with options={"freeze": True}, which does that once'
)


def _result_shape(x: Sequence[int], geometry: Sequence[int]) -> tuple[int, ...]:
    sides = zip(x[1:-1], geometry[1::2], geometry[2::2], strict=True)
    return x[0], *((side - reach) // stride + 1 for side, stride, reach in sides), geometry[0]


def _task(product: Node, sizes: Mapping[str, Any]) -> Task:
    (batch, *sides), w = sizes.values(), product.inputs[1].shape
    return product_task(product, (batch, w[1] * product.settings.get("groups", 1), *sides), w, product.output.dtype)


class _Bound(NamedTuple):
    executor: Executor
    kind: Kind
    shape: tuple[int, ...]
    tasks: tuple[Task, Task | None] | None  # where they are collected: its own, and its range


class Kernels:
    """A graph's kernels under one set of logs. Layers that are alike go by the number of the first."""

    def __init__(self, folds: list[Fold], target: str | None, logs: scope.Scopes, is_collected: bool) -> None:
        self._folds = dict[Hashable, Fold](enumerate(folds))
        self.target, self._logs, self.is_collected = target, logs, is_collected
        self._bound: dict[object, _Bound] = {}
        self._families: dict[Hashable, Family] = {}
        self._rewritten_bytes = self._layer_bytes = 0
        firsts: dict[object, int] = {}
        self.firsts = [firsts.setdefault(_likeness(fold), number) for number, fold in enumerate(folds)]
        self.regions: dict[Any, Any] = {}  # what each keeps

    @property
    def would_gain_by_freezing(self) -> bool:
        return self._rewritten_bytes >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * self._layer_bytes)

    def of_layers(self) -> AbstractContextManager[None]:
        return scope.with_logs_of(self._logs)

    @contextmanager
    def of_other_steps(self) -> Iterator[None]:
        """The same logs, with no error or warning for what they lack."""
        with scope.with_logs_of((replace(self._logs[0], strict=False), self._logs[1])), scope.collect():
            yield

    def key_of(self, layer: int | Fold) -> Hashable:
        """What stands for its number. A fold that a region has made has none."""
        if isinstance(layer, int):
            return self.firsts[layer]
        types = tuple(each and each.dtype for each in (*layer.product.inputs, layer.product.output))
        self._folds.setdefault(key := (_likeness(layer), types, *layer.bounds.items()), layer)
        return key

    def family(self, number: Hashable, sizes: Sizes, device: Device) -> Family:
        """To be called within `of_layers`."""
        if number not in self._families:
            fold, target = self._folds[number], self.target or device.info.kind
            self._families[number] = Family(partial(_task, fold.product), sizes, device, target, fold.bounds)
        return self._families[number]

    def task(self, number: Hashable, sizes: Sizes) -> Task:
        return _task(self._folds[number].product, sizes)

    def tasks(self, number: Hashable, sizes: Sizes) -> tuple[Task, Task | None]:
        """A layer's own, and its range."""
        return self.task(number, sizes), self._families[number].range_of(sizes) if self._folds[number].bounds else None

    def note_moved(self, number: int, sizes: Sizes, packed_bytes: int, count: int) -> None:
        product, rewrites_weight = self._folds[number].product, self._folds[number].rewrites_weight
        (batch, *sides), w, itemsize = sizes.values(), product.inputs[1].shape, SIZES[product.output.dtype]
        x = (batch, *sides[len(sides) + 2 - len(w) :], w[1] * product.settings.get("groups", 1))
        self._rewritten_bytes += count * (packed_bytes + math.prod(w) * itemsize * rewrites_weight)
        self._layer_bytes += count * itemsize * sum(map(math.prod, (x, w, _result_shape(x, geometry(product)))))

    def run(self, number: int, geometry: list[int], inputs: Sequence[Any]) -> Any:
        x = inputs[0]
        if not x.shape[0]:  # a selection by the data, which took nothing
            return x.new_empty(_result_shape(x.shape, geometry))
        key = (self.firsts[number], x.shape)
        executor, kind, shape, tasks = self._bound.get(key) or self._bind(key[0], geometry, x)
        if tasks:
            scope.note_call(*tasks)
        return executor.run(kind, x, inputs, shape, None)

    def _bind(self, number: int, geometry: list[int], x: Any) -> _Bound:
        kind, sizes = kind_of(x), keyed(x.shape[0], x.shape[1:-1])
        with self.of_layers():
            executor = self.family(number, sizes, kind.device(x.device, self.target)).executor(sizes)
        self.note_moved(number, sizes, executor.packed_bytes, self.firsts.count(number))
        tasks = self.tasks(number, sizes) if self.is_collected else None
        if len(self._bound) >= _MOST_BOUND:
            self._bound.clear()
        bound = _Bound(executor, kind, _result_shape(x.shape, geometry), tasks)
        return self._bound.setdefault((number, x.shape), bound)


def _likeness(fold: Fold) -> Hashable:
    (x, w, *_), product = fold.product.inputs, fold.product
    layer = (x.shape, w.shape, bool(w.data), x.dtype, spell(product.formula), *product.settings.items())
    return *layer, fold.device, fold.rewrites_weight


class Layers:
    def __init__(self, folds: list[Fold], frozen: FrozenWeights | None, target: str | None, regions: list[Any]) -> None:
        self._folds, self._frozen, self._target, self._regions = folds, frozen, target, regions
        self._live, self._may_advise = Folded([Operands()] * len(folds)), not frozen
        self._applied = scope.Scope()  # by the latest call inside apply_best
        self._kernels = lru_cache(maxsize=4)(self._choose)

    def _choose(self, logs: Any, file: str | None, strict: bool, process: scope.Scope, is_collected: bool) -> Kernels:
        """What was chosen under collect() is kept apart, as it has not warned of being untuned."""
        return Kernels(self._folds, self._target, (scope.Scope(logs, strict, file=file), process), is_collected)

    def around(self, graph: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls the graph, whose layers then find their kernels and any frozen weights."""
        context, process = scope.scopes()
        applied = context if context.logs else self._applied
        kernels = self._kernels(applied.logs, applied.file, context.strict, process, bool(context.collectors))
        folded, arguments = self._frozen.of(arguments) if self._frozen else (self._live, arguments)
        token = running.set((kernels, folded, self._regions))
        try:
            results = graph(*arguments)
        finally:
            running.reset(token)
        if context.logs:
            self._applied = context
        if self._may_advise and kernels.would_gain_by_freezing and not context.collectors:
            self._may_advise = False
            warnings.warn(_ADVICE, AutotuneWarning, stacklevel=1)
        return results


running: ContextVar[tuple[Kernels, Folded, list[Any]]] = ContextVar("autotune_layers")


def _layer(x: Any, w: Any, bias: Any, residual: Any, number: int, geometry: list[int]) -> Any:
    """Channels are last. `w` and `bias` are given unless they are frozen."""
    kernels, folded, _ = running.get()
    own_w, own_bias, gain = folded.layers[number]
    inputs = (with_gain(x, gain) if gain else x, own_w or w, bias if own_bias is None else own_bias, residual)
    return kernels.run(number, geometry, [each for each in inputs if each is not None])


_library = torch.library.Library("autotune", "DEF")
_library.define("layer(Tensor x, Tensor? w, Tensor? bias, Tensor? residual, int number, int[] geometry) -> Tensor")
_library.impl("layer", _layer, "CompositeExplicitAutograd")
torch.library.register_fake(
    "autotune::layer",
    lambda x, w, bias, residual, number, geometry: x.new_empty(_result_shape(x.shape, geometry)),
    lib=_library,
)
LAYER = torch.ops.autotune.layer.default
