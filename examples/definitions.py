"""Computations with no schedule written: the sketch rules find their kernels.

Run it to check each one against NumPy, or tune any of them from the command line:

    autotune tune softmax:rows=8192,columns=1024 --import examples/definitions.py
"""

import argparse
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import autotune
from autotune import axis, compute, tensor, where


@autotune.workload
def softmax(rows: int, columns: int, dtype: str = "float32"):
    x, r = tensor("x", (rows, columns), dtype), axis(columns)
    top = compute((rows,), lambda i: autotune.max(x[i, r], r))
    grown = compute((rows, columns), lambda i, j: autotune.exp(x[i, j] - top[i]))
    total = compute((rows,), lambda i: autotune.sum(grown[i, r], r))
    return compute((rows, columns), lambda i, j: grown[i, j] / total[i])


@autotune.workload
def layer_norm(rows: int, columns: int, dtype: str = "float32", epsilon: float = 1e-5):
    x, r = tensor("x", (rows, columns), dtype), axis(columns)
    gain, bias = tensor("gain", (columns,), dtype), tensor("bias", (columns,), dtype)
    mean = compute((rows,), lambda i: autotune.sum(x[i, r], r) / columns)
    variance = compute((rows,), lambda i: autotune.sum((x[i, r] - mean[i]) ** 2, r) / columns)
    return compute(
        (rows, columns), lambda i, j: (x[i, j] - mean[i]) * autotune.rsqrt(variance[i] + epsilon) * gain[j] + bias[j]
    )


@autotune.workload
def max_pool(n: int, size: int, c: int, window: int = 3, stride: int = 2):
    x, r, s, pad = tensor("x", (n, size, size, c)), axis(window), axis(window), window // 2

    def pixel(b, y, z, k):
        return where((y >= 0) & (y < size) & (z >= 0) & (z < size), x[b, y, z, k], -math.inf)

    side = (size + 2 * pad - window) // stride + 1
    return compute(
        (n, side, side, c),
        lambda b, i, j, k: autotune.max(pixel(b, i * stride + r - pad, j * stride + s - pad, k), r, s),
    )


@autotune.workload
def conv_transpose(n: int, size: int, ci: int, co: int, kernel: int = 3, stride: int = 2):
    x, w = tensor("x", (n, size, size, ci)), tensor("w", (co, kernel, kernel, ci))
    side, border = (size - 1) * stride + kernel, kernel - 1

    def is_pixel(at):
        return (at >= 0) & (at < size * stride) & autotune.equal(at % stride, 0)

    def spread_out(b, i, j, k):
        y, z = i - border, j - border
        return where(is_pixel(y) & is_pixel(z), x[b, y // stride, z // stride, k], 0)

    spread = compute((n, side + border, side + border, ci), spread_out)
    r, s, c = axis(kernel), axis(kernel), axis(ci)
    return compute(
        (n, side, side, co),
        lambda b, i, j, o: autotune.sum(spread[b, i + r, j + s, c] * w[o, border - r, border - s, c], r, s, c),
    )


@autotune.workload
def conv3d(size: int, ci: int, co: int, kernel: int = 3):
    x, w = tensor("x", (size, size, size, ci)), tensor("w", (co, kernel, kernel, kernel, ci))
    q, r, s, c = axis(kernel), axis(kernel), axis(kernel), axis(ci)
    return compute(
        (*[size - kernel + 1] * 3, co),
        lambda d, i, j, o: autotune.sum(x[d + q, i + r, j + s, c] * w[o, q, r, s, c], q, r, s, c),
    )


@autotune.workload
def conv_nchw(n: int, size: int, ci: int, co: int, kernel: int = 3):
    x, w = tensor("x", (n, ci, size, size)), tensor("w", (co, ci, kernel, kernel))
    c, r, s = axis(ci), axis(kernel), axis(kernel)
    return compute(
        (n, co, *[size - kernel + 1] * 2),
        lambda b, o, i, j: autotune.sum(x[b, c, i + r, j + s] * w[o, c, r, s], c, r, s),
    )


@autotune.workload
def attention_scores(heads: int, tokens: int, width: int, dtype: str = "float32"):
    q, k, d = tensor("q", (heads, tokens, width), dtype), tensor("k", (heads, tokens, width), dtype), axis(width)
    dots = compute((heads, tokens, tokens), lambda h, i, j: autotune.sum(q[h, i, d] * k[h, j, d], d))
    return compute((heads, tokens, tokens), lambda h, i, j: where(j <= i, dots[h, i, j] / math.sqrt(width), -math.inf))


def attend(heads, tokens, width, dtype, modified):
    """`modified(score, head, query, key)` is any element-wise function. All of this becomes one kernel."""
    q, k, v = (tensor(name, (heads, tokens, width), dtype) for name in "qkv")
    d, r = axis(width), axis(tokens)
    dots = compute((heads, tokens, tokens), lambda h, i, j: autotune.sum(q[h, i, d] * k[h, j, d], d))
    scores = compute(dots.shape, lambda h, i, j: modified(dots[h, i, j] / math.sqrt(width), h, i, j))
    top = compute((heads, tokens), lambda h, i: autotune.max(scores[h, i, r], r))
    grown = compute(dots.shape, lambda h, i, j: autotune.exp(scores[h, i, j] - top[h, i]))
    total = compute((heads, tokens), lambda h, i: autotune.sum(grown[h, i, r], r))
    return compute(q.shape, lambda h, i, e: autotune.sum(grown[h, i, r] * v[h, r, e], r) / total[h, i])


@autotune.workload
def window_attention(heads: int, tokens: int, width: int, window: int, dtype: str = "float32"):
    return attend(heads, tokens, width, dtype, lambda s, h, i, j: where((j <= i) & (i - j < window), s, -math.inf))


@autotune.workload
def capped_attention(heads: int, tokens: int, width: int, cap: float = 50.0, dtype: str = "float32"):
    return attend(heads, tokens, width, dtype, lambda s, h, i, j: cap * autotune.tanh(s / cap))


@autotune.workload
def alibi_attention(heads: int, tokens: int, width: int, dtype: str = "float32"):
    def sloped(s, h, i, j):
        return where(j <= i, s - 2 ** (-8 * (h + 1) / heads) * (i - j), -math.inf)

    return attend(heads, tokens, width, dtype, sloped)


@autotune.workload
def embedding(tokens: int, vocabulary: int, width: int, dtype: str = "float32"):
    ids, rows = tensor("ids", tokens, "int64"), tensor("rows", (vocabulary, width), dtype)
    return compute((tokens, width), lambda i, j: rows[ids[i], j])


@autotune.workload
def masked_argmax(rows: int, columns: int, dtype: str = "float32"):
    scores, allowed = tensor("scores", (rows, columns), dtype), tensor("allowed", (rows, columns), "bool")
    r = axis(columns)
    return compute(rows, lambda i: autotune.argmax(where(allowed[i, r], scores[i, r], -math.inf), r))


def numpy_conv_transpose(x, w):
    y = np.zeros((1, 11, 11, 6))
    for r, s in np.ndindex(3, 3):
        y[:, r : r + 9 : 2, s : s + 9 : 2] += x @ w[:, r, s].T
    return y


def numpy_max_pool(x):
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-np.inf)
    return sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2].max((4, 5))


