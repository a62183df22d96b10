"""Fuses what a model's own calls of `ops` add to a region, once that is one graph."""

from collections.abc import Container

from autotune.networks.fusion import extend_epilogues
from autotune.networks.graph import Graph, Node, Value
from autotune.networks.storage import Pending, in_order


def fuse_calls(graph: Graph, called: Container[Node], residuals: bool) -> None:
    """Other products than the `called` ones have their epilogues, and only take a `quantize`."""
    extend_epilogues(graph, called, residuals)
    makers, readers = {node.output: node for node in graph.nodes}, graph.readers()

    def private_maker(value: Value) -> Node | None:
        maker = makers.get(value) if len(readers[value]) == 1 and value not in graph.outputs else None
        return private_maker(maker.inputs[0]) if maker and _keeps_rows(maker) else maker

    for node in graph.nodes:
        if node.op == "quantize_rows" and (maker := private_maker(node.inputs[0])):
            _take_norm(node, maker)
    graph.drop_unused()


def _keeps_rows(node: Node) -> bool:
    """Whether it only reshapes the leading axes."""
    if node.op != "view" or node.inputs[0].data or node.inputs[0].shape[-1:] != node.output.shape[-1:]:
        return False
    before, after = (Pending.stored(0, each.shape, "", in_order(each)) for each in (node.inputs[0], node.output))
    return node.inputs[0].size == node.output.size and before.rearranged(node.settings["rearrange"]) == after


def _take_norm(quantize: Node, maker: Node) -> None:
    if not (norm := maker.settings.get("norm")):
        return
    x, terms = maker.inputs[0], maker.inputs[1:]
    is_by_column = all(each.size == x.shape[-1] and each.shape[-1:] == x.shape[-1:] for each in terms)
    if norm.axes == (len(x.shape) - 1,) and is_by_column and all(each.dtype == x.dtype for each in terms):
        quantize.inputs = [x, norm.scale, norm.shift]
        quantize.settings |= {"norm": "layer" if norm.centred else "rms", "eps": norm.epsilon}
