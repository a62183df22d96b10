"""The messages between a tuner and a remote device: MessagePack maps, checked against these types as they are read.

A reader ignores fields that it does not know, so a new field with a default keeps `PROTOCOL` as it is. So does a
new call. Anything that an older peer would misread needs the next number. `Program`, `Measurement` and `DeviceInfo`
travel too, under the same rule.
"""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from autotune.measure.protocol import Measurement, Problem, expected_type
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import ELEMENT_TYPES, FLOATS, RESULT_TYPES, SIZES
from autotune.spec.errors import DeviceError
from autotune.spec.program import Program

PROTOCOL = 1
MOST_PROGRAMS = 32

Key = Annotated[str, Meta(min_length=1, max_length=64)]  # of a problem; the tuner draws it at random
Size = Annotated[int, Meta(gt=0)]
_Message = TypeVar("_Message", bound=Struct)


class MalformedMessage(DeviceError):
    pass


class Limits(Struct, frozen=True):
    message_bytes: int
    memory_bytes: int
    trial_seconds: float


class Offer(Struct, frozen=True):
    """A device that a server or a worker lends."""

    device: DeviceInfo
    target: str
    host: str
    parallelism: int
    version: str
    limits: Limits | None = None
    checks_types: bool = False  # whether it takes margins, and a tolerance with outputs that are not floats
    takes_scalars: bool = False  # whether it passes a launch's scalars, which a range's kernels have
    takes_any_arguments: bool = False  # whether it takes scalar and updated buffers, and outputs of all `RESULT_TYPES`


class Holding(Struct):
    problems: list[Key] = []


class ProblemHeader(Struct):
    """A problem without its data, which follows it: each input in this order, the expected output, any margins."""

    key: Key
    model: str
    inputs: list[tuple[str, Size]]
    expected_bytes: Size
    dtype: str
    tolerance: Annotated[float, Meta(ge=0)]
    further: tuple[tuple[str, Size], ...] = ()
    margin_bytes: int = 0

    def __post_init__(self) -> None:
        if not (self.tolerance or self.further or self.margin_bytes):
            return
        if not self.tolerance or not {self.dtype, *dict(self.further)} <= set(RESULT_TYPES):
            raise ValueError(f"outputs need a tolerance and one of the types {', '.join(RESULT_TYPES)}, or neither")
        first_bytes = self.expected_bytes - sum(size * SIZES[expected_type(dtype)] for dtype, size in self.further)
        first, rest = divmod(first_bytes, SIZES[expected_type(self.dtype)])
        if first <= 0 or rest or self.margin_bytes not in (0, 4 * (first + sum(size for _, size in self.further))):
            raise ValueError("the expected values or their margins do not fit the outputs")

    @property
    def has_types(self) -> bool:
        return bool(self.margin_bytes or (self.tolerance and {self.dtype, *dict(self.further)} - set(FLOATS)))

    @property
    def has_further_types(self) -> bool:
        """Those that only a hand-written kernel gives."""
        return bool(self.tolerance and {self.dtype, *dict(self.further)} - set(ELEMENT_TYPES))

    @property
    def sizes(self) -> list[int]:
        return [*(nbytes for _, nbytes in self.inputs), self.expected_bytes, *filter(None, [self.margin_bytes])]

    def problem(self, parts: list[memoryview]) -> Problem:
        inputs = {name: part for (name, _), part in zip(self.inputs, parts, strict=False)}
        expected, *margins = parts[len(self.inputs) :]
        return Problem(inputs, expected, self.dtype, self.tolerance, self.further, b"".join(margins))


class Chunk(Struct):
    data: bytes


class Trials(Struct):
    problem: Key
    programs: Annotated[list[Program], Meta(min_length=1, max_length=MOST_PROGRAMS)]
    timeout: Annotated[float, Meta(gt=0)]
    are_finals: bool = False
    peers_of: str = ""  # a workload, whose vendor libraries a server should time beside the programs

    def __post_init__(self) -> None:
        for program in self.programs:
            if not program.with_role("output") or any(buffer.nbytes < 0 for buffer in program.buffers):
                raise ValueError("a program needs an output buffer, and no buffer of a negative size")


class PeerTime(Struct):
    name: str
    seconds: float
    is_vendor: bool


class Results(Struct):
    measurements: list[Measurement]
    peers: list[PeerTime] = []
    note: str = ""  # why they could not be timed


class Done(Struct):
    pass


encode = msgspec.msgpack.encode


def decode(payload: bytes, kind: type[_Message]) -> _Message:
    try:
        return msgspec.msgpack.decode(payload, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedMessage(f"malformed {kind.__name__} message: {error}") from None


def mismatch(tuners: object) -> str:
    return f"the tuner speaks protocol {tuners} and the device's side {PROTOCOL}: install the same autotune on both"
