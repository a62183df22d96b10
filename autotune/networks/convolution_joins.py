"""Joins a convolution with the 1x1 convolution after it, and a stem with the copy that would turn its image to NHWC."""

from collections.abc import Callable, Sequence
from typing import Any

from autotune.networks.graph import Graph, Node
from autotune.networks.products import conv_keys, has_fixed_floats
from autotune.operators.formula import spell
from autotune.operators.network.conv_pair import suits_chained_products
from autotune.spec.sizes import highest

CONVOLUTION_JOINS = PAIR, STEM = "convolution and pointwise", "stem"

_POINTWISE = {"kernel": (1, 1), "stride": (1, 1), "pad": (0, 0, 0, 0), "groups": 1}
_NARROW = 128  # hidden channels; with more, a block has registers for too few pixels to repay loading all the weights
_STEM_CHANNELS = range(2, 8)  # one needs no turning, and more can be read in vectors once they are turned
_MANY_PIXELS = 1024  # below them, the copy costs too little to be worth a search


def join_convolutions(graph: Graph, layers: Sequence[Node], wants: Callable[[str, Sequence[Node]], bool]) -> None:
    """In place, among those convolutions of floats."""
    makers = {layer.output: layer for layer in layers if has_fixed_floats(layer)}
    readers = graph.readers()
    for second in makers.values():
        hidden = second.inputs[0]
        is_private = readers[hidden] == {second} and hidden not in (*graph.outputs, *second.inputs[1:])
        if not (first := makers.get(hidden)) or first.op != "conv2d" or first.inputs[3] or not is_private:
            continue
        keys = _keys(first) | {"hidden": hidden.shape[1], "co": second.output.shape[1], "inner": spell(first.formula)}
        if _POINTWISE.items() <= _keys(second).items() and _stays_on_chip(keys) and wants(PAIR, [first, second]):
            second.inputs = [*first.inputs[:2], second.inputs[1], first.inputs[2], *second.inputs[2:4]]
            second.op, second.settings = "joined_convolution", {"workload": "net.conv_pair", "keys": keys}
    graph.drop_unused()
    for layer in (each for each in graph.nodes if each.op == "conv2d" and each.output in makers):
        keys, image = _keys(layer), layer.inputs[0]
        is_narrow = keys.pop("groups") == 1 and keys["ci"] in _STEM_CHANNELS
        is_large = highest(image.size) >= _MANY_PIXELS * keys["ci"]
        if image in graph.inputs.values() and is_narrow and is_large and wants(STEM, [layer]):
            keys["weight"] = "constant"
            layer.op, layer.settings = "joined_convolution", {"workload": "net.stem", "keys": keys}


def _keys(layer: Node) -> dict[str, Any]:
    return conv_keys(layer.inputs[0].shape, layer.inputs[1].shape) | layer.settings | {"dtype": layer.output.dtype}


def _stays_on_chip(keys: dict[str, Any]) -> bool:
    """Two 1x1 convolutions are an MLP, which has its own join."""
    is_depthwise = keys["groups"] == keys["ci"] == keys["hidden"] > 1
    return is_depthwise or (keys["kernel"] != (1, 1) and keys["hidden"] <= _NARROW and suits_chained_products(keys))
