"""Tunes a dense layer and a fused convolution on the best device present, applies the log and checks the results."""

import argparse

import numpy as np

import autotune
from autotune import ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=24)
trials = parser.parse_args().trials

results = autotune.tune(
    [
        "dense:m=128,n=256,k=256,bias=true,act=relu",
        "conv2d:n=1,h=28,w=28,ci=64,co=64,kernel=3,pad=1,weight=constant,bias=true,residual=add,post=relu",
    ],
    trials=trials,
    log="demo.log",
)

rng = np.random.default_rng(0)
rows, matrix, offsets = (rng.standard_normal(shape, np.float32) for shape in ((128, 256), (256, 256), 256))
x, w, b, z = (
    rng.standard_normal(shape, np.float32) for shape in ((1, 28, 28, 64), (64, 3, 3, 64), 64, (1, 28, 28, 64))
)

with autotune.apply_best("demo.log", strict=True):
    hidden = ops.dense(rows, matrix, bias=offsets, act="relu")
    y = ops.conv2d(x, autotune.constant(w), bias=b, pad=1, residual=z, post="relu")

windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
expected = (
    np.maximum(rows.astype(float) @ matrix.T + offsets, 0),
    np.maximum(np.einsum("nhwcrs,orsc->nhwo", windows.astype(float), w, optimize=True) + b + z, 0),
)
for result, got, want in zip(results, (hidden, y), expected, strict=True):
    error = np.abs(got - want).max() / np.abs(want).max()
    assert error <= 5e-5, error
    gain = result.default_seconds / result.seconds
    print(f"{result.task}\n  {result.schedule}: {result.seconds * 1e6:.1f} us, {gain:.2f}x the default config's speed")
    print(f"  matches NumPy to {error:.1e}")
