"""Adds to an ATen graph the nodes that compute each layer's weight and bias, from what fusion gave the layer.

The workload never depends on the weights' values. So where a factor may not fit float16 weights, it is applied to
the layer's result or, where an epilogue is in the way, a power of two moves to the input.
"""

from typing import Any, NamedTuple

import torch

from autotune.language.elementwise import A, B, op_on
from autotune.networks.graph import FACTORS, Node
from autotune.networks.products import channels_last
from autotune.networks.torch.bounds import bounds_of
from autotune.networks.torch.folding import Steps, folded_weight, input_gain, norm_factor, norm_shift, with_steps
from autotune.networks.torch.reader import GraphReading, aten
from autotune.networks.torch.weights import Operands
from autotune.operators.products import PRODUCTS
from autotune.ops.families import Bounds


class LiveNorm(NamedTuple):
    """A batch norm that its convolution can apply. The `bypassed` nodes would then give their first argument."""

    shift: Any
    statistics: tuple[Any, ...]  # in the order of `BATCH_NORM_INPUTS`
    eps: float
    bypassed: list[Any]


class Fold(NamedTuple):
    product: Node
    operands: Operands  # as nodes. None for a weight or a bias that is no constant
    after: Steps
    device: Any
    bounds: dict[str, Bounds]  # of its input's symbolic sizes
    rewrites_weight: bool  # before its kernels get it
    norm: LiveNorm | None = None


def add_folds(reading: GraphReading, is_frozen: bool) -> list[Fold]:
    folds = []
    for product in (node for node in reading.graph.nodes if node.op in PRODUCTS):
        end = reading.nodes[product.output]
        with end.graph.inserting_before(end):
            folds.append(_fold(end.graph.call_function, product, reading, is_frozen))
    return folds


def _is_number_or_norm(factor: Any) -> bool:
    return not isinstance(factor, torch.fx.Node) or factor.target is norm_factor


def _live_norm(steps: Steps, dtype: Any) -> LiveNorm | None:
    if [(op, getattr(each, "target", None)) for op, each in steps] != [("mul", norm_factor), ("add", norm_shift)]:
        return None
    (gain, variance, eps), (shift, mean, factor) = (each.args for _, each in steps)
    is_whole = all(each and each.meta["val"].dtype == dtype for each in (gain, shift, mean, variance))
    return LiveNorm(shift, (gain, mean, variance), eps, []) if is_whole and factor is steps[0][1] else None


def _fold(call: Any, product: Node, reading: GraphReading, is_frozen: bool) -> Fold:
    source, is_half = reading.sources[product], product.output.dtype == "float16"
    w, bias = reading.nodes[source.w], source.bias and reading.nodes[source.bias]
    steps = [(op, reading.nodes.get(value) or value.array().item()) for op, value in product.folds]
    like, after = source.node.meta["val"], list[tuple[str, Any]]()
    bounds = bounds_of(product, reading.nodes[product.inputs[0]].meta["val"].shape)
    norm = None if is_frozen or bias or product.op != "conv2d" else _live_norm(steps, like.dtype)
    # Frozen, a number or a norm seldom needs a gain, and then costs nothing in the weights.
    has_costly_factor = any(op in FACTORS and not (is_frozen and _is_number_or_norm(each)) for op, each in steps)
    is_affine = product.formula is A or op_on(product.formula, A, B) == "add"
    if is_half and has_costly_factor and is_affine:
        steps, after = [], steps
    if not product.inputs[2] or not product.inputs[2].data:
        bias = None
    else:
        bias = bias or call(aten.zeros.default, ([source.w.shape[0]],), {"dtype": like.dtype, "device": like.device})
        bias = call(with_steps, (bias, steps)) if steps else bias
    if not source.w.data:
        return Fold(product, Operands(None, bias), after, like.device, bounds, False)

    factors, order = [step for step in steps if step[0] in FACTORS], channels_last(len(source.w.shape))
    is_as_it_lies = not factors and w.op == "placeholder" and w.meta["val"].permute(order).is_contiguous()
    gain = call(input_gain, (w, factors)) if is_half and factors else None
    w = call(folded_weight, (w, factors, gain)) if factors else w
    if norm and factors:
        norm.bypassed.append(w)
    w = call(aten.permute.default, (w, list(order))) if product.op == "conv2d" else w
    w = w if is_as_it_lies else call(aten.contiguous.default, (w,))
    return Fold(product, Operands(w, bias, gain), after, like.device, bounds, not is_as_it_lies, norm)