def numpy_attention(modified):
    def attention(q, k, v):
        scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
        grown = np.exp(modified(scores, *np.indices(scores.shape)))
        return grown @ v / grown.sum(2, keepdims=True)

    return attention


CHECKS = {
    "softmax:rows=37,columns=200": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    "layer_norm:rows=37,columns=200": lambda x, g, b: (
        (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None] * g + b
    ),
    "max_pool:n=2,size=9,c=20": numpy_max_pool,
    "conv_transpose:n=1,size=5,ci=8,co=6": numpy_conv_transpose,
    "conv3d:size=7,ci=8,co=20": lambda x, w: np.einsum(
        "dijcqrs,oqrsc->dijo", sliding_window_view(x, (3,) * 3, (0, 1, 2)), w
    ),
    "conv_nchw:n=2,size=9,ci=5,co=18": lambda x, w: np.einsum(
        "ncijrs,ocrs->noij", sliding_window_view(x, (3, 3), (2, 3)), w
    ),
    "attention_scores:heads=2,tokens=33,width=16": lambda q, k: np.where(np.tri(33), q @ k.swapaxes(1, 2) / 4, -np.inf),
    "window_attention:heads=2,tokens=70,width=16,window=9": numpy_attention(
        lambda s, h, i, j: np.where((j <= i) & (i - j < 9), s, -np.inf)
    ),
    "capped_attention:heads=2,tokens=33,width=16,cap=0.5": numpy_attention(lambda s, *_: np.tanh(2 * s) / 2),
    "alibi_attention:heads=4,tokens=33,width=16": numpy_attention(
        lambda s, h, i, j: np.where(j <= i, s - (i - j) / 4 ** (h + 1), -np.inf)
    ),
    "embedding:tokens=45,vocabulary=300,width=72": lambda ids, rows: rows[ids.astype(int)],
    "masked_argmax:rows=9,columns=1000": lambda scores, allowed: np.where(allowed, scores, -np.inf).argmax(1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=16)
    results = autotune.tune(list(CHECKS), trials=parser.parse_args().trials, log="definitions.log")
    for result, in_numpy in zip(results, CHECKS.values(), strict=True):
        inputs = result.task.definition.random_inputs(seed=1).values()
        with autotune.apply_best("definitions.log"):
            got = autotune.build(result.task)(*inputs)
        np.testing.assert_allclose(got, in_numpy(*(array.astype(float) for array in inputs)), atol=1e-4)
        print(f"{result.task}: {result.schedule} matches NumPy")
