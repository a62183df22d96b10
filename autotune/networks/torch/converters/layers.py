"""Converters of products, attention, norms and pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from autotune.language.elementwise import A
from autotune.language.expr import call
from autotune.networks.definitions import elements, positions, reductions, transformer
from autotune.networks.graph import Value
from autotune.networks.lengths import same, same_shapes
from autotune.networks.patterns.attention import without_repeats
from autotune.networks.patterns.spelling import Spelling
from autotune.networks.products import as_2d, channels_last
from autotune.networks.torch.converters.arithmetic import pointwise
from autotune.networks.torch.converters.call import CONVERTERS, Call, aten, converts, inverse
from autotune.networks.torch.layers import LAYER
from autotune.networks.torch.symbols import require
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import variables


def _layer(own: Call, x: Value, w: Any, bias: Any, residual: Any, number: int, geometry: object) -> Value:
    """Its tensors have their channels last, and the graph's have them first."""
    product, frozen_w, frozen_bias, gain = own.layers[number]
    order = channels_last(len(x.shape))
    x, residual = own.graph.elementwise(A * gain, x) if gain else x, residual and own.reshaped(residual)
    x, w, residual = (each and own.permuted(each, inverse(order)) for each in (x, frozen_w or w, residual))
    shape, inputs = [own.shape[axis] for axis in inverse(order)], [x, w, frozen_bias or bias, residual]
    return own.permuted(own.graph.add(product.op, inputs, shape, own.dtype, product.formula, **product.settings), order)


CONVERTERS[LAYER] = _layer


@converts("mm", "bmm")
def _product(own: Call, x: Value, w: Value) -> Value:
    require(own.dtype in FLOATS, f"in {own.dtype}")
    rank = len(w.shape)
    op = "dense" if rank == 2 and not variables(*w.shape) else "batch_matmul"
    return own.graph.add(op, [x, own.permuted(w, (*range(rank - 2), rank - 1, rank - 2)), None, None], own.shape)


