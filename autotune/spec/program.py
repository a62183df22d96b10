"""A program: kernels as source, and how to launch them on which buffers.

In the program of a range, bytes, grids, scalars and the extents in tensor maps may be sizes. `at` makes them numbers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from autotune.spec.sizes import Sizes, bound, variables

# A `packed` buffer is written once by the `prepare` launches, from `constant` ones. A `scalar` is no memory: its
# bytes are the argument. An `updated` one is an input that is written too. An older server refuses those two roles.
Role = Literal["input", "constant", "packed", "scratch", "output", "scalar", "updated"]

ALIGNMENT = 16  # bytes; every buffer's address is a multiple of it
_MAP_TYPES = {"float32": "FLOAT32", "tf32": "TFLOAT32", "float16": "FLOAT16", "bfloat16": "BFLOAT16"}
_MAP_TYPES |= {"int32": "INT32"} | dict.fromkeys(("int8", "uint8", "float8_e4m3fn"), "UINT8")


def _at(extents: tuple[int, ...], sizes: Sizes) -> Any:
    return tuple(bound(each, sizes) for each in extents)


@dataclass(frozen=True)
class Buffer:
    name: str
    nbytes: int
    role: Role
    updates: str = ""  # of an output with no memory of its own: the `updated` buffer that launches write it to
    bits: int | None = None  # of a scalar that is the same in every call, and so is not passed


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
    start: int = 0  # bytes into the buffer

    @property
    def extents(self) -> tuple[int, ...]:
        """All that may be sizes: the shape, the strides, a window's corners and the start."""
        corners = (*self.window.lower, *self.window.upper) if self.window else ()
        return (*self.shape, *self.byte_strides, *corners, self.start)

    def at(self, sizes: Sizes) -> "TensorMap":
        window = self.window and Window(
            _at(self.window.lower, sizes), _at(self.window.upper, sizes), self.window.stride
        )
        shape, strides = _at(self.shape, sizes), _at(self.byte_strides, sizes)
        return replace(self, shape=shape, byte_strides=strides, window=window, start=bound(self.start, sizes))

    @property
    def in_cuda(self) -> tuple[str, str, str]:
        """The driver's names for its encoding function, its element type and its swizzle."""
        return (
            "cuTensorMapEncodeIm2col" if self.window else "cuTensorMapEncodeTiled",
            f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[self.dtype]}",
            f"CU_TENSOR_MAP_SWIZZLE_{f'{self.swizzle_bytes}B' if self.swizzle_bytes > 16 else 'NONE'}",
        )


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    arguments: tuple[str | TensorMap, ...]  # a string names a buffer
    grid: tuple[int, ...]  # in blocks; with none, nothing is launched
    block: tuple[int, ...]
    shared_bytes: int = 0  # CUDA's dynamic shared memory
    cluster: int = 1
    dependent: bool = False  # may start before the kernel ahead of it ends, and waits for that one itself
    scalars: tuple[int, ...] = ()  # 64-bit arguments after the others
    value_types: tuple[str, ...] = ()  # if some arguments are `scalar` buffers: the type of each, and "" for the others
    preloaded: tuple[int, ...] = ()  # the arguments that it reads before that wait, which that kernel must not write

    @property
    def extents(self) -> tuple[int, ...]:
        """All that may be sizes."""
        maps = (each.extents for each in self.arguments if isinstance(each, TensorMap))
        return sum(maps, self.grid + self.scalars)

    def at(self, sizes: Sizes) -> "Launch":
        arguments = tuple(each if isinstance(each, str) else each.at(sizes) for each in self.arguments)
        return replace(self, arguments=arguments, grid=_at(self.grid, sizes), scalars=_at(self.scalars, sizes))

    @property
    def buffers(self) -> tuple[str, ...]:
        """The one behind each argument."""
        return tuple(each if isinstance(each, str) else each.buffer for each in self.arguments)

    @property
    def by_value(self) -> dict[int, str]:
        """The type of each argument that is a scalar, by its position."""
        return {position: dtype for position, dtype in enumerate(self.value_types) if dtype}

    def renamed(self, names: Mapping[str, str]) -> "Launch":
        """On other buffers, where `names` has a new name."""
        arguments = (
            names.get(each, each)
            if isinstance(each, str)
            else replace(each, buffer=names.get(each.buffer, each.buffer))
            for each in self.arguments
        )
        return replace(self, arguments=tuple(arguments))

    def after_writes(self) -> "Launch":
        """For where the kernel ahead may write what it preloads."""
        return replace(self, dependent=False) if self.preloaded else self

    @property
    def is_hand_written(self) -> bool:
        """A user's text follows a directive that gives it its own line numbers."""
        return "#line 1" in self.source


@dataclass(frozen=True)
class Program:
    buffers: tuple[Buffer, ...]
    prepare: tuple[Launch, ...]
    run: tuple[Launch, ...]

    @property
    def launches(self) -> tuple[Launch, ...]:
        return self.prepare + self.run

    @property
    def given(self) -> tuple[Buffer, ...]:
        """What a call passes, in order."""
        return tuple(each for each in self.with_role("input", "constant", "scalar", "updated") if each.bits is None)

    @property
    def variables(self) -> dict[str, int]:
        return variables(*(each.nbytes for each in self.buffers), *(n for each in self.launches for n in each.extents))

    def at(self, sizes: Sizes) -> "Program":
        """With its variables replaced, by numbers or by other sizes."""
        buffers = tuple(replace(each, nbytes=bound(each.nbytes, sizes)) for each in self.buffers)
        prepare, run = ([each.at(sizes) for each in launches] for launches in (self.prepare, self.run))
        return Program(buffers, tuple(prepare), tuple(each for each in run if each.grid[0] != 0))

    def with_role(self, *roles: Role) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.role in roles)

    def without_dependent_launch(self) -> "Program":
        return replace(self, run=tuple(replace(launch, dependent=False) for launch in self.run))
