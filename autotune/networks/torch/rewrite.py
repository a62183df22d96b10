"""Puts our layers in an ATen graph, in place of the nodes that fusion gave them.

A layer's result is channels-last, whatever PyTorch had planned. Most operators take any strides and pass them on.
The few that do not, and the caller, get the strides that they were traced with.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autotune.networks.products import channels_last
from autotune.networks.torch.bounds import geometry
from autotune.networks.torch.folding import with_gain, with_steps
from autotune.networks.torch.folds import Fold
from autotune.networks.torch.reader import RESHAPES, GraphReading, aten
from autotune.networks.torch.weights import Operands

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


def replace_products(module: Any, reading: GraphReading, folds: list[Fold], is_frozen: bool) -> None:
    """A layer's number in the graph is its place among the folds."""
    graph, made = module.graph, []
    for number, fold in enumerate(folds):
        product, end = fold.product, reading.nodes[fold.product.output]
        with graph.inserting_before(end):
            result = _layer(graph, number, fold, Operands() if is_frozen else fold.operands, reading)
        result.meta["val"], reading.nodes[product.output] = end.meta["val"], result
        end.replace_all_uses_with(result)
        made.append(result)
    graph.eliminate_dead_code()
    _restore_strides(graph, made)
    for node in graph.nodes:
        node.target = aten.reshape.default if node.target in RESHAPES else node.target
    module.recompile()


def _permuted(graph: Any, node: Any, order: Sequence[int]) -> Any:
    return node if list(order) == sorted(order) else graph.call_function(aten.permute.default, (node, list(order)))


def _layer(graph: Any, number: int, fold: Fold, live: Operands, reading: GraphReading) -> Any:
    product = fold.product
    order, source = channels_last(len(product.output.shape)), reading.sources[product].node

    def dense(node: Any) -> Any:
        permuted = _permuted(graph, node, order) if product.op == "conv2d" else node
        return graph.call_function(aten.contiguous.default, (permuted,))

    def folding(function: Any, *arguments: Any) -> Any:
        node = graph.call_function(function, arguments)
        if fold.norm:
            fold.norm.bypassed.append(node)
        return node

    x = product.inputs[0]
    given, w, bias, residual = (reading.nodes.get(each) for each in product.inputs)
    arguments = (
        dense(folding(with_gain, given, live.gain) if live.gain else given),
        live.w if fold.operands.w else dense(w),
        live.bias if fold.operands.bias else bias,
        residual and dense(residual),
    )
    result = graph.call_function(torch.ops.autotune.layer.default, (*arguments, number, geometry(product)))
    if fold.after:
        result = folding(with_steps, result, fold.after)
    if product.op == "conv2d":
        return _permuted(graph, result, np.argsort(order).tolist())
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
                laid_out = graph.call_function(aten.contiguous.default, (_permuted(graph, base, order),))
                restored = _permuted(graph, laid_out, np.argsort(order).tolist())
            for user in users:
                user.replace_input_with(base, restored)
