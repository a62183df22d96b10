"""Turns a fused graph into tasks on named buffers.

Views and element-wise nodes cost nothing until something needs their result in memory. Products ask for NHWC, and
every other node keeps the order of its input, so activations stay NHWC from the first convolution to the outputs.
"""

import math
from typing import Any

from autotune.language.network.formula import LONGEST, OPERANDS, composed, is_cheap
from autotune.language.network.rearrange import MOST_PARTS
from autotune.language.tail import PRODUCTS
from autotune.language.task import task_of
from autotune.networks.graph import Graph, Node, Value
from autotune.networks.pending import Order, Pending, View
from autotune.networks.products import channels_last, product_task
from autotune.networks.storage import Steps, Storage, in_order
from autotune.spec.dtypes import FLOATS
from autotune.spec.errors import WorkloadError


def lower(graph: Graph) -> Steps:
    lowering, made_by_others = _Lowering(graph), {node.output for node in graph.nodes if node.op == "opaque"}
    lowering.steps.inputs = [lowering.new(value) for value in graph.inputs.values()]
    for node in graph.nodes:
        lowering.add(node)
    for value in graph.outputs:
        if value.dtype in FLOATS and 0 not in value.shape and value not in made_by_others:
            lowering.add_output(value)
    return lowering.steps


class _Lowering(Storage):
    """It has a method for each op of the graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self._readers = graph, graph.readers()

    def add(self, node: Node) -> None:
        try:
            (self._product if node.op in PRODUCTS else getattr(self, f"_{node.op}"))(node)
        except WorkloadError as error:
            raise WorkloadError(f"{node.label}: {error}") from None

    def _order(self, node: Node) -> Order:
        """Its main input's. A node that makes an output of the model turns its inputs instead, which are smaller."""
        main = next((each for each in node.inputs if not each.data), None)
        is_last = node.output in self._graph.outputs and node.op != "reduce"
        return in_order(node.output) if is_last or not main else self.pending[main].order()

    def _keep(self, value: Value, pending: Pending) -> None:
        """What several nodes read is computed once, unless each takes a part, as in a split."""
        size, readers = math.prod(value.shape), self._readers.get(value, [])
        read = sum(min(size, math.prod(each.output.shape)) if each.op == "view" else size for each in readers)
        is_shared = read + size * (value in self._graph.outputs) > size and not pending.is_view
        self.pending[value] = self.store(pending, pending.order()) if is_shared else pending

    def _opaque(self, node: Node) -> None:
        """Only when tasks are listed: such a model does not load."""
        self.new(node.output, channels_last(4) if len(node.output.shape) == 4 else None)

    def _view(self, node: Node) -> None:
        pending, rearrange = self.pending[node.inputs[0]], node.settings["rearrange"]
        moved = pending.rearranged(rearrange) or self.store(pending, in_order(node.inputs[0])).rearranged(rearrange)
        assert moved is not None
        self._keep(node.output, moved)

    def _elementwise(self, node: Node) -> None:
        shape, size = node.output.shape, math.prod(node.output.shape)
        source = next(each.dtype for each in node.inputs if not each.data)
        operands = {each: self.operand(each, source) for each in node.inputs if each.number is None}
        for value, pending in operands.items():
            is_repeated = math.prod(value.shape) < size and not is_cheap(pending.formula)
            if not pending.is_view and (is_repeated or pending.views[0].dtype != source):
                operands[value] = self.store(pending, pending.order())
        if not (result := self._joined(node, operands, shape)):
            stored = {
                value: each if each.is_view else self.store(each, each.order()) for value, each in operands.items()
            }
            result = self._joined(node, stored, shape)
        assert result is not None
        self._keep(node.output, result)

    def _joined(self, node: Node, operands: dict[Value, Pending], shape: tuple[int, ...]) -> Pending | None:
        """The node with its operands' formulas inside its own, unless that is more than one kernel takes."""
        views: dict[View, int] = {}
        formulas = []
        for value in node.inputs:
            own = [view.broadcast(shape) for view in operands[value].views] if value in operands else []
            positions = [views.setdefault(view, len(views)) for view in own]
            if len(views) > len(OPERANDS):
                return None
            renamed = [(OPERANDS[position],) for position in positions]
            formulas.append(composed(operands[value].formula, renamed) if own else (value.number,))
        formula = composed(node.settings["formula"], formulas)
        return Pending(formula, tuple(views), node.output.dtype) if len(formula) <= LONGEST else None

    def _product(self, node: Node) -> None:
        (x, w, bias, residual), dtype, rank = node.inputs, node.output.dtype, len(node.output.shape)
        order = channels_last(rank) if node.op == "conv2d" else in_order(node.output)
        if node.op == "dense" and not x.data:  # its rows may lie in any order
            order = (*(axis for axis in self.pending[x].order() if axis != rank - 1), rank - 1)
        orders = (order, order if node.op == "conv2d" else in_order(w), (0,), order)
        given = [(each, own) for each, own in zip((x, w, bias, residual), orders, strict=True) if each]
        buffers = [self.in_memory(each, own, dtype) for each, own in given]
        self.emit(product_task(node, x.shape, w.shape, dtype), buffers, self.new(node.output, order))

    def _one_task(self, node: Node, order: Order, **keys: Any) -> None:
        dtype = node.output.dtype
        buffer = self.in_memory(node.inputs[0], order, dtype)
        self.emit(task_of(f"net.{node.op}", keys | {"dtype": dtype}), [buffer], self.new(node.output, order))

    def _pool(self, node: Node) -> None:
        n, c, *sides = node.inputs[0].shape
        h, w = (1, *sides)[-2:]
        self._one_task(node, channels_last(2 + len(sides)), n=n, h=h, w=w, c=c, **node.settings)

    def _by_axis(self, node: Node, **keys: Any) -> None:
        """For an operator whose tuples all have an entry for each axis."""
        order, keys = self._order(node), {"shape": node.inputs[0].shape} | keys
        turned = {name: [v[axis] for axis in order] if isinstance(v, tuple) else v for name, v in keys.items()}
        self._one_task(node, order, **turned)

    def _pad(self, node: Node) -> None:
        self._by_axis(node, **node.settings)

    def _resize(self, node: Node) -> None:
        self._by_axis(node, size=node.output.shape, **node.settings)

    def _reduce(self, node: Node) -> None:
        """Its output keeps the reduced axes, with a length of one."""
        axes = [self._order(node).index(axis) for axis in node.settings["axes"]]
        self._by_axis(node, **node.settings | {"axes": axes})

    def _concat(self, node: Node) -> None:
        order, dtype, shape = self._order(node), node.output.dtype, node.output.shape
        rows = math.prod(shape[axis] for axis in order[: order.index(node.settings["axis"])])
        parts = [(self.in_memory(each, order, dtype), math.prod(each.shape) // rows) for each in node.inputs]
        while parts:
            (buffers, widths), parts = zip(*parts[:MOST_PARTS], strict=True), parts[MOST_PARTS:]
            output = self.buffer() if parts else self.new(node.output, order)
            self.emit(task_of("net.concat", {"rows": rows, "parts": widths, "dtype": dtype}), buffers, output)
            parts = parts and [(output, sum(widths)), *parts]
