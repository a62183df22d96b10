"""Runs a region as one program. On CUDA a call reads its tensors' addresses, and launches a graph."""

import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_arg

from autotune.dispatch.scope import Finals, Rivals, note_call, note_network
from autotune.execute.arrays import Kind, kind_of
from autotune.execute.arrays.base import CAPTURE_ADVICE
from autotune.execute.constant import Shared
from autotune.execute.executor import executor_for, outlive_graphs
from autotune.networks.patterns import Match
from autotune.networks.patterns.logged import Variant, best_apart, rivals_among
from autotune.networks.torch.converters.call import inverse
from autotune.networks.torch.excerpts import Excerpt, Lowered
from autotune.networks.torch.layers import Kernels, running
from autotune.networks.torch.linking import Linked, Linker
from autotune.networks.torch.symbols import size_of
from autotune.networks.torch.weights import Folded, constant_of
from autotune.operators.task import Task, holds
from autotune.ops.quantized import Quantized, stacked
from autotune.ops.repeats import remember
from autotune.ops.tickets import holder_of
from autotune.ops.torch_library import LIBRARY
from autotune.runtime.base import Device, Handle, Stream
from autotune.spec.errors import AutotuneError, AutotuneWarning, DeviceError, LogError, NotTunedError
from autotune.spec.integers import dense_strides
from autotune.spec.program import ALIGNMENT
from autotune.spec.sizes import Sizes, bound

_MOST_BOUND = 4096
_address, _number = torch.Tensor.data_ptr, torch.Tensor.item


class _Bound(NamedTuple):
    """For one set of sizes."""

    linker: Linker
    linked: Linked
    sizes: Sizes
    results: list[Callable[[], Any]]  # each makes an empty one
    tasks: list[tuple[Task, Task | None]]  # where they are collected
    finals: tuple[Finals, ...]  # likewise
    rivals: tuple[Rivals, ...]
    aliased: dict[object, bool]  # by the addresses of a call


class _Packed(NamedTuple):
    """What a program reads of some weights."""

    handles: tuple[Handle, ...]
    parts: list[Shared]
    streams: set[Stream]  # that those know of

    def read_on(self, kind: Kind, device: Device, stream: Stream) -> "_Packed":
        if stream not in self.streams:
            for part in self.parts:
                part.read_on(kind, device, stream)
            self.streams.add(stream)
        return self


class _Kept:
    """Under one set of logs."""

    def __init__(self, kind: Kind, device: Device) -> None:
        self.kind, self.device = kind, device
        self.linkers: list[tuple[object, Linker]] = []  # each with the gains that it applies
        self.bound: dict[object, _Bound | None] = {}


