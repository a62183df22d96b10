"""Host time of an operator call on CUDA arrays, repeated or at a new size, beside PyTorch's own."""

import random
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
    view, q = x.T, array(1, 4, 64, 64)
    thirds = [array(1, 64, 3, 4, 64)[:, :, third].swapaxes(1, 2) for third in range(3)]
    calls = {
        "ops.dense": lambda: ops.dense(x, w, bias=bias),
        "ops.conv2d, fused": lambda: ops.conv2d(image, filters, bias=bias, pad=1, residual=residual, post="relu"),
        "ops.attention": lambda: ops.attention(q, q, q),
        "ops.attention, views": lambda: ops.attention(*thirds),
        "ops.contiguous": lambda: ops.contiguous(view),
    }
    if library == "PyTorch":
        calls["torch.nn.functional.linear"] = lambda: torch.nn.functional.linear(x, w, bias)
    for name, call in calls.items():
        print(f"{library:8} {name:28} {microseconds(call):5.1f} us")


def report_new_sizes() -> None:
    """Each call has a size that no call has had. The first few get kernels of their own, and are left out."""
    x, w = torch.randn(4096, 768, device="cuda", dtype=torch.half), torch.randn(768, 768, device="cuda").half()
    kernel, sizes = (
        autotune.build("dense:m=1..4096,n=768,k=768,dtype=float16"),
        random.Random(0).sample(range(1, 2048), 2000),
    )
    calls = {
        "ops.dense, a new size": ops.dense,
        "a built range, a new size": kernel,
        "linear, a new size": torch.nn.functional.linear,
    }
    for name, call in calls.items():
        times = []
        for view in [x[:m] for m in sizes]:
            start = time.perf_counter()
            call(view, w)
            times.append((time.perf_counter() - start) * 1e6)
            if len(times) % 50 == 0:
                torch.cuda.synchronize()
        median, slow = statistics.median(times[10:]), statistics.quantiles(times[10:], n=100)[-1]
        print(f"PyTorch  {name:28} {median:5.1f} us, and {slow:.0f} at the 99th percentile")


warnings.simplefilter("ignore", autotune.AutotuneWarning)
report("PyTorch", lambda *shape: torch.randn(shape, device="cuda", dtype=torch.half))
report("CuPy", lambda *shape: cupy.asarray(torch.randn(shape, dtype=torch.half).numpy()))
report_new_sizes()
