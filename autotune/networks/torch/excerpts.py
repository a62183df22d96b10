"""A region's nodes, and the steps that they become for some ranges of their sizes."""

from collections import ChainMap
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from autotune.execute.arguments import Port
from autotune.execute.link import Step, Steps
from autotune.language.expr import compute, tensor
from autotune.networks.graph import JOINED_INPUTS, Node, Value
from autotune.networks.joining import join_products
from autotune.networks.lengths import placed_task, same
from autotune.networks.lowering import lower_apart
from autotune.networks.patterns import Match, replace_patterns
from autotune.networks.storage import Order, Pending, in_order
from autotune.networks.together import launched_together
from autotune.networks.torch.bounds import sizes_of
from autotune.networks.torch.converters.call import Layer, aten, inverse, permuted
from autotune.networks.torch.converters.traced import ticket_of
from autotune.networks.torch.folding import with_steps
from autotune.networks.torch.folds import Fold, LiveNorm
from autotune.networks.torch.late_fusion import fuse_calls
from autotune.networks.torch.layers import LAYER
from autotune.networks.torch.symbols import Symbols, Unsupported, size_of, tensors_in
from autotune.networks.torch.translation import Translation
from autotune.networks.torch.weights import Operands
from autotune.operators.batch_norm import BATCH_NORM_INPUTS
from autotune.operators.network.compute import keys_of
from autotune.operators.products import PRODUCTS
from autotune.operators.task import task_of
from autotune.ops.torch_operator import CALL
from autotune.spec.integers import dense_strides
from autotune.spec.sizes import Sizes, varies

_FEW = 16  # elements
_BATCH_NORMS: Match = ("batch norms", ())  # all of a region's are joined, or none


class Source:
    """What the regions of one graph share. `weights` are the arguments whose addresses seldom change.

    In place of a dense one that is `copied`, a region gets its frozen copy.
    """

    def __init__(
        self, graph: Any, folds: list[Fold], options: Mapping[str, Any], weights: set[Any], copied: set[Any]
    ) -> None:
        self.symbols, self.weights, self.copied, self.folds = Symbols(graph), weights, copied, folds
        self._is_frozen, self.fuses_residuals = options["freeze"], options["residual_fusion"]
        self.ranges, self._traced = self.symbols.ranges(self.symbols.first), dict[object, Any]()
        devices = [fold.device for fold in folds] or [t.device for node in graph.nodes for t in tensors_in(node)]
        self.device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))

    def translation(self, ranges: Sizes, gains: Sequence[float | None] = ()) -> Translation:
        def layer(number: int) -> Layer:
            product, operands = self.folds[number][:2]
            if not self._is_frozen:
                return Layer(product)
            w, dtype = product.inputs[1].shape, product.output.dtype
            w_value, bias = Value((w[0], *w[2:], w[1]), dtype), Value(w[:1], dtype)
            return Layer(product, operands.w and w_value, operands.bias and bias, gains[number] if gains else None)

        return Translation(ranges, {number: layer(number) for number in range(len(self.folds))}, self._traced)

    def order(self, node: Any) -> Order | None:
        """Of the axes of a dense tensor."""
        with suppress(Unsupported):
            traced = node.meta["val"]
            shape, strides = ([size_of(n, self.ranges) for n in each] for each in (traced.shape, traced.stride()))
            long = [axis for axis, length in enumerate(shape) if length != 1]
            by_stride = sorted(long, key=lambda axis: -size_of(traced.stride(axis), self.symbols.first))
            if all(map(same, dense_strides([shape[axis] for axis in by_stride]), (strides[a] for a in by_stride))):
                return tuple(by_stride.pop(0) if axis in long else axis for axis in range(len(shape)))
        return None

    def can_write(self, node: Any) -> bool:
        """Whether a region can do that `copy_`, with which a graph changes its argument."""
        old, new = (each.meta["val"] for each in node.args[:2])
        with suppress(Unsupported):
            wanted, given = map(self.translation(self.ranges).like, (old, new))
            is_alike = (wanted.shape, wanted.dtype) == (given.shape, given.dtype) and old.device == new.device
            is_argument = node.args[0].op == "placeholder" and self.order(node.args[0]) is not None
            return is_alike and is_argument and old.device == self.device and 0 not in wanted.shape
        return False


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class Lowered(NamedTuple):
    """The inputs of its `steps` are the `frozen` operands, and then the region's.

    Each of the former is some layers' numbers, and the name of what it has of each of them in turn. `ports` has those
    inputs by their buffers, and then the parts of the tickets' weights.
    """

    ranges: Sizes
    steps: Steps
    layers: Mapping[int, tuple[int | Fold, Sizes]]  # by the place of its step: a layer, and its input's sizes
    tickets: Mapping[int, tuple[int, ...]]  # likewise: which of the region's name the rows of the step's constants
    frozen: list[tuple[tuple[int, ...], str]]
    results: list[Result]
    matches: list[Match]
    ports: dict[int, Port]


