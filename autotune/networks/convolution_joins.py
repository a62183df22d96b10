"""Joins a convolution with the 1x1 convolution after it or beside it, and with a copy that would make its image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autotune.language.elementwise import A, B, C, op_on
from autotune.language.expr import Call, substitute
from autotune.networks.graph import Graph, Node, Value
from autotune.networks.products import conv_keys, is_affine
from autotune.operators.formula import spell
from autotune.operators.network.conv_pair import suits_chained_products
from autotune.operators.network.conv_sum import suits_one_product
from autotune.spec.sizes import highest, variables

CONVOLUTION_JOINS = SUM, CONCAT, PAIR, STEM = "shortcut", "concatenation", "convolution and pointwise", "stem"

_UNSTRIDED = {"stride": (1, 1)}.items()
_POINTWISE = {"kernel": (1, 1), "pad": (0, 0, 0, 0), "groups": 1}.items()
_NARROW = 128  # hidden channels; with more, a block has registers for too few pixels to repay loading all the weights
_STEM_CHANNELS = range(2, 8)  # one needs no turning, and more can be read in vectors once they are turned
_MANY_PIXELS = 1024  # below them, the copy costs too little to be worth a search


class ConvolutionJoiner:
    """In place, among those `layers` of floats with fixed weights."""

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Node],
        wants: Callable[[str, Sequence[Node]], bool],
        private_maker: Callable[[Value], Node | None],
    ) -> None:
        self._graph, self._wants, self._private_maker = graph, wants, private_maker
        self._free = dict.fromkeys(layers)

    def join(self) -> None:
        for join in (self._shortcut, self._concatenation, self._pair, self._stem):
            for layer in list(self._free):
                if layer in self._free:
                    join(layer)
        self._graph.drop_unused()

    def _maker(self, layer: Node, place: int) -> Node | None:
        """Of an input that it reads once, and nothing else reads."""
        value = layer.inputs[place]
        maker = self._private_maker(value) if value and layer.inputs.count(value) == 1 else None
        return maker if maker and maker.output.shape == value.shape else None

    def _become(self, layers: Sequence[Node], workload: str, keys: dict[str, Any], inputs: list[Any]) -> None:
        """The first takes the place of all."""
        whole = layers[0]
        whole.op, whole.settings, whole.inputs = "joined_convolution", {"workload": workload, "keys": keys}, inputs
        for layer in layers:
            del self._free[layer]

    def _shortcut(self, layer: Node) -> None:
        other = self._maker(layer, 3)
        sums = [node for node in layer.formula.walk() if isinstance(node, Call) and C in node.args]
        if not (other and other in self._free and is_affine(other.formula) and len(set(sums)) == 1):
            return
        if not (is_affine(sums[0].args[0]) and op_on(sums[0], sums[0].args[0], C) == "add"):
            return
        rest = substitute(layer.formula, {sums[0]: C})
        main, side = (layer, other) if _keys(other).items() >= _POINTWISE else (other, layer)
        is_alone = {A, B}.isdisjoint(rest.walk()) and _keys(side).items() >= _POINTWISE
        keys = _sum_keys(_keys(main), side.inputs[0], _keys(side)["stride"], side.inputs[2]) if is_alone else None
        if keys and self._wants(SUM, [main, side]):
            layer.formula = substitute(rest, {C: A + B if main.inputs[2] else A})
            inputs = [*main.inputs[:2], *side.inputs[:2], main.inputs[2], side.inputs[2]]
            self._become([layer, other], "net.conv_sum", keys, inputs)

    def _concatenation(self, layer: Node) -> None:
        """A 1x1 convolution of two images' channels is the sum of one for each."""
        concat, w, own = self._maker(layer, 0), layer.inputs[1], _keys(layer)
        is_pair = concat and concat.op == "concat" and concat.settings["axis"] == 1 and len(concat.inputs) == 2
        if not (concat and is_pair and w.data and own.items() >= _POINTWISE):
            return
        (x, side), cut = concat.inputs, concat.inputs[0].shape[1]
        are_images = all(each.stored_as == own["dtype"] and not each.data and each.shape[1] for each in concat.inputs)
        keys = _sum_keys(own | {"ci": cut}, side, own["stride"], None) if are_images else None
        if keys and self._wants(CONCAT, [layer]):
            inputs = [x, _channels(w, 0, cut), side, _channels(w, cut, w.shape[1]), *layer.inputs[2:4]]
            self._become([layer], "net.conv_sum", keys, inputs)

    def _pair(self, second: Node) -> None:
        first = self._maker(second, 0)
        if not first or first not in self._free or first.inputs[3]:
            return
        keys = _keys(first) | {"hidden": first.output.shape[1], "co": second.output.shape[1]}
        is_pointwise = _keys(second).items() >= _POINTWISE | _UNSTRIDED
        if is_pointwise and _stays_on_chip(keys) and self._wants(PAIR, [first, second]):
            inputs = [*first.inputs[:2], second.inputs[1], first.inputs[2], *second.inputs[2:4]]
            self._become([second, first], "net.conv_pair", keys | {"inner": spell(first.formula)}, inputs)

    def _stem(self, layer: Node) -> None:
        keys, image = _keys(layer), layer.inputs[0]
        is_narrow = keys.pop("groups") == 1 and keys["ci"] in _STEM_CHANNELS
        is_large = highest(image.size) >= _MANY_PIXELS * keys["ci"]
        if image in self._graph.inputs.values() and is_narrow and is_large and self._wants(STEM, [layer]):
            self._become([layer], "net.stem", keys | {"weight": "constant"}, layer.inputs)


def _keys(layer: Node) -> dict[str, Any]:
    return conv_keys(layer.inputs[0].shape, layer.inputs[1].shape) | layer.settings | {"dtype": layer.output.dtype}


def _sum_keys(main: dict[str, Any], side: Value, stride: Any, side_bias: Value | None) -> dict[str, Any] | None:
    """None unless one product can serve."""
    own = conv_keys(side.shape, (1, 1, 1, 1))
    keys = main | {"side": (own["h"], own["w"], own["ci"]), "side_stride": stride, "side_bias": bool(side_bias)}
    is_fixed = not variables(main["h"], main["w"], own["h"], own["w"])
    return keys if keys.pop("groups") == 1 and is_fixed and suits_one_product(keys) else None


def _channels(w: Value, start: int, stop: int) -> Value:
    return replace(w, shape=(w.shape[0], stop - start, *w.shape[2:]), data=lambda: w.array()[:, start:stop])


def _stays_on_chip(keys: dict[str, Any]) -> bool:
    """Two 1x1 convolutions are an MLP, which has its own join."""
    is_depthwise = keys["groups"] == keys["ci"] == keys["hidden"] > 1
    return is_depthwise or (keys["kernel"] != (1, 1) and keys["hidden"] <= _NARROW and suits_chained_products(keys))
