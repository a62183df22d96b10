"""The attention operator: a product, a softmax over the keys, and a product with the values."""

import math
from functools import partial

import numpy as np

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Expr, Reduce, Tensor, call, compute, tensor, total, view
from autotune.operators import keys
from autotune.operators.attention_inputs import attention_inputs
from autotune.operators.keys import Key, Operator, Values

WIDEST_HEAD = 256
MASK_AXES = "bhqk"
_LOWEST = float(np.finfo(np.float32).min)  # a query with no key has this peak, and so weights of zero


def _parse_mask_axes(text: str) -> str:
    if text != "none" and (not text or set(text) - set(MASK_AXES)):
        raise ValueError(f"expected some of the letters {MASK_AXES}, or none")
    return "".join(letter for letter in MASK_AXES if letter in text) or "none"


def _normalize(values: Values) -> None:
    heads, kv_heads = values["heads"], values["kv_heads"] or values["heads"]
    if heads % kv_heads:
        raise ValueError(f"heads={heads} is not a multiple of kv_heads={kv_heads}")
    if values["d"] > WIDEST_HEAD:
        raise ValueError(f"d={values['d']}, and the most is {WIDEST_HEAD}")
    if not values["mask"] and values["mask_axes"] != MASK_AXES:
        raise ValueError("mask_axes needs a mask")
    if values["mask"]:  # along an axis of length one it may as well vary
        sides = zip(MASK_AXES, (values[key] for key in ("b", "heads", "q", "kv")), strict=True)
        values["mask_axes"] = "".join(own for own, side in sides if own in values["mask_axes"] or side == 1) or "none"
    values["kv_heads"] = None if kv_heads == heads else kv_heads
    values["causal"] = values["causal"] and values["q"] != 1  # the last query sees every key
    if values["scale"] is not None and math.isclose(values["scale"], values["d"] ** -0.5, rel_tol=1e-7):
        values["scale"] = None


def scale_of(values: Values) -> float:
    return values["d"] ** -0.5 if values["scale"] is None else values["scale"]


def masked(values: Values, mask: Tensor, score: Expr, *at: Axis) -> Expr:
    """`at` is the batch, the head, the query and the key."""
    own = mask[tuple(axis for letter, axis in zip(MASK_AXES, at, strict=True) if letter in values["mask_axes"])]
    return call("where", own, score, -math.inf) if mask.dtype == "bool" else score + own


def _define(values: Values) -> Definition:
    batch, heads, queries, count, d, dtype = (values[key] for key in ("b", "heads", "q", "kv", "d", "dtype"))
    kv_heads, rows = values["kv_heads"] or heads, (batch, heads, queries)
    q = view(tensor("q", (*rows, d), dtype))
    k, v = (view(tensor(name, (batch, kv_heads, count, d), dtype)) for name in "kv")
    sides = [side for letter, side in zip(MASK_AXES, (*rows, count), strict=True) if letter in values["mask_axes"]]
    mask = tensor("mask", sides or (1,), values["mask"]) if values["mask"] else None
    lengths = tensor("kv_lengths", (batch,), "int32") if values["kv_lengths"] else None

    def score(b: Axis, h: Axis, i: Axis, j: Axis) -> Expr:
        c = Axis(d)
        value = total(q[b, h, i, c] * k[b, h // (heads // kv_heads), j, c], c) * scale_of(values)
        value = masked(values, mask, value, b, h, i, j) if mask else value
        value = call("where", j <= i + (count - queries), value, -math.inf) if values["causal"] else value
        return call("where", j < lengths[b], value, -math.inf) if lengths else value

    j = Axis(count)
    scores = compute("scores", (*rows, count), "float32", score)
    peaks = compute(
        "peaks", rows, "float32", lambda *at: call("maximum", Reduce(scores[*at, j], (j,), "maximum"), _LOWEST)
    )
    weights = compute("weights", scores.shape, "float32", lambda *at: call("exp", scores[at] - peaks[at[:-1]]))
    totals = compute("totals", rows, "float32", lambda *at: total(weights[*at, j], j))

    def element(b: Axis, h: Axis, i: Axis, e: Axis) -> Expr:
        value: Expr = v[b, h // (heads // kv_heads), j, e]
        value = call("where", j < lengths[b], value, 0.0) if lengths else value
        return total(weights[b, h, i, j] * value, j) / call("maximum", totals[b, h, i], 1.0)

    inputs = tuple(filter(None, (q, k, v, mask, lengths)))
    spread = tuple(n if own in values["mask_axes"] else 1 for own, n in zip(MASK_AXES, scores.shape, strict=True))
    return Definition(
        inputs,
        (view(compute("out", q.shape, dtype, element)),),
        shapes={"mask": spread} if mask else {},
        make_inputs=partial(attention_inputs, inputs, spread, scale_of(values), values["causal"]),
        judges_rows=True,
    )


_KEYS = {
    "b": keys.integer(),
    "heads": keys.integer(),
    "kv_heads": keys.integer(None),
    **{name: keys.integer() for name in ("q", "kv", "d")},
    "causal": keys.flag(),
    **keys.DTYPE,
    "scale": Key(keys.parse_finite, None, repr),
    "mask": keys.one_of(("bool", "float32", "float16", "bfloat16")),
    "mask_axes": Key(_parse_mask_axes, MASK_AXES),
    "kv_lengths": keys.flag(),
}
ATTENTION = Operator("attention", _KEYS, _normalize, _define, varying=("b", "q", "kv"))
