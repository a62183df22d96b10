"""A stage whose kernel a user wrote."""

import hashlib
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from autotune.codegen.profile import Profile
from autotune.language.definition import Definition
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError
from autotune.spec.program import Launch

# A macro may name the file too, as in `#include HEADER`.
_INCLUDED = re.compile(r'#\s*(?:include|define\s+\w+)\s*["<]([^">\n\0]+)[">]')


@dataclass(frozen=True)
class Source:
    """A CUDA or OpenCL kernel `name` in `text`, which takes each input, and then each output that updates none.

    A scalar comes by value, and an array as a pointer.

    `grid` counts blocks (work-groups) in both languages. `shared_bytes` is CUDA's dynamic shared memory.
    """

    text: str
    name: str
    grid: int | Sequence[int]
    block: int | Sequence[int]
    defines: Mapping[str, int | float | str] = field(default_factory=dict)
    shared_bytes: int = 0

    def launch(self, arguments: tuple[str, ...], float_suffix: str = "f") -> Launch:
        grid, block = (_dimensions(what, getattr(self, what)) for what in ("grid", "block"))
        rank = max(len(grid), len(block))
        head = "".join(_define(name, value, float_suffix) for name, value in self.defines.items())
        if included := _included(head + self.text):  # every compile cache goes by the text alone
            head += f"#define AUTOTUNE_INCLUDED_{_digest(included)}\n"
        text = f"{head}#line 1\n{self.text}"
        return Launch(self.name, text, arguments, (*grid, 1, 1)[:rank], (*block, 1, 1)[:rank], int(self.shared_bytes))


def launch_for(source: Source, definition: Definition) -> Launch:
    """Where it gives float64, a float among its defines is a double."""
    tensors = [each for each in definition.inputs + definition.outputs if not each.updates]
    is_double = any(each.dtype == "float64" for each in definition.outputs)
    launch = source.launch(tuple(each.name for each in tensors), "" if is_double else "f")
    types = tuple(each.dtype if each.by_value else "" for each in tensors)
    return replace(launch, value_types=types) if any(types) else launch


def _included(text: str) -> list[str]:
    """The files that it may include, nested ones too. A name is looked for beside its includer, and from here."""
    found: dict[Path, str] = {}
    waiting = [(text, Path())]
    for own, folder in waiting:
        for path in (start / name for name in _INCLUDED.findall(own) for start in (folder, Path())):
            with suppress(OSError):  # the compiler reports it, if the file is needed
                if path.is_file() and path.resolve() not in found:
                    found[path.resolve()] = content = path.read_text("latin-1")
                    waiting.append((content, path.parent))
    return list(found.values())


def _digest(parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def source_digest(stages: Iterable[object]) -> str:
    """Of the hand-written kernels among the stages, and how they are launched. Empty where there is none."""
    kernels = [stage.kernel for stage in stages if isinstance(stage, SourceStage)]
    parts = [(each.name, each.source, each.grid, each.block, each.shared_bytes) for each in kernels]
    return _digest(parts) if parts else ""


def _dimensions(what: str, given: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Sequence) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, numbers.Integral) and size >= 1 for size in sizes):
        raise AutotuneError(f"a Source's {what} is one to three positive whole numbers, not {given!r}")
    return tuple(map(int, sizes))


def _define(name: str, value: int | float | str, float_suffix: str) -> str:
    text = _literal(value, float_suffix) if isinstance(value, numbers.Real) else value
    if not name.isidentifier() or not isinstance(text, str) or any(mark in text for mark in "\r\n\\"):
        raise AutotuneError(f"a define is an identifier and a number or one line of text, not {name!r}: {value!r}")
    return f"#define {name} {text}\n"


def _literal(number: numbers.Real, float_suffix: str) -> str:
    if isinstance(number, numbers.Integral):
        return str(int(number))
    if math.isfinite(value := float(number)):
        return f"{value}{float_suffix}"
    sign = 0.0 if math.isnan(value) else math.copysign(1, value)
    return f"({sign}{float_suffix} / 0.0{float_suffix})"  # NVRTC has no header that names these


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
