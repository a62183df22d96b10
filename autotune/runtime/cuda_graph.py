"""Launches recorded once and replayed on any stream."""

from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from autotune.runtime.cuda import CudaDevice
from autotune.runtime.cuda_driver import ok

Copy = tuple[int, int, int]  # target, source, bytes


class CudaGraph:
    """The launches keep their own memory, so replays on different streams take turns."""

    def __init__(self, device: CudaDevice, enqueue: Callable[[int], None]) -> None:
        self._device = device
        self._graph: Any = device.capture(enqueue, owner=self)
        self._done = ok(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        device.free_with(self, driver.cuEventDestroy, self._done)

    def replay(self, stream: int, before: Sequence[Copy], after: Sequence[Copy]) -> None:
        ok(driver.cuStreamWaitEvent(stream, self._done, 0))
        for copy in before:
            ok(driver.cuMemcpyDtoDAsync(*copy, stream))
        ok(driver.cuGraphLaunch(self._graph, stream))
        for copy in after:
            ok(driver.cuMemcpyDtoDAsync(*copy, stream))
        ok(driver.cuEventRecord(self._done, stream))
        ok(driver.cuStreamWaitEvent(self._device.stream, self._done, 0))  # memory is freed on that stream
