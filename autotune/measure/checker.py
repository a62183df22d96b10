"""Compares an output with the expected one on the device, so that only a summary comes back."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.measure.protocol import Problem, expected_type
from autotune.runtime.base import Device, DeviceKernel, Handle
from autotune.spec.dtypes import DTYPES, FLOATS
from autotune.spec.program import Launch

# Written apart from the generator, so that the two cannot share a mistake.
_READ = {
    "float32": ("float", "got[i]"),
    "bfloat16": ("unsigned short", "AS_FLOAT((unsigned)got[i] << 16)"),
    "float16": ("unsigned short", "HALF(got + i)"),
    "float8_e4m3fn": ("unsigned char", "from_8_bits(got[i], 3, 7, 0x7f)"),
    "float8_e5m2": ("unsigned char", "from_8_bits(got[i], 2, 15, 0x7c)"),
    **dict.fromkeys(("bool", "uint8"), ("unsigned char", "got[i]")),
    "int8": ("signed char", "got[i]"),
    **dict.fromkeys(("int16", "uint16"), ("short", "got[i]")),
    **dict.fromkeys(("int32", "uint32"), ("int", "got[i]")),
    **dict.fromkeys(("int64", "uint64"), ("wide", "got[i]")),
    "float64": ("double", "got[i]"),
}
# As a share of the largest value, which follows the count: a float could not hold every difference of doubles.
_DOUBLE_ERROR = "got[i] == want[i] ? 0.0f : (float)((got[i] - want[i]) / ((GLOBAL const double*)count)[1])"
_PRELUDE = {
    "cuda": """
#define KERNEL extern "C" __global__
#define DEVICE __device__
#define GLOBAL
#define ITEM (blockIdx.x * blockDim.x + threadIdx.x)
#define AS_FLOAT __uint_as_float
typedef long long wide;
__device__ float HALF(const unsigned short* at) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(*at)); return r; }
""",
    "opencl": """
