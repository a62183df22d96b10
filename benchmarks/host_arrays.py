"""Whole calls of `ops.dense` on NumPy arrays, on the CPU, beside NumPy's own product.

Usage: python benchmarks/host_arrays.py [LOG]
With a log, it first tunes there what that lacks.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np

import autotune
from autotune import ops

TARGET = "opencl:cpu"
SHAPES = ((1000, 1000, 1000), (1024, 1024, 1024), (1, 1000, 2048), (1, 4096, 4096))


def burst(call) -> float:
    time.sleep(0.2)  # until the other side's threads have stopped spinning
    times = []
    for _ in range(12):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    if logs := sys.argv[1:]:
        autotune.tune([f"dense:m={m},n={n},k={k}" for m, n, k in SHAPES], target=TARGET, trials=48, log=logs[0])
        autotune.use_logs(logs[0])
    for m, n, k in SHAPES:
        x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((m, k), (n, k)))
        calls = partial(ops.dense, x, w, target=TARGET), partial(np.matmul, x, w.T)
        ours, theirs = np.median([list(map(burst, calls)) for _ in range(9)], axis=0)
        print(f"{m} x {n} x {k}: {ours * 1e3:.2f} ms, NumPy {theirs * 1e3:.2f}, ratio {theirs / ours:.2f}")
