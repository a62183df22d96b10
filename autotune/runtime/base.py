"""What a back end provides."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from autotune.spec.device import DeviceInfo
from autotune.spec.errors import CompileError, DeviceError
from autotune.spec.program import Launch
from autotune.spec.sizes import Sizes

Handle = Any  # device memory as a kernel takes it: an address on CUDA, a buffer on OpenCL
Stream = Any  # a CUDA stream's handle, or an OpenCL queue
Buffers = Mapping[str, Handle]


class Allocation(Protocol):
    """Device memory that lives as long as this object."""

    handle: Handle

    def part(self, offset: int, nbytes: int) -> Handle:
        """`offset` is a multiple of the device's `part_alignment`."""


class DeviceKernel(Protocol):
    def launch(self, arguments: tuple[Handle, ...], stream: Stream, sizes: Sizes | None = None, /) -> Any: ...


Call = tuple[DeviceKernel, tuple[Handle, ...]]  # with its arguments


class Timer(Protocol):
    def __call__(self, reset: Callable[[], None] = ...) -> float:
        """Runs some launches back to back, and gives the seconds. `reset` comes before any run, and is not timed."""


class Device(Protocol):
    """Copies and fills go to `stream`; `upload` and `download` also wait."""

    info: DeviceInfo
    binary_format: str  # equal for devices that load each other's compiled kernels
    part_alignment: int
    memory_bytes: int  # the most that arrays on it can take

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

    def by_value(self, data: bytes) -> Handle:
        """A scalar as a kernel takes it, in the place of a handle."""

    def upload(self, target: Handle, data: NDArray[np.uint8]) -> None: ...

    def download(self, source: Handle, nbytes: int) -> NDArray[np.uint8]: ...

    def copy(self, target: Handle, source: Handle, nbytes: int) -> None: ...

    def fill(self, target: Handle, byte: int, nbytes: int) -> None: ...

    def synchronize(self, stream: Stream) -> None: ...

    def timer(self, enqueue: Callable[[Stream], None]) -> Timer: ...

    def time_in_turns(self, timers: Sequence[Timer]) -> list[float]:
        """What calling each of its timers would give. One may come several times."""

    def profile(self, calls: Sequence[Call], sizes: Sizes, rounds: int) -> list[float]:
        """The seconds that each call adds to the time of those before it, as a median of the rounds."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def refuse_fork(starter: int) -> None:
    """A driver's threads stay with the process that started it, and a child would wait for them forever."""
    if os.getpid() != starter:
        raise DeviceError("a device cannot be used in a process forked after its driver started: use the spawn method")


def check_parameters(launch: Launch, count: int) -> None:
    if count != len(launch.arguments) + len(launch.scalars):
        needed = f"a pointer to each of {', '.join(launch.buffers)}"
        if launch.value_types:
            needed = ", ".join(parameter_form(launch, position) for position in range(len(launch.arguments)))
        raise CompileError(
            f"kernel {launch.name} has {count} parameters, but must have {len(launch.buffers)}: {needed}"
        )


def parameter_form(launch: Launch, position: int, pointer: str = "a pointer") -> str:
    dtype = launch.by_value.get(position)
    return f"{launch.buffers[position]} as {f'one {dtype} by value' if dtype else pointer}"


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
