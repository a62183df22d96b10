"""Turns a fused graph into tasks on named buffers.

Views and element-wise nodes cost nothing until something needs their result in memory. Products ask for NHWC, and
every other node keeps the order of its input, so activations stay NHWC from the first convolution to the outputs.
"""

import itertools
import math
from typing import Any

from autotune.execute.link import Steps
from autotune.language.expr import Axis, Expr, as_expr, compute, converted, tensor
from autotune.networks.conversions import with_definitions
from autotune.networks.fusion import inlined, is_costly_to_broadcast, is_shared
from autotune.networks.graph import Graph, Node, Readable, Value
from autotune.networks.inlining import with_inlining
from autotune.networks.products import channels_last, image_keys, input_types, product_keys
from autotune.networks.storage import Order, Pending, Storage, in_order
from autotune.networks.together import launched_together
from autotune.networks.user_tasks import UserTasks
from autotune.operators.attention import MASK_AXES
from autotune.operators.formula import spell
from autotune.operators.network.compute import keys_of
from autotune.operators.network.rearrange import MOST_PARTS
from autotune.operators.products import CONVOLUTIONS, PRODUCTS
from autotune.spec.dtypes import ELEMENT_TYPES, FLOATS
from autotune.spec.errors import WorkloadError


def lower(graph: Graph) -> Steps:
    return launched_together(lower_apart(graph))


def lower_apart(graph: Graph) -> Steps:
    """For a caller that still moves results to other buffers, which decides what may be launched together."""
    graph = with_inlining(with_definitions(graph))
    lowering, made_by_others = _Lowering(graph), {node.output for node in graph.nodes if node.op == "opaque"}
    lowering.steps.inputs = [lowering.new(value) for value in graph.inputs.values() if 0 not in value.shape]
    for node in graph.nodes:
        lowering.add(node)
    for value in graph.outputs:
        if value.dtype in ELEMENT_TYPES and 0 not in value.shape and value not in made_by_others:
            lowering.add_output(value)
    return lowering.steps


