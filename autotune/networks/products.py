"""The task of a fused product, and the order of axes that it takes."""

import math
from collections.abc import Sequence

from autotune.language.task import Task, task_of
from autotune.networks.graph import Node


def channels_last(rank: int) -> tuple[int, ...]:
    """The order of axes in which a convolution wants its image, weights and residual."""
    return (0, *range(2, rank), 1)


def product_task(node: Node, x: Sequence[int], w: Sequence[int], dtype: str) -> Task:
    """`x` and `w` are shapes with channels first."""
    if node.op == "conv2d":
        (h, width), kernel = (1, *x[2:])[-2:], (1, *w[2:])[-2:]
        sizes = {"n": x[0], "h": h, "w": width, "ci": x[1], "co": w[0], "kernel": kernel}
    elif node.op == "dense":
        sizes = {"m": math.prod(x[:-1]), "n": w[0], "k": w[1]}
    else:
        sizes = {"b": math.prod(x[:-2]), "m": x[-2], "n": w[-2], "k": w[-1]}
    _, weights, bias, _ = node.inputs
    keys = {"dtype": dtype, "weight": "constant" if weights.data else None, "bias": bool(bias)}
    return task_of(node.op, sizes | keys | node.settings)