@converts("addmm", "baddbmm")
def _product_and_sum(own: Call, term: Value, x: Value, w: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    y = _product(own, x, w)
    y = y if alpha == 1 else pointwise(own, lambda product, factor: product * factor, y, alpha)
    term = term if beta == 1 else pointwise(own, lambda given, factor: given * factor, term, beta)
    return pointwise(own, lambda product, given: product + given, y, term) if beta else y


def _narrowed(own: Call, spelling: Spelling, mask: Value) -> Value | None:
    """PyTorch spreads a mask over the heads. A model may also repeat one for each query, or make one that is empty."""
    meta = (own.node.kwargs.get("attn_mask") or own.node.args[3]).meta
    with unset_fake_temporarily():
        if "known" in meta and meta["known"].is_floating_point() and not meta["known"].any():
            return None
    strides = meta["val"].stride()
    spread = {axis for axis, stride in enumerate(strides) if isinstance(stride, int) and not stride}
    stored, least = (spelling.narrowed(mask, axes) for axes in (spread, spread | spelling.repeats(mask)))
    return stored if same_shapes(stored.shape, least.shape) else elements.mapped(own.graph, lambda each: each, least)


def _attention(
    own: Call, q: Value, k: Value, v: Value, mask: Value | None, dropout: float, is_causal: bool, scale: float | None
) -> list[Value]:
    require(not dropout, "with dropout")
    require(transformer.can_attend(q, k, v), "on these shapes")
    spelling = Spelling(own.graph)
    grouped = [without_repeats(spelling, each) for each in (k, v)]
    k, v = grouped if transformer.can_attend(q, *grouped) else (k, v)
    if mask and mask not in own.shared:
        own.shared[mask] = _narrowed(own, spelling, mask)
    mask = own.shared.get(mask)
    # CUDA's flash attention aligns the last query with the last key, as we do. All others align the first ones.
    aligns_first = own.node.target is not aten._scaled_dot_product_flash_attention.default
    if is_causal and aligns_first and not same(q.shape[2], k.shape[2]):
        require(not mask, "with a mask, and causal")
        rows, columns = (positions.arange(own.graph, each.shape[2], "int32") for each in (q, k))
        mask = elements.predicate(own.graph, "less_equal", columns, own.reshaped(rows, (q.shape[2], 1)))
        is_causal = False
    return [transformer.attention(own.graph, q, k, v, mask, is_causal, scale)]


@converts("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    own: Call, q: Value, k: Value, v: Value, dropout: float = 0, is_causal: bool = False, *_: Any, **named: Any
) -> list[Value]:
    return _attention(own, q, k, v, named.get("attn_mask"), dropout, is_causal, named.get("scale"))


@converts("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _masked_attention(
    own: Call, q: Value, k: Value, v: Value, mask: Any, _: bool, *rest: Any, scale: Any = None
) -> Any:
    dropout, is_causal = (*rest, 0, False)[:2]
    return _attention(own, q, k, v, mask, dropout, bool(is_causal), scale)


@converts("native_layer_norm")
def _layer_norm(own: Call, x: Value, shape: Sequence[int], scale: Any, shift: Any, epsilon: float) -> list[Value]:
    return [transformer.norm(own.graph, x, range(len(x.shape))[-len(shape) :], epsilon, scale, shift)]


@converts("_fused_rms_norm")
def _rms_norm(own: Call, x: Value, shape: Sequence[int], scale: Any, epsilon: float | None) -> list[Value]:
    axes, epsilon = range(len(x.shape))[-len(shape) :], torch.finfo(torch.float32).eps if epsilon is None else epsilon
    return [transformer.norm(own.graph, x, axes, epsilon, scale, centred=False)]


@converts("native_group_norm")
def _group_norm(own: Call, x: Value, scale: Any, shift: Any, *sizes: Any) -> list[Value]:
    batch, channels, pixels, groups, epsilon = sizes
    scale, shift = (each and own.reshaped(each, (groups, channels // groups, 1)) for each in (scale, shift))
    grouped = own.reshaped(x, (batch, groups, channels // groups, pixels))
    return [own.reshaped(transformer.norm(own.graph, grouped, (2, 3), epsilon, scale, shift))]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(own: Call, x: Value, scale: Any, shift: Any, mean: Value, variance: Value, *rest: float) -> list[Value]:
    """One that no layer took in."""
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    scale, shift, mean, variance = (each and own.reshaped(each, shape) for each in (scale, shift, mean, variance))
    by_channel = own._replace(shape=shape, dtype="float32")
    factor = pointwise(by_channel, lambda a, b: a / call("sqrt", b + rest[-1]), scale or 1, variance)
    return [pointwise(own, lambda a, b, c, d: (a - b) * c + d, x, mean, factor, shift or 0)]


@converts("cudnn_batch_norm")
def _cudnn_batch_norm(own: Call, *args: Any) -> list[Value]:
    require(not args[5], "in training")
    return _batch_norm(own, *args)


def _pool(own: Call, x: Value, kind: str, ceil: bool, *window: Any) -> Value:
    require(x.dtype in FLOATS, f"in {x.dtype}")
    kernel, stride, pad, dilation = ((each,) * 2 if isinstance(each, int) else (*each, *each)[:2] for each in window)
    require(not variables(*kernel, *stride, *pad), "with a window that varies")
    settings: Any = {"kernel": kernel, "stride": stride or kernel, "pad": as_2d(pad, 0) * 2, "dilation": dilation}
    images = own.reshaped(x, (1, *x.shape)[-4:])
    return own.reshaped(own.graph.add("pool", [images], (1, *own.shape)[-4:], kind=kind, ceil=ceil, **settings))


@converts("max_pool2d_with_indices")
def _max_pool(
    own: Call, x: Value, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Value]:
    return [_pool(own, x, "max", ceil_mode, kernel, stride, padding, dilation)]


@converts("avg_pool2d")
def _mean_pool(
    own: Call,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    require(divisor is None, "with a divisor")
    return _pool(own, x, "mean_padded" if counts_padding else "mean", ceil, kernel, stride, padding, 1)


@converts("_adaptive_avg_pool2d")
def _adaptive_pool(own: Call, x: Value, size: Sequence[int]) -> Value:
    sides = x.shape[-2:]
    require(not any(side % count for side, count in zip(sides, size, strict=True)), "with windows that differ")
    split = own.reshaped(x, (*x.shape[:-2], size[0], sides[0] // size[0], size[1], sides[1] // size[1]))
    return own.reshaped(reductions.reduced(own.graph, split, (len(x.shape) - 1, len(x.shape) + 1), "mean"))
