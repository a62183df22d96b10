"""Host time of a repeated operator call on CUDA arrays, beside PyTorch's own."""

import statistics
import time
import warnings

import cupy
import torch

import autotune
from autotune import ops


def microseconds(call) -> float:
    """In bursts short enough that the launch queue never fills."""
    bursts = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        bursts.append((time.perf_counter() - start) / 200 * 1e6)
    return statistics.median(bursts)


def report(library: str, array) -> None:
    x, w, bias = array(128, 256), array(256, 256), array(256)
    image, filters, residual = array(1, 14, 14, 256), autotune.constant(array(256, 3, 3, 256)), array(1, 14, 14, 256)
    view = x.T
    calls = {
        "ops.dense": lambda: ops.dense(x, w, bias=bias),
        "ops.conv2d, fused": lambda: ops.conv2d(image, filters, bias=bias, pad=1, residual=residual, post="relu"),
        "ops.contiguous": lambda: ops.contiguous(view),
    }
    if library == "PyTorch":
        calls["torch.nn.functional.linear"] = lambda: torch.nn.functional.linear(x, w, bias)
    for name, call in calls.items():
        print(f"{library:8} {name:28} {microseconds(call):5.1f} us")


warnings.simplefilter("ignore", autotune.AutotuneWarning)
report("PyTorch", lambda *shape: torch.randn(shape, device="cuda", dtype=torch.half))
report("CuPy", lambda *shape: cupy.asarray(torch.randn(shape, dtype=torch.half).numpy()))
