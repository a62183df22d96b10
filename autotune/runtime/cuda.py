"""A CUDA device, in the primary context that CuPy and PyTorch also use."""

import os
import statistics
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from autotune.runtime.base import Call, Timer, refuse_fork
from autotune.runtime.cuda_driver import ok
from autotune.runtime.cuda_kernel import CudaKernel
from autotune.runtime.memory import host_bytes
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import DeviceError
from autotune.spec.program import Launch
from autotune.spec.sizes import Sizes

_POOL_BYTES = 2 << 30  # above this, unused memory goes back to the device
_CAPTURING = threading.RLock()  # waiting for a whole device, on any thread, would break a capture


def device_count() -> int:
    try:
        ok(driver.cuInit(0))
    except (RuntimeError, OSError) as error:
        raise DeviceError("no NVIDIA driver was found, or it is older than 525 (CUDA 12)") from error
    return ok(driver.cuDeviceGetCount())


def identity(ordinal: int) -> str:
    return bytes(ok(driver.cuDeviceGetUuid(ok(driver.cuDeviceGet(ordinal)))).bytes).hex()


def _compiler(capability: int) -> ModuleType:
    """Imported only here, because a saved network runs without it."""
    from autotune.runtime import nvrtc

    nvrtc.check_suits(capability, ok(driver.cuDriverGetVersion()) // 1000)
    return nvrtc


def describe(ordinal: int) -> DeviceInfo:
    card = _card(ordinal)
    return replace(card, driver=f"{card.driver}, NVRTC {_compiler(card.capability).version()}")


def _card(ordinal: int) -> DeviceInfo:
    device = ok(driver.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        return ok(
            driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        )

    version = ok(driver.cuDriverGetVersion())
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    return DeviceInfo(
        kind="cuda",
        name=ok(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip(),
        compute_units=attribute("MULTIPROCESSOR_COUNT"),
        max_threads=attribute("MAX_THREADS_PER_BLOCK"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        cache_bytes=attribute("L2_CACHE_SIZE"),
        clock_hz=attribute("CLOCK_RATE") * 1e3 or 1e9,
        bytes_per_second=attribute("MEMORY_CLOCK_RATE") * 2e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 or 2e11,
        capability=capability,
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
    )


class _Allocation:
    def __init__(self, address: int) -> None:
        self.handle = address

    def part(self, offset: int, nbytes: int) -> int:
        return self.handle + offset


class _GraphTimer:
    def __init__(self, device: "CudaDevice", enqueue: Callable[[int], None]) -> None:
        self._device, self.graph = device, device.capture(enqueue, owner=self)

    def __call__(self, reset: Callable[[], None] = lambda: None) -> float:
        return self._device.time_in_turns([self], reset)[0]


class CudaDevice:
    """Its methods, and its kernels' launches, need its context to be `current`."""

    part_alignment = 1024

    def __init__(self, ordinal: int) -> None:
        self.info, self._ordinal = _card(ordinal), ordinal
        self.binary_format = self.info.architecture
        self._context = ok(driver.cuDevicePrimaryCtxRetain(ok(driver.cuDeviceGet(ordinal))))
        self._context_id: int | None = int(self._context)
        self._starter = os.getpid()
        # Managed arrays may spill into the host's memory.
        self.memory_bytes = ok(driver.cuDeviceTotalMem(ok(driver.cuDeviceGet(ordinal)))) + host_bytes()
        # The collector can strike at any time, and freeing would then break a graph capture in progress.
        self._garbage: list[Callable[[], object]] = []
        self._busy_garbage: list[Callable[[], object]] = []  # that some stream may still use
        os.register_at_fork(after_in_child=lambda: setattr(self, "_context_id", None))

    def is_current(self) -> bool:
        return self._context_id is not None and int(driver.cuCtxGetCurrent()[1]) == self._context_id

    @contextmanager
    def current(self) -> Iterator[None]:
        refuse_fork(self._starter)
        ok(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @cached_property
    def stream(self) -> int:
        return int(ok(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    @cached_property
    def _capture_stream(self) -> int:
        """Not `stream`, where other threads' work would be captured too."""
        return int(ok(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    @cached_property
    def _pool(self) -> Any:
        """Plain allocations would take longer than the rest of a trial. None where the device has no pools."""
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._ordinal
        status, pool = driver.cuMemPoolCreate(properties)
        if status:
            return None
        kept = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        ok(driver.cuMemPoolSetAttribute(pool, kept, driver.cuuint64_t(_POOL_BYTES)))
        return pool

    def free_with(self, owner: object, free: Callable[[Any], object], handle: Any) -> None:
        weakref.finalize(owner, self._garbage.append, partial(free, handle))

    def free_when_idle(self, owner: object, free: Callable[[Any], object], handle: Any) -> None:
        """For what any stream may be using when its owner goes."""
        weakref.finalize(owner, self._busy_garbage.append, partial(free, handle))

    def collect_garbage(self) -> None:
        if not (self._garbage or self._busy_garbage):
            return
        with _CAPTURING:
            if (count := len(self._busy_garbage)) and not driver.cuCtxSynchronize()[0]:
                self._garbage += [self._busy_garbage.pop(0) for _ in range(count)]
            while self._garbage:
                self._garbage.pop()()

    def compile(self, source: str) -> bytes:
        return _compiler(self.info.capability).compile_cubin(source, self.info.architecture)

    def load(self, launch: Launch, binary: bytes) -> CudaKernel:
        # Relaxed mode lets a kernel load while a graph is being captured.
        mode = ok(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            module = ok(driver.cuModuleLoadData(binary))
            kernel = CudaKernel(launch, module)
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
        self.free_when_idle(kernel, driver.cuModuleUnload, module)
        return kernel

    def allocate(self, nbytes: int) -> _Allocation:
        self.collect_garbage()
        if self._pool is None:
            address, free = ok(driver.cuMemAlloc(max(1, nbytes))), driver.cuMemFree
        else:
            address = ok(driver.cuMemAllocFromPoolAsync(max(1, nbytes), self._pool, self.stream))
            free = lambda handle: driver.cuMemFreeAsync(handle, self.stream)  # noqa: E731
        allocation = _Allocation(int(address))
        self.free_with(allocation, free, allocation.handle)
        return allocation

    def by_value(self, data: bytes) -> int:
        """It lies where an address would, and the driver reads as many bytes as the parameter has."""
        return int.from_bytes(data, "little")

    def upload(self, target: int, data: NDArray[np.uint8]) -> None:
        ok(driver.cuMemcpyHtoDAsync(target, data.ctypes.data, data.nbytes, self.stream))
        self.synchronize(self.stream)

    def download(self, source: int, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        ok(driver.cuMemcpyDtoHAsync(data.ctypes.data, source, nbytes, self.stream))
        self.synchronize(self.stream)
        return data

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ok(driver.cuMemcpyDtoDAsync(target, source, nbytes, self.stream))

    def fill(self, target: int, byte: int, nbytes: int) -> None:
        ok(driver.cuMemsetD8Async(target, byte, nbytes, self.stream))

    def synchronize(self, stream: int) -> None:
        ok(driver.cuStreamSynchronize(stream))

    def capture(self, enqueue: Callable[[int], None], owner: object) -> Any:
        """An executable graph of what `enqueue` launches. It lives as long as `owner`."""
        with _CAPTURING:
            stream = self._capture_stream
            ok(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                enqueue(stream)
            finally:
                captured = driver.cuStreamEndCapture(stream)
        graph = ok(driver.cuGraphInstantiate(ok(captured), 0))
        ok(driver.cuGraphDestroy(ok(captured)))
        self.free_with(owner, driver.cuGraphExecDestroy, graph)
        return graph

    def timer(self, enqueue: Callable[[int], None]) -> Timer:
        return _GraphTimer(self, enqueue)

    def time_in_turns(self, timers: Sequence[Any], reset: Callable[[], None] = lambda: None) -> list[float]:
        """An untimed replay keeps the device busy while the host submits the first, and each does so for the next."""
        stream, events = self.stream, [ok(driver.cuEventCreate(0)) for _ in range(len(timers) + 1)]
        try:
            reset()
            for timer in timers[:1]:
                ok(driver.cuGraphLaunch(timer.graph, stream))
            reset()
            ok(driver.cuEventRecord(events[0], stream))
            for timer, end in zip(timers, events[1:], strict=True):
                ok(driver.cuGraphLaunch(timer.graph, stream))
                ok(driver.cuEventRecord(end, stream))
            self.synchronize(stream)
            return [ok(driver.cuEventElapsedTime(*pair)) / 1e3 for pair in pairwise(events)]
        finally:
            for event in events:
                driver.cuEventDestroy(event)

    def profile(self, calls: Sequence[Call], sizes: Sizes, rounds: int) -> list[float]:
        """Times graphs that grow by one kernel, since an event between two would end their overlap.

        Each starts with all the calls, or a short one would find its weights in the cache.
        """

        def enqueue(count: int, stream: int) -> None:
            for kernel, arguments in (*calls, *calls[:count]):
                kernel.launch(arguments, stream, sizes)

        added, shorter = [], self.timer(partial(enqueue, 0))
        for count in range(1, len(calls) + 1):
            longer = self.timer(partial(enqueue, count))
            added.append(statistics.median(longer() - shorter() for _ in range(rounds)))
            shorter = longer
            self.collect_garbage()
        return added