class Region:
    def __init__(self, excerpt: Excerpt, may_fall_back: bool) -> None:
        self.excerpt, self._may_fall_back, self._lock = excerpt, may_fall_back, threading.Lock()
        self._lowered: list[tuple[object, Lowered]] = []  # each with its gains, and what it leaves apart
        self._like: Any = None  # a tensor on its device

    def __call__(self, tensors: list[Any], sizes: Sequence[int]) -> list[Any]:
        (kernels, folded, _), excerpt = running.get(), self.excerpt
        kept, key = kernels.regions.get(self) or self._start(kernels), (folded.gains, *sizes)
        kind, device = kept.kind, kept.device
        with nullcontext() if device.is_current() else device.current():
            stream = kind.stream(self._like, device)
            if not (own := kept.bound.get(key) or self._bind(kernels, kept, key, stream)):
                return self._by_pytorch(tensors, sizes)
            inputs = tensors[: len(excerpt.inputs)]
            for at in excerpt.unsure:
                inputs[at] = inputs[at].permute(excerpt.input_orders[at]).contiguous()
            handles = (*map(_address, inputs[excerpt.fixed :]),)
            if excerpt.written and self._writes_an_alias(own, inputs, handles):
                return self._by_pytorch(tensors, sizes)
            for tasks in own.tasks:
                note_call(*tasks)
            if own.finals:
                note_network(own.finals, own.rivals)
            frozen: tuple[Handle, ...] = self._frozen(own, kept, folded, inputs, stream) if own.linked.packings else ()
            named = None
            if excerpt.tickets:
                named = self._named(own.linked, kept, tensors[len(inputs) :], stream)
                frozen += named.handles
            results = [empty() for empty in own.results]
            if not kind.is_cuda or math.gcd(*handles) % ALIGNMENT:
                self._with_copies(own, kept, frozen, inputs, results, stream)
            else:
                if (fixed := folded.addresses.get(self)) is None:
                    fixed = folded.addresses[self] = (*map(_address, inputs[: excerpt.fixed]),)
                live = excerpt.lent - excerpt.fixed
                ends = (*handles[live:], *map(_address, results))
                own.linked.workspace.launch(ends, stream, own.sizes, frozen + fixed + handles[:live])
            if stream and kind.is_capturing(stream):
                outlive_graphs(own.linked, folded, named)
        return results

    def _writes_an_alias(self, own: _Bound, inputs: list[Any], handles: tuple[int, ...]) -> bool:
        """The program takes its inputs to be apart, and Dynamo has no guard for that."""
        if (known := own.aliased.get(handles)) is not None:
            return known
        return remember(own.aliased, handles, not _overlapping(inputs).isdisjoint(self.excerpt.written))

    def _start(self, kernels: Kernels) -> _Kept:
        self._like = torch.empty(0, device=self.excerpt.source.device)
        kind = kind_of(self._like)
        kept: _Kept = kernels.regions.setdefault(self, _Kept(kind, kind.device(self._like.device, kernels.target)))
        return kept

    def _bind(self, kernels: Kernels, kept: _Kept, key: Any, stream: Stream) -> _Bound | None:
        """None where PyTorch has to run it."""
        with self._lock:
            if key in kept.bound:
                return kept.bound[key]
            if kept.kind.is_capturing(stream):
                raise AutotuneError(CAPTURE_ADVICE)
            if len(kept.bound) >= _MOST_BOUND:
                kept.bound.clear()
            sizes = dict(zip(self.excerpt.source.symbols.nodes, key[1:], strict=True))
            try:
                linker = self._linker(kernels, kept, key[0], sizes)
                before, linked = set(linker.linked_now), linker.linked(sizes)
            except (NotTunedError, DeviceError, LogError, Warning):
                raise
            except Exception as error:  # a model must run even if we cannot lower or compile its region
                if not self._may_fall_back:
                    raise AutotuneError(f"a region has no program, and cannot be left to PyTorch: {error}") from error
                message = f"a region has no program ({error}), so what lies between its layers runs uncompiled"
                warnings.warn(message, AutotuneWarning, stacklevel=1)
                return kept.bound.setdefault(key, None)
            results: list[Callable[[], Any]] = []
            for *layout, dtype in linker.lowered.results:
                shape, strides = ([bound(length, sizes) for length in each] for each in layout)
                results.append(partial(torch.empty_strided, shape, strides, dtype=dtype, device=self._like.device))
            if set(linker.linked_now) != before:  # the memory of those that it dropped must go
                kept.bound = {k: v for k, v in kept.bound.items() if not v or v.linked in v.linker.linked_now}
            tasks = linker.tasks(sizes) if kernels.is_collected else []
            finals = linker.finals() if tasks and not sizes else ()
            has_rivals = finals and linker.lowered.matches
            rivals = (partial(rivals_among, partial(self._variant, kernels, key[0], sizes)),) if has_rivals else ()
            return kept.bound.setdefault(key, _Bound(linker, linked, sizes, results, tasks, finals, rivals, {}))

    def _linker(self, kernels: Kernels, kept: _Kept, gains: Any, sizes: Sizes) -> Linker:
        for own, linker in kept.linkers:
            if own == gains and _holds(linker.lowered, sizes):
                return linker
        variant = partial(self._variant, kernels, gains, sizes)
        with kernels.of_other_steps():
            lowered = self._lowered_for(gains, best_apart(variant, kept.device.info), sizes)
        kept.linkers.append((gains, Linker(lowered, self.excerpt, kernels, kept.device)))
        return kept.linkers[-1][1]

    def _variant(self, kernels: Kernels, gains: Any, sizes: Sizes, apart: Set[Match]) -> Variant:
        return _variant(self._lowered_for(gains, frozenset(apart), sizes), kernels, sizes)

    def _lowered_for(self, gains: Any, apart: frozenset[Match], sizes: Sizes) -> Lowered:
        for own, lowered in self._lowered:
            if own == (gains, apart) and _holds(lowered, sizes):
                return lowered
        lowered = self.excerpt.lowered(self.excerpt.source.symbols.ranges(sizes), gains, apart)
        self._lowered.append(((gains, apart), lowered))
        return lowered

    def _frozen(
        self, own: _Bound, kept: _Kept, folded: Folded, inputs: list[Any], stream: Stream
    ) -> tuple[Handle, ...]:
        """The handles of the layers' operands, each followed by those of its packed forms."""
        kind, device = kept.kind, kept.device
        packed: _Packed | None = folded.packed.get(own.linked)
        if not packed:
            parts: list[Shared] = []
            handles: list[Handle] = []
            frozen = own.linker.lowered.frozen

            def constant(at: int) -> Any:
                return folded.operand(*frozen[at]) if at < len(frozen) else constant_of(inputs[at - len(frozen)])

            for (numbers, name), packing in zip(frozen, own.linked.packings, strict=True):
                operand = folded.operand(numbers, name)
                if packing:
                    constants, program = [operand, *map(constant, packing.others)], packing.program
                    parts.append(executor_for(device, program).layout_of(kind, self._like, constants, stream))
                    roles = (program.with_role("constant")[0], *program.with_role("packed"))
                    handles += (parts[-1].handles[each.name] for each in roles)
                else:
                    if name == "w":
                        store = operand._store_on(kind, self._like, device, stream)
                    else:
                        store = kind.store_of(operand, device, stream)
                    parts.append(Shared({}, [store], None))
                    handles.append(kind.handle(store))
            packed = folded.packed[own.linked] = _Packed(tuple(handles), parts, set())
        return packed.read_on(kind, device, stream).handles

    def _named(self, linked: Linked, kept: _Kept, tickets: list[Any], stream: Stream) -> _Packed:
        """Of the weights that those name. It is kept until one of them goes."""
        key, known = (*map(_number, tickets),), linked.by_tickets
        if not (found := known.get(key)):
            weights, parts, handles = list(map(holder_of, tickets)), [], list[Handle]()
            for places, program, names in linked.ticketed:
                weight: Any = stacked([weights[at] for at in places]) if len(places) > 1 else weights[places[0]]
                count = len(program.with_role("constant"))
                constants = weight._parts[:count] if type(weight) is Quantized else [weight]
                parts.append(executor_for(kept.device, program).layout_of(kept.kind, self._like, constants, stream))
                handles += map(parts[-1].handles.__getitem__, names)
            forget = partial(_forget, weakref.ref(linked), key)
            found = known[key] = _Packed(tuple(handles), parts, set()), [weakref.ref(each, forget) for each in weights]
        packed: _Packed = found[0]
        return packed.read_on(kept.kind, kept.device, stream)

    def _with_copies(
        self, own: _Bound, kept: _Kept, frozen: tuple[Handle, ...], tensors: list[Any], results: list[Any], stream: Any
    ) -> None:
        """For tensors on the host, or at addresses that are not aligned."""
        excerpt, kind, device = self.excerpt, kept.kind, kept.device
        orders = enumerate(excerpt.input_orders)
        inputs = [tensors[at] if at in excerpt.unsure else tensors[at].permute(order) for at, order in orders]
        outputs = [each.permute(order) for each, order in zip(results, excerpt.output_orders, strict=True)]

        def written(tensor: Any, copy: Callable[..., Any]) -> Any:
            return (device.info.is_cpu and kind.borrowed(tensor, device, writes=True)) or copy(tensor, device, stream)

        stores = [
            written(each, kind.store_of) if at in excerpt.written else kind.constant_store(each, device, stream)
            for at, each in enumerate(inputs)
        ]
        stores += [written(each, kind.output_store) for each in outputs]
        handles = tuple(map(kind.handle, stores))
        own.linked.workspace.launch(handles[excerpt.lent :], stream, own.sizes, frozen + handles[: excerpt.lent])
        for at, tensor in enumerate(inputs + outputs):
            if at >= len(inputs) or at in excerpt.written:
                kind.deliver(stores[at], tensor, device, stream)

    def _by_pytorch(self, tensors: list[Any], sizes: Sequence[int]) -> list[Any]:
        excerpt = self.excerpt
        nodes = [*excerpt.inputs, *excerpt.tickets, *excerpt.source.symbols.nodes.values()]
        values = dict(zip(nodes, [*tensors, *sizes], strict=True))
        at = dict(zip(excerpt.source.symbols.nodes, sizes, strict=True))

        def value(node: Any) -> Any:
            if node in values:
                return values[node]
            if "known" in node.meta:
                return node.meta["known"]
            if isinstance(traced := node.meta["val"], torch.SymInt):
                return size_of(traced, at)
            return self._like.new_empty([size_of(n, at) for n in traced.shape], dtype=traced.dtype)  # has no elements

        for node in excerpt.nodes + excerpt.writes:
            args, kwargs = map_arg((node.args, node.kwargs), value)
            values[node] = node.target(*args, **kwargs)
        ends = zip(excerpt.outputs, excerpt.output_orders, strict=True)
        return [values[node].permute(order).contiguous().permute(inverse(order)) for node, order in ends]