class Excerpt:
    """The first `lent` of its `inputs` stay where they are from call to call, or are written to.

    The first `fixed` of those are frozen copies, which never move.
    A call gives it the inputs, and then the `tickets`, which its program does not read. Empty tensors are no inputs.
    """

    def __init__(self, source: Source, nodes: list[Any], inputs: list[Any], outputs: list[Any]) -> None:
        self.source, self.outputs = source, outputs
        self.writes = [node for node in nodes if node.target is aten.copy_.default]
        self.nodes = [node for node in nodes if node.target is not aten.copy_.default]
        self.layers = [node.args[4] for node in nodes if node.target is LAYER]
        self.tickets = list(dict.fromkeys(filter(None, map(ticket_of, nodes))))
        inputs = [node for node in inputs if node not in self.tickets and not _is_empty(node)]
        lent = source.weights | {node.args[0] for node in self.writes}
        fixed = {node for node in source.copied.intersection(inputs) if source.order(node) is not None}
        self.inputs = sorted(inputs, key=lambda node: (node not in lent, node not in fixed))
        self.lent, self.fixed = len(lent.intersection(inputs)), len(fixed)
        self.written = [self.inputs.index(node.args[0]) for node in self.writes]
        self.input_orders, self.output_orders = ([*map(self._order, each)] for each in (self.inputs, outputs))
        # Dynamo guards the strides of arguments. Other tensors are made dense at each call, which most are already.
        self.unsure = [at for at, n in enumerate(self.inputs) if n.op != "placeholder" or source.order(n) is None]

    def _order(self, node: Any) -> Order:
        return self.source.order(node) or tuple(range(node.meta["val"].ndim))

    @cached_property
    def _live_norms(self) -> dict[int, LiveNorm]:
        """By layer: those that lie wholly within it."""
        inputs, inner = set(self.inputs), set(self.nodes).difference(self.outputs)
        return {
            number: norm
            for number in self.layers
            if (norm := self.source.folds[number].norm)
            and inputs.issuperset((norm.shift, *norm.statistics))
            and all(node in inner or (node.target is with_steps and node in self.outputs) for node in norm.bypassed)
        }

    def lowered(self, ranges: Sizes, gains: Sequence[float | None], apart: Container[Match] = ()) -> Lowered:
        translation, origins = self.source.translation(ranges, gains), dict[Node, Any]()
        graph, given = translation.graph, []
        for node, order in zip(self.inputs, self.input_orders, strict=True):
            value = translation.like(node.meta["val"])
            given.append(Value(tuple(value.shape[axis] for axis in order), value.dtype))
            translation.values[node] = permuted(graph, given[-1], inverse(order))
        norms = {} if _BATCH_NORMS in apart else self._live_norms
        bypassed = {node for norm in norms.values() for node in norm.bypassed}
        for node in self.nodes:
            count = len(graph.nodes)
            if node in bypassed:
                translation.values[node] = translation.of(node.args[0])
            else:
                translation.add(node)
            if node.target in (LAYER, CALL):
                origins |= {each: node for each in graph.nodes[count:] if each.op in PRODUCTS}
        for product, origin in origins.items():
            if norm := origin.target is LAYER and norms.get(origin.args[4]):
                product.settings |= {"batch_norm": True, "eps": norm.eps}
                for name, node in zip(("bias", *BATCH_NORM_INPUTS), (norm.shift, *norm.statistics), strict=True):
                    product.give(name, translation.of(node))
        frozen = {
            value: ((number,), name)
            for number in self.layers
            for name in ("w", "bias")
            if (value := getattr(translation.layers[number], name))
        }
        # Of the tickets' weights. A quantized one's may be stacked, and say which tickets their rows come from.
        parts: dict[Value, tuple[int, ...]] = dict.fromkeys(graph.inputs.values(), ())
        for product in (each for each in origins if each.given("scales")):
            own = filter(None, map(product.given, ("w", "scales", "zeros")))
            parts |= dict.fromkeys(own, (self.tickets.index(ticket_of(origins[product])),))
        ends = [*zip(self.outputs, self.output_orders, strict=True)]
        ends += [(node.args[1], self.input_orders[at]) for node, at in zip(self.writes, self.written, strict=True)]
        graph.outputs = [permuted(graph, translation.of(node), order) for node, order in ends]
        graph.drop_unused()
        replace_patterns(graph)
        if any(node.target is CALL for node in self.nodes):
            fuse_calls(graph, {each for each in origins if origins[each].target is CALL}, self.source.fuses_residuals)
        unchanging = ChainMap[Value, Any](frozen, dict.fromkeys(given[: self.fixed]))
        writes = [*zip(self.written, graph.outputs[len(self.outputs) :], strict=True)]
        written_to = {value: given[at] for at, value in writes}
        matches = join_products(graph, apart, partial(_stacked, frozen, parts), unchanging, written_to)
        done = {node.output: node.inputs[1] for node in graph.nodes if node.op == "cache"}
        writes = [(at, value) for at, value in writes if done.get(value) is not given[at]]
        graph.outputs[len(self.outputs) :] = [value for _, value in writes]
        matches += [_BATCH_NORMS] * bool(self._live_norms)
        readers = graph.readers()
        frozen = {value: names for value, names in frozen.items() if readers[value]}
        graph.inputs = {str(at): value for at, value in enumerate([*frozen, *given, *parts])}
        steps = lower_apart(graph)
        ports = {
            at: Port("", x.shape, x.dtype.replace("int4", "int8"))
            for at, x in zip(steps.inputs, graph.inputs.values(), strict=True)
        }
        del steps.inputs[len(steps.inputs) - len(parts) :]

        overwritten = {node.output: node.inputs[0] for node in graph.nodes if node.settings.get("overwrites")}
        for at, value in reversed(writes):
            _write_back(steps, steps.inputs[len(frozen) + at], value, overwritten.get(value) is given[at])
        steps = launched_together(steps)
        places = (at for at, step in enumerate(steps.steps) if step.task.op in PRODUCTS)
        layers, tickets = {}, {}
        for at, product in zip(places, (node for node in graph.nodes if node.op in PRODUCTS), strict=True):
            if (origin := origins.get(product)) and (layer := self._layer(product, origin)) is not None:
                layers[at] = layer, sizes_of(product)
            if origin and (ticket := ticket_of(origin)):
                tickets[at] = parts.get(product.given("scales")) or (self.tickets.index(ticket),)
        results = []
        for node, order, value in zip(self.outputs, self.output_orders, graph.outputs, strict=False):
            shape, strides = (tuple(n[a] for a in inverse(order)) for n in (value.shape, dense_strides(value.shape)))
            results.append(Result(shape, strides, node.meta["val"].dtype))
        return Lowered(ranges, steps, layers, tickets, list(frozen.values()), results, matches, ports)

    def _is_joined(self, product: Node, number: int) -> bool:
        is_wider = product.inputs[1].shape != self.source.folds[number].product.inputs[1].shape
        return is_wider or any(map(product.given, JOINED_INPUTS))

    def _layer(self, product: Node, origin: Any) -> int | Fold | None:
        """Its number, or a fold of its own if only this graph has that product."""
        if origin.target is CALL:
            bounds = origin.meta.get("bounds")
            return None if bounds is None else Fold(product, Operands(), [], self.source.device, bounds, False)
        number: int = origin.args[4]
        if not product.given("out_scale") and not self._is_joined(product, number):
            return number
        fold = self.source.folds[number]
        settings = product.settings | {"weight": "constant" if fold.product.inputs[1].data else None}
        return fold._replace(product=replace(product, settings=settings))


