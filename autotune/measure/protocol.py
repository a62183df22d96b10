"""What a measurer is asked and answers. All of it is plain data."""

import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Literal, Protocol
from weakref import WeakKeyDictionary

from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import DTYPES
from autotune.spec.program import Program

Status = Literal["ok", "compile_error", "runtime_error", "wrong_result", "timeout"]


def expected_type(dtype: str) -> str:
    """In which an output's values are expected, where there is a tolerance."""
    return "float32" if DTYPES[dtype].is_float and dtype != "float64" else dtype


@dataclass(frozen=True, eq=False)
class Problem:
    """Inputs and the right outputs. With a tolerance they have their `expected_type`, else the exact bytes."""

    inputs: dict[str, memoryview]
    expected: memoryview
    dtype: str  # of the first output
    tolerance: float
    further: tuple[tuple[str, int], ...] = ()  # the dtype and elements of any more, which follow it in `expected`
    margins: bytes = b""  # if any: a float32 for each element, by which it may be further off, or less far


def sliced(whole: Problem, inputs: Mapping[str, int], expected: int) -> Problem:
    """The first bytes of each array."""
    parts = {name: whole.inputs[name][:nbytes] for name, nbytes in inputs.items()}
    part = replace(whole, inputs=parts, expected=whole.expected[:expected])
    WHOLES[part] = whole
    return part


# A measurer that holds the whole need not be sent a slice's bytes.
WHOLES = WeakKeyDictionary[Problem, Problem]()


@dataclass(frozen=True)
class Measurement:
    status: Status
    seconds: tuple[float, ...] = ()
    message: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Measurer(Protocol):
    """A future fails, rather than give a measurement, where the fault is the surroundings' and no program's."""

    device: DeviceInfo

    @property
    def parallelism(self) -> int:
        """How many programs in flight keep it busy."""

    @property
    def shares_host(self) -> bool:
        """Whether work on this machine's cores would disturb a timing."""

    def submit(self, problem: Problem, programs: Sequence[Program]) -> list[Future[Measurement]]: ...

    def compare(self, problem: Problem, programs: Sequence[Program]) -> Future[list[Measurement]]:
        """Times the programs at length, in turns, so that drift treats them alike."""

    def forget(self, problem: Problem) -> None:
        """Drops a problem, and whatever was submitted for it and has not started."""

    def close(self) -> None: ...
