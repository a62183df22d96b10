"""A program: kernels as source, and how to launch them on which buffers."""

from dataclasses import dataclass, replace
from typing import Literal

# A `packed` buffer is written once by the `prepare` launches, from `constant` ones.
Role = Literal["input", "constant", "packed", "scratch", "output"]

ALIGNMENT = 16  # bytes; every buffer's address is a multiple of it


@dataclass(frozen=True)
class Buffer:
    name: str
    nbytes: int
    role: Role


@dataclass(frozen=True)
class Window:
    """How an im2col tensor map walks an image. Each pair is (width, height)."""

    lower: tuple[int, int]
    upper: tuple[int, int]
    stride: tuple[int, int]


@dataclass(frozen=True)
class TensorMap:
    """The recipe for a CUDA tensor map. Axes run innermost first."""

    buffer: str
    dtype: str  # an element type, or "tf32"
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every axis but the first
    box: tuple[int, ...]  # with a window: (channels, pixels)
    swizzle_bytes: int
    window: Window | None = None


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    arguments: tuple[str | TensorMap, ...]  # a string names a buffer
    grid: tuple[int, ...]  # in blocks
    block: tuple[int, ...]
    shared_bytes: int = 0  # CUDA's dynamic shared memory
    cluster: int = 1
    dependent: bool = False  # may start before the kernel ahead of it ends, and waits for that one itself


@dataclass(frozen=True)
class Program:
    buffers: tuple[Buffer, ...]
    prepare: tuple[Launch, ...]
    run: tuple[Launch, ...]

    @property
    def launches(self) -> tuple[Launch, ...]:
        return self.prepare + self.run

    def with_role(self, *roles: Role) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.role in roles)

    def without_dependent_launch(self) -> "Program":
        return replace(self, run=tuple(replace(launch, dependent=False) for launch in self.run))
