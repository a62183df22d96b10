"""What a measurer is asked and answers. All of it is plain data."""

import statistics
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

from autotune.spec.device import DeviceInfo
from autotune.spec.program import Program

Status = Literal["ok", "compile_error", "runtime_error", "wrong_result", "timeout"]


@dataclass(frozen=True, eq=False)
class Problem:
    """Inputs and the right output. With a tolerance, `expected` is float32; without, it is the exact bytes."""

    inputs: dict[str, memoryview]
    expected: memoryview
    dtype: str  # of the first output
    tolerance: float
    further: tuple[tuple[str, int], ...] = ()  # the dtype and elements of any more, which follow it in `expected`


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
