"""Puts our layers in an ATen graph, in place of the nodes that fusion gave them.

A layer's result is channels-last, whatever PyTorch had planned. Most operators take any strides and pass them on.
The few that do not, and the caller, get the strides that they were traced with.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autotune.language.tail import PRODUCTS
from autotune.networks.graph import Node, Value
from autotune.networks.products import channels_last
from autotune.networks.torch.layers import Placed, geometry
from autotune.networks.torch.reader import RESHAPES, GraphReading, aten

_NEEDS_STRIDES = (
    "as_strided",
    "view_as",
    "view.dtype",
    "_scaled_dot_product",
    "_flash",
    "_efficient",
    "resize",
    "sym_stride",
)


def replace_products(module: Any, reading: GraphReading) -> list[Placed]:
    """Returns the products, in the order of their numbers in the graph."""
    graph = module.graph
    products = [node for node in reading.graph.nodes if node.op in PRODUCTS]
    made = []
    for number, product in enumerate(products):
        end = reading.nodes[product.output]
        with graph.inserting_before(end):
            result = _layer(graph, number, product, reading)
        result.meta["val"], reading.nodes[product.output] = end.meta["val"], result
        end.replace_all_uses_with(result)
        made.append(result)
    graph.eliminate_dead_code()
    _restore_strides(graph, made)
    for node in graph.nodes:
        node.target = aten.reshape.default if node.target in RESHAPES else node.target
    module.recompile()
    return [Placed(product, node.meta["val"].device) for product, node in zip(products, made, strict=True)]


def _turned(graph: Any, node: Any, order: Sequence[int]) -> Any:
    return graph.call_function(aten.permute.default, (node, list(order)))


def _layer(graph: Any, number: int, product: Node, reading: GraphReading) -> Any:
    order, source = channels_last(len(product.output.shape)), reading.sources[id(product)]

    def dense(value: Value | None) -> Any:
        if value is None:
            return None
        node = reading.nodes[value]
        is_image = product.op == "conv2d" and len(value.shape) > 1
        return graph.call_function(aten.contiguous.default, (_turned(graph, node, order) if is_image else node,))

    x, w, bias, residual = product.inputs
    weights = [None if each is None or each.data else dense(each) for each in (w, bias)]
    arguments = (dense(x), *weights, dense(residual), number, geometry(product))
    result = graph.call_function(torch.ops.autotune.layer.default, arguments)
    if product.op == "conv2d":
        return _turned(graph, result, np.argsort(order).tolist())
    if len(product.output.shape) == 2 and product.output.shape[0] == x.shape[0]:
        return result
    view = next(each for each in source.users if each.target in RESHAPES)
    return graph.call_function(aten.view.default, (result, view.args[1]))


def _needs_strides(node: Any) -> bool:
    if node.op != "call_function":
        return node.op == "output"
    if not isinstance(node.target, torch._ops.OpOverload):
        return isinstance(node.target, torch._ops.HigherOrderOperator)
    space, _, name = str(node.target).partition(".")
    return name.startswith(_NEEDS_STRIDES) if space == "aten" else space != "autotune"


def _base(node: Any, made: Sequence[Any]) -> Any:
    """The tensor that it is a view of. Views of that are then as traced, and still share its memory."""
    while node not in made:
        maker = node.args[0] if node.target is operator.getitem else node
        if not getattr(maker.target, "is_view", False) and maker.target not in RESHAPES:
            break
        node = maker.args[0]
    return node


def _restore_strides(graph: Any, made: list[Any]) -> None:
    affected = set(made)
    for node in graph.nodes:
        affected.update([node] if affected.intersection(node.all_input_nodes) else ())
    needed = (each for node in graph.nodes if _needs_strides(node) for each in node.all_input_nodes)
    for base in dict.fromkeys([_base(each, made) for each in needed if each in affected]):
        traced = base.meta.get("val")
        if isinstance(traced, torch.Tensor) and traced.layout == torch.strided and traced.ndim > 1:
            users, order = list(base.users), traced.dim_order()
            with graph.inserting_before(base.next):
                laid_out = graph.call_function(aten.contiguous.default, (_turned(graph, base, order),))
                restored = _turned(graph, laid_out, np.argsort(order).tolist())
            for user in users:
                user.replace_input_with(base, restored)