#define KERNEL __kernel
#define DEVICE static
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
DEVICE inline float from_8_bits(int code, int bits, int bias, int first_special) {{
  int size = code & 0x7f, exponent = size >> bits, mantissa = size - (exponent << bits);
  float value = exponent ? (1 << bits) + mantissa : 2 * mantissa;
  value = size < first_special ? value * AS_FLOAT((127 + exponent - bias - bits) << 23) : 3e38f;
  return code > 0x7f ? -value : value;
}}
KERNEL void largest_error(GLOBAL const {got}* got, GLOBAL const {want}* want, GLOBAL const float* margins,
                          GLOBAL const wide* count, GLOBAL float* worst) {{
  float largest = 0.0f;
  for (wide first = (wide)ITEM * {run}; first < *count; first += {items} * {run})
    for (wide i = first; i < first + {run} && i < *count; ++i) {{
      float error = {error};
      error = error != error ? 3e38f : error < 0.0f ? -error : error;
      error = {beyond};
      largest = error > largest ? error : largest;
    }}
  worst[ITEM] = largest;
}}
KERNEL void any_difference(GLOBAL const unsigned* words, GLOBAL const wide* count, GLOBAL unsigned* found) {{
  const wide n = *count;
  unsigned bits = 0;
  for (wide first = (wide)ITEM * {run}; first < n; first += {items} * {run})
    for (wide i = first, end = first + {run} < n ? first + {run} : n; i < end; ++i) bits |= words[i] ^ words[n + i];
  if (bits) *found = 1;
}}
"""


def _items(is_cpu: bool) -> int:
    return 64 if is_cpu else 32768


def checker_source(kind: str, is_cpu: bool, problem: Problem, dtype: str) -> str:
    """For an output of that type. With no tolerance, it compares bytes."""
    got, value = _READ[dtype if problem.tolerance else "uint8"]
    want, error = got, "(float)((wide)got[i] - (wide)want[i])"
    if got == "double":
        want, error = got, _DOUBLE_ERROR
    elif problem.tolerance and DTYPES[dtype].is_float:
        want, error = "float", f"{value} == want[i] ? 0.0f : {value} - want[i]"
    beyond = "error - margins[i]" if problem.margins else "error"
    return _PRELUDE[kind] + _KERNEL.format(
        got=got, want=want, error=error, beyond=beyond, items=_items(is_cpu), run=4096 if is_cpu else 4
    )


def _kernel(device: Device, problem: Problem, dtype: str, name: str, *arguments: str) -> DeviceKernel:
    return _loaded(device, checker_source(device.info.kind, device.info.is_cpu, problem, dtype), name, arguments)


@cache
def _loaded(device: Device, source: str, name: str, arguments: tuple[str, ...]) -> DeviceKernel:
    info = device.info
    threads = 1 if info.is_cpu else min(64, 1 << info.max_threads.bit_length() - 1)  # it divides the items
    launch = Launch(name, source, arguments, (_items(info.is_cpu) // threads,), (threads,))
    return device.load(launch, device.compile(source))


def checkers(device: Device, problem: Problem) -> list["Checker"]:
    dtypes = [problem.dtype, *(dtype for dtype, _ in problem.further)]
    held = [np.dtype(expected_type(dtype) if problem.tolerance else "uint8") for dtype in dtypes]
    further_bytes = [size * each.itemsize for (_, size), each in zip(problem.further, held[1:], strict=True)]
    ends = np.cumsum([problem.expected.nbytes - sum(further_bytes), *further_bytes])
    parts = list(map(np.frombuffer, np.split(np.frombuffer(problem.expected, np.uint8), ends[:-1]), held))
    margins = np.split(np.frombuffer(problem.margins, np.float32), np.cumsum([part.size for part in parts])[:-1])
    return [Checker(device, problem, *output) for output in zip(dtypes, parts, margins, strict=True)]


def have_diverged(device: Device, problem: Problem, pair: Handle, nbytes: int) -> Callable[[], bool]:
    """A function that tells whether the first `nbytes` of `pair` differ from the next."""
    kernel = _kernel(device, problem, problem.dtype, "any_difference", "words", "count", "found")
    count, found = device.allocate(8), device.allocate(4)
    device.upload(count.handle, np.array([nbytes // 4], np.int64).view(np.uint8))

    def compare() -> bool:
        device.fill(found.handle, 0, 4)
        kernel.launch((pair, count.handle, found.handle), device.stream)
        return bool(device.download(found.handle, 4).any())

    return compare


class Checker:
    """For one output."""

    def __init__(
        self, device: Device, problem: Problem, dtype: str, expected: NDArray[Any], margins: NDArray[Any]
    ) -> None:
        self._device, self._tolerance = device, problem.tolerance if dtype in (*FLOATS, "float64") else 0
        self._kernel = _kernel(device, problem, dtype, "largest_error", "got", "want", "margins", "count", "worst")
        largest = max(expected.max(initial=0), -expected.min(initial=0)) if self._tolerance else 0
        if not np.isfinite(largest):  # ten times as slow
            largest = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        self._scale = max(float(largest), 1e-30)
        self._has_margins = bool(margins.size)
        self._summary_bytes = 4 * _items(device.info.is_cpu)
        self._memory = {"worst": device.allocate(self._summary_bytes)}
        count = np.array([expected.size], np.int64)
        if expected.dtype == np.float64:
            count, self._scale = np.append(count, np.float64(largest or 1e-300).view(np.int64)), 1.0
        for name, data in (("want", expected), ("margins", margins if margins.size else count), ("count", count)):
            self._memory[name] = device.allocate(data.nbytes)
            device.upload(self._memory[name].handle, data.view(np.uint8))

    def complaint(self, output: Handle) -> str | None:
        device = self._device
        buffers = {name: memory.handle for name, memory in self._memory.items()}
        self._kernel.launch((output, *(buffers[name] for name in ("want", "margins", "count", "worst"))), device.stream)
        worst = float(device.download(buffers["worst"], self._summary_bytes).view(np.float32).max())
        if worst >= 1e38 or (worst and not self._tolerance):
            return "some of the output is unwritten, not finite, or not the exact value"
        if (excess := worst / self._scale - self._tolerance) > 0 and self._has_margins:
            return f"an element is off by {excess:.2e} of the largest value more than its own bound allows"
        if excess > 0:
            return f"an error of {worst / self._scale:.2e} of the largest value, where {self._tolerance:g} is allowed"
        return None
