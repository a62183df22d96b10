"""Fully measured spaces, and a measurer that replays them, so that the search can be judged on any machine."""

import gzip
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from autotune.measure.protocol import Measurement, Problem
from autotune.operators.task import Task
from autotune.schedule.knobs import KnobValue
from autotune.schedule.space import Candidate, Space
from autotune.search.session import Session
from autotune.search.task_search import TaskSearch
from autotune.spec.device import DeviceInfo

FOLDER = Path(__file__).with_name("spaces")
NAMES = sorted(path.name.removesuffix(".json.gz") for path in FOLDER.glob("*.json.gz"))
# As they were before a space had them.
_LATER_KNOBS = {"turns": [False], "lend_registers": [False], "swap": [False], "preload": [0]}
_Result = TypeVar("_Result")


class RecordedSpace(msgspec.Struct, dict=True):
    """Every legal config of a schedule, with its knobs limited to the values in `allowed`."""

    workload: str
    device: DeviceInfo
    schedule: str
    allowed: dict[str, list[KnobValue]]
    knobs: list[str]
    rows: list[list[KnobValue | None]]  # each knob's value where the config has it, then nanoseconds

    def __post_init__(self) -> None:
        self.allowed |= {name: values for name, values in _LATER_KNOBS.items() if name not in self.knobs}

    @staticmethod
    def load(path: Path) -> "RecordedSpace":
        return msgspec.json.decode(gzip.decompress(path.read_bytes()), type=RecordedSpace)

    def save(self, path: Path) -> None:
        path.write_bytes(gzip.compress(msgspec.json.encode(self), mtime=0))

    @cached_property
    def space(self) -> Space:
        return Space(Task.parse(self.workload), self.device, [self.schedule], self.allowed)

    @cached_property
    def seconds(self) -> dict[frozenset[tuple[str, KnobValue]], float]:
        def config(row: list[KnobValue | None]) -> frozenset[tuple[str, KnobValue]]:
            knobs = {name: value for name, value in zip(self.knobs, row, strict=False) if value is not None}
            return self.space.restore(self.schedule, knobs).key[1]

        return {config(row): float(row[-1]) / 1e9 for row in self.rows if row[-1]}


@cache
def load(name: str) -> RecordedSpace:
    return RecordedSpace.load(FOLDER / f"{name}.json.gz")


@cache
def configs(name: str) -> list[tuple[Candidate, float]]:
    """Each candidate with its time."""
    recorded = load(name)
    return [(each, recorded.seconds[each.key[1]]) for each in recorded.space.grid() if each.key[1] in recorded.seconds]


def _done(result: _Result) -> Future[_Result]:
    future: Future[_Result] = Future()
    future.set_result(result)
    return future


class ReplayMeasurer:
    """Takes candidates where other measurers take programs, so that nothing is generated."""

    parallelism, shares_host = 1, True

    def __init__(self, recorded: RecordedSpace) -> None:
        self.device, self._seconds = recorded.device, recorded.seconds

    def _look_up(self, candidate: Candidate) -> Measurement:
        seconds = self._seconds.get(candidate.key[1])
        return Measurement("ok", (seconds,)) if seconds else Measurement("runtime_error", message="not recorded")

    def submit(self, problem: Problem, programs: Sequence[Any]) -> list[Future[Measurement]]:
        return [_done(self._look_up(candidate)) for candidate in programs]

    def compare(self, problem: Problem, programs: Sequence[Any]) -> Future[list[Measurement]]:
        return _done(list(map(self._look_up, programs)))

    def forget(self, problem: Problem) -> None:
        """It holds nothing."""

    def close(self) -> None:
        """It holds nothing."""


class ReplaySession(Session):
    def _untuned(self, search: TaskSearch) -> list[Candidate]:
        return []  # a shipped record would give the answer away

    def _problem(self, task: Task) -> Problem:
        return Problem({}, memoryview(b""), "", 0)

    def _programs(self, candidates: Sequence[Candidate]) -> list[Any]:
        return list(candidates)
