"""A stage whose kernel a user wrote."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.codegen.profile import Profile
from autotune.language.definition import Definition
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError
from autotune.spec.program import Launch


@dataclass(frozen=True)
class Source:
    """A CUDA or OpenCL kernel `name` in `text`, which takes a pointer to each input and then to each output.

    `grid` counts blocks (work-groups) in both languages. `shared_bytes` is CUDA's dynamic shared memory.
    """

    text: str
    name: str
    grid: int | Sequence[int]
    block: int | Sequence[int]
    defines: Mapping[str, int | float | str] = field(default_factory=dict)
    shared_bytes: int = 0

    def launch(self, arguments: tuple[str, ...]) -> Launch:
        grid, block = (_dimensions(what, getattr(self, what)) for what in ("grid", "block"))
        rank = max(len(grid), len(block))
        text = "".join(_define(name, value) for name, value in self.defines.items()) + "#line 1\n" + self.text
        return Launch(self.name, text, arguments, (*grid, 1, 1)[:rank], (*block, 1, 1)[:rank], int(self.shared_bytes))


def _dimensions(what: str, given: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Sequence) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, numbers.Integral) and size >= 1 for size in sizes):
        raise AutotuneError(f"a Source's {what} is one to three positive whole numbers, not {given!r}")
    return tuple(map(int, sizes))


def _define(name: str, value: int | float | str) -> str:
    text = (
        str(int(value)) if isinstance(value, numbers.Integral) else f"{value}f" if isinstance(value, float) else value
    )
    if not name.isidentifier() or not isinstance(text, str) or any(mark in text for mark in "\r\n\\"):
        raise AutotuneError(f"a define is an identifier and a number or one line of text, not {name!r}: {value!r}")
    return f"#define {name} {text}\n"


class _Emitted(NamedTuple):
    given: Launch
    tensors: dict[str, Tensor]

    def launch(self) -> Launch:
        return self.given


@dataclass(frozen=True)
class SourceStage:
    definition: Definition
    kernel: Launch
    knobs: tuple[float, ...]  # all that the cost model can know of the code

    @property
    def output(self) -> Tensor:
        return self.definition.output

    def profile(self, device: DeviceInfo) -> Profile:
        """Taken to be as good as its launch shape allows, so that it is tried beside generated kernels."""
        blocks, per_cycle = math.prod(self.kernel.grid), 4 * device.vector_lanes if device.is_cpu else 256
        cycles = self.definition.flops / blocks / per_cycle
        threads = math.prod(self.kernel.block)
        return Profile(blocks, threads, self.kernel.shared_bytes, 32, cycles, 0, self.definition.nbytes, 0)

    def emit(self, device: DeviceInfo, overlap: str | None) -> _Emitted:
        return _Emitted(self.kernel, {})
