"""The inputs that attention is checked and timed on. Normal ones give a flat softmax, which hides most mistakes."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.language.definition import tolerance_of
from autotune.language.expr import Tensor
from autotune.language.reference import Array
from autotune.language.softmaxes import key_gains, query_gains, unit_gain
from autotune.language.threads import on_all_cores
from autotune.spec.dtypes import numpy_dtype

_BLOCK_ELEMENTS = 1 << 20
_AIMED = 7  # one query in so many aims at each edge; it shares no factor with the cycle of gains


def attention_inputs(
    inputs: Sequence[Tensor], mask_shape: tuple[int, ...], scale: float, is_causal: bool, rng: np.random.Generator
) -> list[Array]:
    named = {tensor.name: tensor for tensor in inputs}
    batch, _, count, d = named["k"].shape
    lengths = _lengths(batch, count, rng) if "kv_lengths" in named else np.full(batch, count)
    gains = query_gains(named["q"].shape[:-1], tolerance_of(named["q"].dtype))[..., None]
    arrays = {
        "q": _normal(named["q"], gains * unit_gain(scale, d), rng),
        "k": _normal(named["k"], key_gains(count)[:, None], rng),
        "v": _normal(named["v"], np.ones(1, np.float32), rng),
        "kv_lengths": lengths,
    }
    _aim_at_edges(arrays["q"], arrays["k"], lengths, math.copysign(unit_gain(scale, d), scale), is_causal)
    for row, length in enumerate(lengths):
        arrays["k"][row, :, length:] = arrays["v"][row, :, length:] = np.nan
    if "mask" in named:
        arrays["mask"] = _mask(mask_shape, named["mask"].dtype, rng)
    return [arrays[name] for name in named]


def _normal(tensor: Tensor, gains: Array, rng: np.random.Generator) -> Array:
    result = np.empty(tensor.shape, numpy_dtype(tensor.dtype))
    heads = result.reshape(-1, *tensor.shape[2:])
    gains = np.broadcast_to(gains, (*tensor.shape[:-1], 1)).reshape(len(heads), -1, 1)
    step = max(1, _BLOCK_ELEMENTS // heads[0].size)
    blocks = [slice(first, first + step) for first in range(0, len(heads), step)]

    def fill(job: tuple[slice, np.random.Generator]) -> None:
        block, own = job
        heads[block] = own.standard_normal(heads[block].shape, np.float32) * gains[block]

    on_all_cores(fill, zip(blocks, rng.spawn(len(blocks)), strict=True))
    return result


def _lengths(batch: int, count: int, rng: np.random.Generator) -> Array:
    """The first are long, since a small batch is timed on them too."""
    first = [max(1, count - count // 8 - 1), count, 0, 1]
    return np.array([*first, *rng.integers(1, count, batch, endpoint=True)][:batch])


def _aim_at_edges(q: Array, k: Array, lengths: Array, gain: float, is_causal: bool) -> None:
    """Gives some queries most of their weight at their first key, their last, or the first that is hidden."""
    (_, heads, queries, d), (_, kv_heads, count, _) = q.shape, k.shape
    for turn, beyond in enumerate((0, 1, -count), 2):
        b, h, i = np.unravel_index(np.arange(turn, q.size // d, _AIMED), q.shape[:-1])
        last = np.minimum(lengths[b] - 1, i + count - queries if is_causal else count)
        keys = k[b, h // (heads // kv_heads), np.clip(last + beyond, 0, count - 1)].astype(np.float32)
        squares = np.maximum((keys * keys).sum(-1, keepdims=True), d / 4)
        q[b, h, i] = keys / squares * (gain * math.sqrt(d) * (math.log(count) + 2))


def _mask(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> Array:
    """It hides single keys, the first or last half of some rows, and all of others."""
    seen = rng.integers(8, size=shape, dtype=np.uint8) > 0
    rows = seen.reshape(-1, shape[-1])
    half = rows.shape[1] // 2
    rows[0, -1] = True
    rows[0::5, :half] = rows[2::5] = rows[3::5, half:] = False
    if dtype == "bool":
        return seen
    return np.where(seen, rng.standard_normal(shape, np.float32), np.float32(-np.inf))
