"""A program's launches, compiled and loaded."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

from autotune.runtime.base import Buffers, Device, DeviceKernel, Handle, Stream, usable_cores
from autotune.spec.program import Launch, Program
from autotune.spec.sizes import Sizes

Loaded = tuple[DeviceKernel, Callable[[Buffers], tuple[Handle, ...]]]  # and what picks its arguments


def compile_in_parallel(device: Device, program: Program, is_late: Callable[[], bool] = lambda: False) -> list[bytes]:
    """A binary for each launch, or a `TimeoutError` once it `is_late`."""

    def binary(source: str) -> bytes:
        if is_late():
            raise TimeoutError
        return device.compile(source)

    sources = list(dict.fromkeys(launch.source for launch in program.launches))
    with ThreadPoolExecutor(usable_cores() if device.info.kind == "cuda" else 1) as threads:  # PoCL takes one at a time
        binaries = dict(zip(sources, threads.map(binary, sources), strict=True))
    return [binaries[launch.source] for launch in program.launches]


def load(device: Device, launches: Sequence[Launch], binaries: Sequence[bytes] | None) -> list[Loaded]:
    """Launches that differ only in their buffers share a kernel."""
    kernels: dict[Launch, DeviceKernel] = {}
    loaded = []
    for position, launch in enumerate(launches):
        if (key := launch.renamed(dict.fromkeys(launch.buffers, ""))) not in kernels:
            kernels[key] = device.load(launch, binaries[position] if binaries else device.compile(launch.source))
        loaded.append((kernels[key], picker(launch.buffers)))
    return loaded


def picker(names: tuple[str, ...] | tuple[int, ...]) -> Callable[[Any], tuple[Any, ...]]:
    return itemgetter(*names) if len(names) > 1 else lambda buffers: tuple(buffers[name] for name in names)


def enqueue(launches: Sequence[Loaded], buffers: Buffers, stream: Stream, sizes: Sizes | None = None) -> None:
    for kernel, pick in launches:
        kernel.launch(pick(buffers), stream, sizes)