def _is_empty(node: Any) -> bool:
    return any(isinstance(length, int) and not length for length in node.meta["val"].shape)


def _stacked(frozen: dict[Value, Any], parts: dict[Value, Any], values: tuple[Value, ...], dtype: str) -> Value | None:
    """Of frozen operands or of quantized weights' parts, which it joins. Live ones would be copied at every call."""
    whole = Value((sum(each.shape[0] for each in values), *values[0].shape[1:]), dtype)
    if all(each in frozen for each in values):
        frozen[whole] = tuple(number for each in values for number in frozen[each][0]), frozen[values[0]][1]
    elif all(map(parts.get, values)):
        parts[whole] = tuple(ticket for each in values for ticket in parts[each])
    return whole if whole in frozen or whole in parts else None


def _write_back(steps: Steps, target: int, value: Value, overwrites: bool) -> None:
    """Moves the last output to an input's memory. Its own step puts it there, unless the old one is still needed."""
    result, order = steps.outputs.pop(), in_order(value)
    last_reader = next((step for step in reversed(steps.steps) if target in step.inputs), None)
    if overwrites and last_reader and last_reader.outputs == (result,) and target not in last_reader.inputs[1:]:
        for at, step in enumerate(steps.steps):
            inputs, outputs = (tuple(target if n == result else n for n in own) for own in (step.inputs, step.outputs))
            steps.steps[at] = step._replace(inputs=inputs, outputs=outputs)
    elif not varies(value.size) and value.size <= _FEW:  # as such, the counters of all layers' caches are one launch
        source = tensor("x0", (value.size,), value.dtype)
        task = task_of("net.compute", keys_of([source], compute("out", source.shape, value.dtype, source.__getitem__)))
        steps.steps.append(Step(task, (result,), (target,)))
    else:
        task, sizes = placed_task(*Pending.stored(result, value.shape, value.dtype, order).workload(order))
        steps.steps.append(Step(task, (result,), (target,), tuple(sizes.items())))