def _overlapping(tensors: Sequence[Any]) -> set[int]:
    """The places of those that share memory with another. All are dense."""
    found, reach, furthest = set[int](), 0, 0
    for start, at in sorted((_address(each), at) for at, each in enumerate(tensors)):
        if start < reach:
            found |= {at, furthest}
        reach, furthest = max((reach, furthest), (start + tensors[at].nbytes, at))
    return found


def _holds(lowered: Lowered, sizes: Sizes) -> bool:
    return all(holds(size, sizes[name]) for name, size in lowered.ranges.items())


def _variant(lowered: Lowered, kernels: Kernels, sizes: Sizes) -> Variant:
    layers, others = list[Task](), list[Task]()
    for at, step in enumerate(lowered.steps.steps if lowered.matches else ()):
        if at in lowered.layers:
            layer, own = lowered.layers[at]
            layers.append(kernels.task(kernels.key_of(layer), {name: bound(n, sizes) for name, n in own.items()}))
        else:
            others.append(step.task.at({name: bound(n, sizes) for name, n in step.sizes if name in step.task.ranges}))
    return Variant(lowered.matches, layers, others)


def _forget(linked: Callable[[], Linked | None], key: object, _: object) -> None:
    if own := linked():
        own.by_tickets.pop(key, None)


