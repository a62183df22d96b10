"""What PyTorch knows of the sizes of a layer's input, where they are symbolic."""

import math
from collections.abc import Sequence
from typing import Any

from autotune.networks.graph import Node
from autotune.networks.products import as_2d
from autotune.ops.families import Bounds

_LIKELY = 64  # for each symbol of a batch or a number of rows
_LARGEST = 1 << 24  # a higher bound comes from a guard on the type of an index, and says nothing of the data


def geometry(product: Node) -> list[int]:
    """What a result's shape depends on: its channels, then each side's stride and how much longer the input is."""
    w, settings = product.inputs[1].shape, product.settings
    numbers = [w[0]]
    for axis, taps in enumerate(w[2:], 4 - len(w)):
        padding = settings["pad"][axis] + settings["pad"][axis + 2]
        numbers += [settings["stride"][axis], (taps - 1) * settings["dilation"][axis] + 1 - padding]
    return numbers


def keyed(batch: Any, sides: Sequence[Any]) -> dict[str, Any]:
    """By the keys of a workload. Only a convolution's input has sides."""
    return dict(zip("nhw", (batch, *as_2d(sides)), strict=True)) if sides else {"m": batch}


def sizes_of(product: Node) -> dict[str, Any]:
    x = product.inputs[0].shape
    return keyed(math.prod(x[:-1]), ()) if product.op == "dense" else keyed(x[0], x[2:])


def bounds_of(product: Node, x: Sequence[Any]) -> dict[str, Bounds]:
    """`x` is the traced input's shape, with channels first."""
    lengths, least = keyed(x[0], x[2:]), keyed(1, geometry(product)[2::2])
    nodes = {name: each.node for name, each in lengths.items() if not isinstance(each, int)}
    nodes = {name: node for name, node in nodes.items() if node.expr.free_symbols}
    bounds = {}
    for name, node in nodes.items():
        known, floor = node.shape_env.bound_sympy(node.expr), max(1, least[name])
        if known.upper <= _LARGEST:  # PyTorch raises a lower bound of one to two
            bounds[name] = Bounds(max(floor, int(known.lower)) if known.lower > 2 else floor, int(known.upper), 1)
        elif len(nodes) == 1 and name in "mn":
            likely = node.expr.xreplace(dict.fromkeys(node.expr.free_symbols, _LIKELY))
            bounds[name] = Bounds(floor, None, min(int(likely), _LIKELY**2))
        else:
            bounds[name] = Bounds(floor, None, 1)
    return bounds