class _Lowering(Storage):
    """It has a method for each op of the graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._outputs, self._readers = set(graph.outputs), graph.readers()
        self._task = UserTasks(self).add

    def add(self, node: Node) -> None:
        try:
            (self._product if node.op in PRODUCTS else getattr(self, f"_{node.op}"))(node)
        except WorkloadError as error:
            raise WorkloadError(f"{node.label}: {error}") from None

    def _order(self, node: Node) -> Order:
        """Its main input's. A node that makes an output of the model permutes its inputs instead, which are smaller."""
        main = next((each for each in node.inputs if not each.data), None)
        is_last = node.output in self._outputs and node.op != "reduce"
        return in_order(node.output) if is_last or not main else self.pending[main].order()

    def _keep(self, value: Value, pending: Pending) -> None:
        must_store = is_shared(value, self._readers[value], value in self._outputs)
        self.pending[value] = self.as_view(pending) if must_store else pending

    def _opaque(self, node: Node) -> None:
        """Only when tasks are listed: such a model does not load."""
        self.new(node.output, channels_last(4) if len(node.output.shape) == 4 else None)

    def _view(self, node: Node) -> None:
        pending, rearrange = self.operand(node.inputs[0], node.output.dtype), node.settings["rearrange"]
        moved = pending.rearranged(rearrange)
        if not moved or (moved.steps_back_by_a_size and not moved.is_view):
            moved = self.store(pending, in_order(node.inputs[0])).rearranged(rearrange)
        assert moved is not None
        self._keep(node.output, self.store(moved, moved.order()) if moved.steps_back_by_a_size else moved)

    def _elementwise(self, node: Node) -> None:
        shape, source = node.output.shape, next(each.dtype for each in node.inputs if not each.data)
        inputs = {each: self.operand(each, source) for each in node.inputs if each.number is None}
        for value, pending in inputs.items():
            if pending.is_cast or is_costly_to_broadcast(value, pending.formula, node):
                inputs[value] = self.as_view(pending)
        fused = inlined(node, {value: each.broadcast(shape) for value, each in inputs.items()})
        fused = fused or inlined(node, {value: self.as_view(each).broadcast(shape) for value, each in inputs.items()})
        assert fused is not None
        is_cast = node.output.dtype != source and not node.settings.get("is_exact")  # float32 rounds nothing
        self._keep(node.output, Pending(fused.formula, fused.operands, node.output.stored_as, is_cast))

    def _product(self, node: Node) -> None:
        (x, w), dtype, rank = node.inputs[:2], node.output.stored_as, len(node.output.shape)
        order = channels_last(rank) if node.op in CONVOLUTIONS else in_order(node.output)
        if node.op == "dense" and not x.data and "rotary" not in node.settings:
            order = self._order_of_rows(x)
        ordered = ("x", "residual", "x_scale", "x_zero", "residual_moments", *["w"] * (node.op in CONVOLUTIONS))
        buffers = []
        for name, own in input_types(node, dtype).items():
            value = node.given(name)
            is_ordered = name in ordered and len(value.shape) == rank
            buffers.append(self.in_memory(value, order if is_ordered else in_order(value), own))
        outputs = [node.output, *(each.output for each in self._readers[node.output] if each.op == "moments")]
        caches = buffers[-2:] if "rotary" in node.settings else []  # which it writes in place
        results = [self.new(each, order) for each in outputs] + caches
        self.emit(node.op, product_keys(node, x.shape, w.shape, dtype), buffers, *results)

    def _cache(self, node: Node) -> None:
        self.pending[node.output] = self.pending[node.inputs[1]]

    def _moments(self, node: Node) -> None:
        """`_product` has written them."""

    def _order_of_rows(self, x: Value) -> Order:
        """A dense layer's may lie in any order."""
        last = len(x.shape) - 1
        return (*(axis for axis in self.pending[x].order() if axis != last), last)

    def _mlp(self, node: Node) -> None:
        (x, first, second, *biases, residual), output = node.inputs, node.output
        if node.settings["is_pointwise"]:
            x_order = order = channels_last(len(x.shape))
        elif x.shape[:-1] == output.shape[:-1]:
            x_order = order = self._order_of_rows(x)
        else:  # the rows were reshaped between the layers
            x_order, order = in_order(x), in_order(output)
        given = [(x, x_order), (first, in_order(first)), (second, (1, 0, *in_order(second)[2:]))]
        given += [(each, order if each is residual else in_order(each)) for each in (*biases, residual) if each]
        keys = {"m": math.prod(x.shape[axis] for axis in x_order[:-1]), "k": first.shape[1], "hidden": first.shape[0]}
        keys |= {"n": second.shape[0], "dtype": output.dtype}
        keys |= {"inner": spell(node.settings["inner"]), "epilogue": spell(node.formula)}
        buffers = [self.in_memory(value, own, output.dtype) for value, own in given]
        self.emit("net.mlp", keys, buffers, self.new(output, order))

    def _joined_convolution(self, node: Node) -> None:
        output, workload, keys = node.output, node.settings["workload"], node.settings["keys"]
        given, last = list(filter(None, node.inputs)), channels_last(len(output.shape))
        orders = [last if len(each.shape) == len(last) else in_order(each) for each in given]
        orders[0] = in_order(given[0]) if workload == "net.stem" else last
        buffers = [self.in_memory(value, order, output.dtype) for value, order in zip(given, orders, strict=True)]
        self.emit(workload, keys | {"epilogue": spell(node.formula)}, buffers, self.new(output, last))

    def _quantize_rows(self, node: Node) -> None:
        (x, weight, bias), output = node.inputs, node.output
        keys = {"m": math.prod(x.shape[:-1]), "k": x.shape[-1], "dtype": output.dtype, "input_dtype": x.stored_as}
        keys |= {"weight": bool(weight), "bias": bool(bias)} | node.settings
        buffers = [self.in_memory(each, in_order(each), x.stored_as) for each in node.inputs if each]
        scales = [self.new(each.output) for each in self._readers[output] if each.op == "row_scales"]
        self.emit("quantize", keys, buffers, self.new(output), *scales or [self.buffer()])

    def _row_scales(self, node: Node) -> None:
        """`_quantize_rows` has written them."""

    def _compute(self, node: Node) -> None:
        """Inputs are read in the order that they lie in. So is the result written, if its rank is the first one's."""
        output, readables, buffers = node.output, [], []
        for number, value in enumerate(node.inputs):
            order = in_order(value) if value.data else self.pending[value].order()
            dtype = "float32" if value.stored_as == "float64" else value.stored_as
            buffers.append(self.in_memory(value, order, dtype))
            shape = [value.shape[axis] for axis in order] or [1]
            readables.append(Readable(tensor(f"x{number}", shape, dtype), order))
        main = next((each for each in node.inputs if not each.data), None)
        order = self._order(node) if main and len(main.shape) == len(output.shape) else in_order(output)
        if output.dtype not in FLOATS and any(
            n.op == "conv2d" and n.inputs[0] is output for n in self._readers[output]
        ):
            order = channels_last(len(output.shape))  # or the codes would be copied

        def element(*axes: Axis) -> Expr:
            value = as_expr(node.settings["element"](*readables, *(axes[order.index(n)] for n in range(len(order)))))
            return value if output.stored_as in FLOATS else converted(value, output.stored_as)

        result = compute("out", [output.shape[axis] for axis in order] or [1], output.stored_as, element)
        self.emit("net.compute", keys_of([each.tensor for each in readables], result), buffers, self.new(output, order))

    def _attention(self, node: Node) -> None:
        (q, k, v, *masks), output = node.inputs, node.output
        dtype, (batch, heads, queries, d), (_, kv_heads, count, _) = output.stored_as, q.shape, k.shape
        keys = {"b": batch, "heads": heads, "kv_heads": kv_heads, "q": queries, "kv": count, "d": d, "dtype": dtype}
        views = {name: self.in_rows(each, dtype) for name, each in zip("qkv", (q, k, v), strict=True)}
        for mask in masks:
            keys["mask"] = "float32" if mask.stored_as == "float64" else mask.stored_as
            keys["mask_axes"] = "".join(own for own, n in zip(MASK_AXES, mask.shape, strict=True) if n != 1) or "none"
        buffers = [self.in_memory(mask, in_order(mask), keys["mask"]) for mask in masks]
        orders = ((*rows, 3) for rows in itertools.permutations(range(3)))
        self.new(output, next((order for order in orders if self._ends_dense(output, order)), None))
        views["out"] = self.pending[output].operands[0]
        self.emit_on_views("attention", keys | node.settings, views, *buffers)

    def _ends_dense(self, value: Value, order: Order) -> bool:
        """Whether the views that follow it need no copy, if it is stored in that order."""
        pending: Pending | None = Pending.stored(0, value.shape, value.dtype, order)
        while pending and [each.op for each in self._readers[value]] == ["view"] and value not in self._outputs:
            [reader] = self._readers[value]
            pending, value = pending.rearranged(reader.settings["rearrange"]), reader.output
        return pending == Pending.stored(0, value.shape, value.dtype, in_order(value))

    def _one_task(self, node: Node, order: Order, **keys: Any) -> None:
        dtype = node.output.stored_as
        buffer = self.in_memory(node.inputs[0], order, keys.get("source", dtype))
        self.emit(f"net.{node.op}", keys | {"dtype": dtype}, [buffer], self.new(node.output, order))

    def _pool(self, node: Node) -> None:
        self._one_task(node, channels_last(len(node.output.shape)), **image_keys(node.inputs[0].shape), **node.settings)

    def _by_axis(self, node: Node, **keys: Any) -> None:
        """For an operator whose tuples all have an entry for each axis."""
        order, keys = self._order(node), {"shape": node.inputs[0].shape} | keys
        permuted = {name: [v[axis] for axis in order] if isinstance(v, tuple) else v for name, v in keys.items()}
        self._one_task(node, order, **permuted)

    def _pad(self, node: Node) -> None:
        self._by_axis(node, **node.settings)

    def _resize(self, node: Node) -> None:
        self._by_axis(node, size=node.output.shape, **node.settings)

    def _reduce(self, node: Node) -> None:
        """Its output keeps the reduced axes, with a length of one."""
        axes = [self._order(node).index(axis) for axis in node.settings["axes"]]
        self._by_axis(node, **node.settings | {"axes": axes, "source": node.inputs[0].stored_as})

    def _concat(self, node: Node) -> None:
        order, dtype, shape = self._order(node), node.output.stored_as, node.output.shape
        place = order.index(node.settings["axis"])
        rows, inner = (math.prod(shape[axis] for axis in axes) for axes in (order[:place], order[place + 1 :]))
        parts = [(self.in_memory(each, order, dtype), each.shape[order[place]] * inner) for each in node.inputs]
        while parts:
            (buffers, widths), parts = zip(*parts[:MOST_PARTS], strict=True), parts[MOST_PARTS:]
            output = self.buffer() if parts else self.new(node.output, order)
            self.emit("net.concat", {"rows": rows, "parts": widths, "dtype": dtype}, buffers, output)
            parts = parts and [(output, sum(widths)), *parts]