def called_directly(graph: Any, number: int, tensors: list[Any], sizes: list[Any]) -> Any:
    return graph.call_function(_region, (tensors, sizes, number))


def _region(tensors: list[Any], sizes: Sequence[int], number: int, _: str = "") -> list[Any]:
    results: list[Any] = running.get()[2][number](tensors, sizes)
    return results


_traced: ContextVar[list[Region]] = ContextVar("autotune_regions")


@contextmanager
def traced_as_operators(regions: list[Region]) -> Iterator[Callable[..., Any]]:
    """For Inductor. Each call spells its results, since Inductor's caches know a graph by its text."""

    def call(graph: Any, number: int, tensors: list[Any], sizes: list[Any]) -> Any:
        excerpt = regions[number].excerpt
        results = repr([*(node.meta["val"] for node in excerpt.outputs), excerpt.output_orders])
        return graph.call_function(torch.ops.autotune.region.default, (tensors, sizes, number, results))

    token = _traced.set(regions)
    try:
        yield call
    finally:
        _traced.reset(token)


def _fake(tensors: list[Any], sizes: Sequence[int], number: int, _: str) -> list[Any]:
    excerpt, results = _traced.get()[number].excerpt, []
    for node, order in zip(excerpt.outputs, excerpt.output_orders, strict=True):
        traced = node.meta["val"]
        strides = dense_strides([traced.shape[axis] for axis in order])
        results.append(
            tensors[0].new_empty_strided(traced.shape, [strides[a] for a in inverse(order)], dtype=traced.dtype)
        )
    return results


LIBRARY.define("region(Tensor[] tensors, SymInt[] sizes, int number, str results) -> Tensor[]")
LIBRARY.impl("region", _region, "CompositeExplicitAutograd")
torch.library.register_fake("autotune::region", _fake, lib=LIBRARY)
