"""One line of a log.

Unknown keys and spellings fail here, so that `lines` can tidy them: "Confirmed" must not pass for a key left out.
"""

from collections.abc import Mapping
from functools import lru_cache
from time import time
from typing import Annotated, Literal, cast

import msgspec

from autotune.measure.protocol import Measurement, Status
from autotune.operators.task import Task
from autotune.schedule.knobs import KnobValue, parse_value
from autotune.spec.device import DeviceInfo
from autotune.spec.version import VERSION

FORMAT_VERSION = 1
RANGE_VERSION = 2  # for a range's records: an older reader would keep those of a user's range, and drop their `at`
_LONGEST_MESSAGE = 2000
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # and so finite
_Kind = Literal["cuda", "opencl"]


@lru_cache(maxsize=256)
def _folded(name: str) -> str:
    return " ".join(name.lower().split())


class Target(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    kind: _Kind
    device: str
    compute_units: int = 0  # tells a slice of a card from the whole; zero if unknown
    driver: str = ""

    @staticmethod
    def of(device: DeviceInfo) -> "Target":
        return Target(cast(_Kind, device.kind), device.name, device.compute_units, device.driver)

    @property
    def model(self) -> tuple[str, str, int]:
        """Equal for devices whose records stand for each other."""
        return self.kind, _folded(self.device), self.compute_units

    def is_model_of(self, device: DeviceInfo) -> bool:
        return self.model == (device.kind, _folded(device.name), self.compute_units and device.compute_units)

    def is_sibling_of(self, device: DeviceInfo) -> bool:
        """Another card with as many compute units, as an H100 is to an H200."""
        is_alike = (self.kind, self.compute_units) == (device.kind, device.compute_units)
        return is_alike and not device.is_cpu and not self.is_model_of(device)


class Input(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    workload: str
    target: Target
    definition: str = ""  # the digest of a user's definition
    at: dict[str, int] = {}  # the point of a range that was timed

    @property
    def task(self) -> Task:
        task = Task.parse(self.workload)
        if task.ranges or self.at:
            task.check(self.at)
        return task.pointed(self.at) if self.at else task

    @property
    def point(self) -> frozenset[tuple[str, int]]:
        return frozenset(self.at.items())


class Config(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    schedule: str
    knobs: Annotated[dict[str, KnobValue], msgspec.Meta(min_length=1)]
    source: str = ""  # the digest of the hand-written kernels that were checked

    @property
    def key(self) -> tuple[str, frozenset[tuple[str, KnobValue]]]:
        return self.schedule, frozenset(self.knobs.items())

    def tidied(self) -> "Config":
        """As the built-in schedules spell it, whatever an editor did to letter case, spaces and quotes."""
        knobs = {name.strip().lower(): parse_value(value) for name, value in self.knobs.items()}
        return Config(self.schedule.strip().lower(), knobs, self.source)


class Result(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    status: Status
    seconds: list[_Seconds] = []
    time: _Seconds = 0.0
    confirmed: bool = False  # a finalist timed again; not a trial
    message: str | msgspec.UnsetType = msgspec.UNSET
    # The seconds of nightly's control kernels at that moment.
    control: list[Annotated[float, msgspec.Meta(gt=0)]] | msgspec.UnsetType = msgspec.UNSET
    round: int | msgspec.UnsetType = msgspec.UNSET  # shared by the confirmations of one side-by-side comparison

    def __post_init__(self) -> None:
        if self.status == "ok" and not self.seconds:
            raise ValueError("an ok result needs its seconds")


class Record(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    version: int
    input: Input
    config: Config
    result: Result
    autotune_version: str = ""

    @staticmethod
    def of(
        task: Task,
        device: DeviceInfo,
        schedule: str,
        knobs: Mapping[str, KnobValue],
        measurement: Measurement,
        confirmed: bool,
        source: str = "",
    ) -> "Record":
        seconds = [float(f"{sample:.5g}") for sample in measurement.seconds]
        message = measurement.message[:_LONGEST_MESSAGE] or msgspec.UNSET
        result = Result(measurement.status, seconds, round(time(), 3), confirmed, message)
        return Record(
            RANGE_VERSION if task.point else FORMAT_VERSION,
            Input(str(task), Target.of(device), task.digest, dict(task.point or {})),
            Config(schedule, dict(knobs), source),
            result,
            VERSION,
        )

    @property
    def is_ok(self) -> bool:
        return self.result.status == "ok"

    @property
    def revokes(self) -> bool:
        """Whether its config's earlier records no longer stand."""
        return self.result.status == "wrong_result" or (self.result.confirmed and not self.is_ok)

    @property
    def seconds(self) -> float:
        """The median, never zero."""
        samples = sorted(self.result.seconds)
        middle = len(samples) // 2
        return max((samples[middle] + samples[~middle]) / 2, 1e-9)
