"""dense, conv2d, Winograd and attention as a user would define them, with no schedule."""

import math

import autotune
from autotune import axis, compute, tensor
from autotune.operators.winograd import transforms


@autotune.workload
def plain_dense(m: int, n: int, k: int, dtype: str = "float32"):
    x, w, r = tensor("x", (m, k), dtype), tensor("w", (n, k), dtype), axis(k)
    return compute((m, n), lambda i, j: autotune.sum(x[i, r] * w[j, r], r))


def layer(n: int, size: int, c: int, dtype: str, padded_size: int):
    """The image with a border of zeros, the weights, and a function that applies bias and ReLU."""
    x, w = tensor("x", (n, size, size, c), dtype), tensor("w", (c, 3, 3, c), dtype, constant=True)
    bias = tensor("bias", (c,), dtype)
    padded = compute(
        (n, padded_size, padded_size, c),
        lambda b, i, j, k: autotune.where((i >= 1) & (i <= size) & (j >= 1) & (j <= size), x[b, i - 1, j - 1, k], 0),
        name="padded",
    )
    return (
        padded,
        w,
        lambda y: compute((n, size, size, c), lambda b, i, j, o: autotune.maximum(y(b, i, j, o) + bias[o], 0)),
    )


@autotune.workload
def plain_conv(n: int, size: int, c: int, dtype: str = "float32"):
    padded, w, finish = layer(n, size, c, dtype, size + 2)
    r, s, k = axis(3), axis(3), axis(c)
    y = compute(
        (n, size, size, c), lambda b, i, j, o: autotune.sum(padded[b, i + r, j + s, k] * w[o, r, s, k], r, s, k)
    )
    return finish(lambda *at: y[at])


@autotune.workload
def plain_winograd(n: int, size: int, c: int, tile: int = 4):
    side, alpha = -(-size // tile), tile + 2
    padded, w, finish = layer(n, size, c, "float32", side * tile + 2)
    bt, g, at = map(autotune.table, transforms(tile))
    r, s, a, b, k, tiles = axis(3), axis(3), axis(alpha), axis(alpha), axis(c), n * side * side
    patches = compute(
        (alpha, alpha, tiles, c),
        lambda i, j, p, q: padded[p // side // side, p // side % side * tile + i, p % side * tile + j, q],
        name="patches",
    )
    u = compute(
        (alpha, alpha, c, c), lambda i, j, o, q: autotune.sum(g[i, r] * g[j, s] * w[o, r, s, q], r, s), name="u"
    )
    v = compute(
        patches.shape, lambda i, j, p, q: autotune.sum(bt[i, a] * bt[j, b] * patches[a, b, p, q], a, b), name="v"
    )
    m = compute(patches.shape, lambda i, j, p, o: autotune.sum(v[i, j, p, k] * u[i, j, o, k], k), name="m")
    y = compute(
        (tile, tile, tiles, c), lambda i, j, p, o: autotune.sum(at[i, a] * at[j, b] * m[a, b, p, o], a, b), name="y"
    )
    return finish(lambda image, i, j, o: y[i % tile, j % tile, (image * side + i // tile) * side + j // tile, o])


@autotune.workload
def plain_attention(
    b: int, heads: int, q: int, kv: int, d: int, kv_heads: int = 0, causal: bool = False, dtype: str = "float32"
):
    group, rows, c, r = heads // (kv_heads or heads), (b, heads, q), axis(d), axis(kv)
    queries = tensor("q", (*rows, d), dtype)
    keys, values = (tensor(name, (b, heads // group, kv, d), dtype) for name in "kv")

    def score(n, h, i, j):
        s = autotune.sum(queries[n, h, i, c] * keys[n, h // group, j, c], c) / math.sqrt(d)
        return autotune.where(j <= i + kv - q, s, -math.inf) if causal else s

    scores = compute((*rows, kv), score)
    top = compute(rows, lambda n, h, i: autotune.max(scores[n, h, i, r], r))
    grown = compute(scores.shape, lambda n, h, i, j: autotune.exp(scores[n, h, i, j] - top[n, h, i]))
    total = compute(rows, lambda n, h, i: autotune.sum(grown[n, h, i, r], r))
    weights = compute(scores.shape, lambda n, h, i, j: grown[n, h, i, j] / total[n, h, i])
    return compute(queries.shape, lambda n, h, i, e: autotune.sum(weights[n, h, i, r] * values[n, h // group, r, e], r))
