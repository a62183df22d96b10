"""Control kernels, whose times show whether the device itself is slower than it was.

They owe nothing to the generator, so a fault there cannot slow them too. Published records hold their times:
changing the work that they do would make those meaningless.
"""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from autotune.measure.protocol import Measurement, Problem
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import DeviceError
from autotune.spec.program import Buffer, Launch, Program

Compare = Callable[[Problem, Sequence[Program]], list[Measurement]]

_THREADS = 64
_FRESH_SECONDS = 3
_DIALECTS = {
    "cuda": {"kernel": 'extern "C" __global__', "space": "", "item": "blockIdx.x * blockDim.x + threadIdx.x"},
    "opencl": {"kernel": "__kernel", "space": "__global", "item": "get_global_id(0)"},
}
_SOURCE = """
{kernel} void control_copy({space} const unsigned* x, {space} unsigned* out) {{
  const int i = {item};
  out[i] = x[i];
}}
{kernel} void control_arithmetic({space} const unsigned* x, {space} unsigned* out) {{
  const int i = {item};
  float value = x[i] & 255;
  for (int step = 0; step < {steps}; ++step) value = value * 0.5f + 1.0f;
  out[i] = value == 1000.0f ? 0 : x[i];  // never 1000, but the compiler cannot know
}}
"""


class Control:
    """Three timings, bound by launching, by memory and by arithmetic."""

    def __init__(self, device: DeviceInfo, compare: Compare) -> None:
        source = _SOURCE.format(**_DIALECTS[device.kind], steps=8 if device.is_cpu else 512)
        words = 1 << (19 if device.is_cpu else 21)
        self._trials = [
            _copying(source, 4 * _THREADS, ["control_copy"]),
            _copying(source, words, ["control_copy", "control_arithmetic"]),
        ]
        self._compare = compare
        self._latest: list[Measurement] = []
        self._timed_at = -math.inf

    def time(self) -> list[Measurement]:
        """Raises `DeviceError` if one fails."""
        results = [result for trial in self._trials for result in self._compare(*trial)]
        for result in results:
            if result.status != "ok":
                raise DeviceError(f"a control kernel ends in {result.status}, so nothing is judged: {result.message}")
        self._latest, self._timed_at = results, time.monotonic()
        return results

    def baseline(self) -> list[float]:
        """For a record that is published now. Low samples, since noise in a baseline would hide a busy device."""
        results = self._latest if time.monotonic() - self._timed_at < _FRESH_SECONDS else self.time()
        return [float(f"{max(np.percentile(result.seconds, 25), 1e-9):.4g}") for result in results]

    def slowdown(self, baseline: Sequence[float]) -> float:
        """That of the worst hit, timed now. At least 1."""
        return max([1.0, *(now.median / then for now, then in zip(self.time(), baseline, strict=False))])


def _copying(source: str, words: int, kernels: Sequence[str]) -> tuple[Problem, list[Program]]:
    data = np.arange(words, dtype=np.uint32).view(np.uint8).data
    buffers = (Buffer("x", data.nbytes, "input"), Buffer("out", data.nbytes, "output"))
    launches = (Launch(name, source, ("x", "out"), (words // _THREADS,), (_THREADS,)) for name in kernels)
    return Problem({"x": data}, data, "uint32", 0), [Program(buffers, (), (launch,)) for launch in launches]
