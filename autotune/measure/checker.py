"""Compares an output with the expected one on the device, so that only a summary comes back."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.measure.protocol import Problem
from autotune.runtime.base import Device, DeviceKernel, Handle
from autotune.spec.program import Launch

# Written apart from the generator, so that the two cannot share a mistake.
_READ = {
    "float32": ("float", "got[i]"),
    "bfloat16": ("unsigned short", "AS_FLOAT((unsigned)got[i] << 16)"),
    "float16": ("unsigned short", "HALF(got + i)"),
}
_PRELUDE = {
    "cuda": """
#define KERNEL extern "C" __global__
#define GLOBAL
#define ITEM (blockIdx.x * blockDim.x + threadIdx.x)
#define AS_FLOAT __uint_as_float
typedef long long wide;
__device__ float HALF(const unsigned short* at) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(*at)); return r; }
""",
    "opencl": """
#define KERNEL __kernel
#define GLOBAL __global
#define ITEM get_global_id(0)
#define AS_FLOAT as_float
#define HALF(at) vload_half(0, (__global const half*)(at))
#if defined(__EMBEDDED_PROFILE__) && !defined(cles_khr_int64)
typedef int wide;
#else
typedef long wide;
#endif
""",
}
_KERNEL = """
KERNEL void largest_error(GLOBAL const {got}* got, GLOBAL const {want}* want,
                          GLOBAL const wide* count, GLOBAL float* worst) {{
  float largest = 0.0f;
  for (wide first = (wide)ITEM * {run}; first < *count; first += {items} * {run})
    for (wide i = first; i < first + {run} && i < *count; ++i) {{
      float error = {error};
      error = error != error ? 3e38f : error < 0.0f ? -error : error;
      largest = error > largest ? error : largest;
    }}
  worst[ITEM] = largest;
}}
"""


def _items(is_cpu: bool) -> int:
    return 64 if is_cpu else 32768


def checker_source(kind: str, is_cpu: bool, dtype: str | None) -> str:
    """With no `dtype`, it compares bytes."""
    got, value = _READ[dtype] if dtype else ("unsigned char", "")
    want, error = (
        ("float", f"{value} == want[i] ? 0.0f : {value} - want[i]")
        if dtype
        else (got, "got[i] != want[i] ? 3e38f : 0.0f")
    )
    return _PRELUDE[kind] + _KERNEL.format(
        got=got, want=want, error=error, items=_items(is_cpu), run=4096 if is_cpu else 4
    )


@cache
def _kernel(device: Device, dtype: str | None) -> DeviceKernel:
    info = device.info
    threads = 1 if info.is_cpu else min(64, 1 << info.max_threads.bit_length() - 1)  # it divides the items
    source = checker_source(info.kind, info.is_cpu, dtype)
    launch = Launch(
        "largest_error", source, ("got", "want", "count", "worst"), (_items(info.is_cpu) // threads,), (threads,)
    )
    return device.load(launch, device.compile(source))


def checkers(device: Device, problem: Problem) -> list["Checker"]:
    expected = np.frombuffer(problem.expected, np.float32 if problem.tolerance else np.uint8)
    outputs = [(problem.dtype, expected.size - sum(size for _, size in problem.further)), *problem.further]
    parts = np.split(expected, np.cumsum([size for _, size in outputs[:-1]], dtype=int))
    return [Checker(device, part, dtype, problem.tolerance) for part, (dtype, _) in zip(parts, outputs, strict=True)]


class Checker:
    """For one output."""

    def __init__(self, device: Device, expected: NDArray[Any], dtype: str, tolerance: float) -> None:
        self._device, self._tolerance = device, tolerance
        self._kernel = _kernel(device, dtype if tolerance else None)
        self._scale = max(float(np.abs(expected).max(where=np.isfinite(expected), initial=0)), 1e-30)
        self._summary_bytes = 4 * _items(device.info.is_cpu)
        self._memory = {"worst": device.allocate(self._summary_bytes)}
        for name, data in (("want", expected), ("count", np.array([expected.size], np.int64))):
            self._memory[name] = device.allocate(data.nbytes)
            device.upload(self._memory[name].handle, data.view(np.uint8))

    def complaint(self, output: Handle) -> str | None:
        device = self._device
        buffers = {name: memory.handle for name, memory in self._memory.items()}
        self._kernel.launch(buffers | {"got": output}, device.stream)
        worst = float(device.download(buffers["worst"], self._summary_bytes).view(np.float32).max())
        if worst >= 1e38:
            return "some of the output is unwritten, not finite, or not an exact copy"
        if worst > self._tolerance * self._scale:
            return f"an error of {worst / self._scale:.2e} of the largest value, where {self._tolerance:g} is allowed"
        return None
