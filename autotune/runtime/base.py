"""What a back end provides."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from autotune.spec.device import DeviceInfo
from autotune.spec.program import Launch, Program

Handle = Any  # device memory as a kernel takes it: an address on CUDA, a buffer on OpenCL
Stream = Any  # a CUDA stream's handle, or an OpenCL queue
Buffers = Mapping[str, Handle]


class Allocation(Protocol):
    """Device memory that lives as long as this object."""

    handle: Handle

    def part(self, offset: int, nbytes: int) -> Handle:
        """`offset` is a multiple of the device's `part_alignment`."""


class DeviceKernel(Protocol):
    def launch(self, buffers: Buffers, stream: Stream) -> None: ...


class Device(Protocol):
    """Copies and fills go to `stream`; `upload` and `download` also wait."""

    info: DeviceInfo
    part_alignment: int

    def __hash__(self) -> int: ...

    @property
    def stream(self) -> Stream: ...

    def is_current(self) -> bool:
        """Whether `current` can be left out."""

    def current(self) -> AbstractContextManager[None]:
        """Surrounds any use of the device, or of its kernels."""

    def compile(self, source: str) -> bytes: ...

    def load(self, launch: Launch, binary: bytes) -> DeviceKernel: ...

    def collect_garbage(self) -> None:
        """Frees what nothing refers to any more. Not to be called during a graph capture."""

    def allocate(self, nbytes: int) -> Allocation: ...

    def upload(self, target: Handle, data: NDArray[np.uint8]) -> None: ...

    def download(self, source: Handle, nbytes: int) -> NDArray[np.uint8]: ...

    def copy(self, target: Handle, source: Handle, nbytes: int) -> None: ...

    def fill(self, target: Handle, byte: int, nbytes: int) -> None: ...

    def synchronize(self, stream: Stream) -> None: ...

    def timer(self, enqueue: Callable[[Stream], None]) -> Callable[[], float]:
        """A function that runs what `enqueue` launches, back to back, and returns the seconds."""


class Executable:
    """A program loaded on a device."""

    def __init__(self, device: Device, program: Program, binaries: Sequence[bytes] | None = None) -> None:
        binaries = binaries or [device.compile(launch.source) for launch in program.launches]
        kernels = list(map(device.load, program.launches, binaries))
        self.program = program
        self._prepare, self._run = kernels[: len(program.prepare)], kernels[len(program.prepare) :]

    def prepare(self, buffers: Buffers, stream: Stream) -> None:
        for kernel in self._prepare:
            kernel.launch(buffers, stream)

    def run(self, buffers: Buffers, stream: Stream) -> None:
        for kernel in self._run:
            kernel.launch(buffers, stream)


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
