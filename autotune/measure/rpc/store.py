"""The problems that a server holds for its tuners, within its memory limit."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from autotune.measure import harness
from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Problem
from autotune.measure.remote import lender
from autotune.measure.remote.wire import MalformedMessage, ProblemHeader, Trials
from autotune.spec.errors import DeviceError, DeviceMemoryError

LEASE_SECONDS = 60  # a tuner that is silent for longer has died, or must send its problems again


class UnknownProblem(DeviceError):
    pass


@dataclass
class _Held:
    input_bytes: int
    device_bytes: int
    problem: Problem | None = None  # while it arrives
    renewed: float = field(default_factory=time.monotonic)


class Store:
    def __init__(self, measurer: LocalMeasurer, memory_bytes: int) -> None:
        self._measurer, self._memory_bytes = measurer, memory_bytes
        self._held: dict[str, _Held] = {}
        self._lock = threading.RLock()

    def receive(self, header: ProblemHeader, chunks: Iterable[bytes]) -> None:
        input_bytes = sum(nbytes for _, nbytes in header.inputs)
        expected_bytes = header.expected_bytes + header.margin_bytes
        held = _Held(input_bytes, harness.problem_bytes(self._measurer.device, input_bytes, expected_bytes))
        with self._lock:
            self.drop([header.key])
            self._check_room(held.device_bytes)
            self._held[header.key] = held
        try:
            held.problem = header.problem(_assemble(header.sizes, chunks))
        finally:
            with self._lock:
                if not held.problem and self._held.get(header.key) is held:
                    del self._held[header.key]

    def start(self, trials: Trials) -> lender.Started:
        with self._lock:
            problem, held = self.problem(trials.problem), self._held[trials.problem]
            needed = sum(
                harness.program_bytes(self._measurer.device, held.input_bytes, each) for each in trials.programs
            )
            # Beside peers there is a second harness, and they have their own copies of the inputs.
            self._check_room(needed + (2 * held.device_bytes if trials.peers_of else 0))
            return lender.start(self._measurer, problem, trials)

    def problem(self, key: str) -> Problem:
        held = self._held.get(key)
        if not (held and held.problem):
            raise UnknownProblem("the server does not hold this task's inputs")
        return held.problem

    def _check_room(self, nbytes: int) -> None:
        taken = sum(held.device_bytes for held in self._held.values())
        if taken + nbytes > self._memory_bytes:
            raise DeviceMemoryError(
                f"{nbytes / 2**20:,.0f} MB of device memory are needed and {taken / 2**20:,.0f} MB in use, "
                f"where the server's --max-memory-mb is {self._memory_bytes >> 20:,}"
            )

    def renew(self, keys: Iterable[str]) -> None:
        with self._lock:
            for held in filter(None, map(self._held.get, keys)):
                held.renewed = time.monotonic()

    def drop(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                if (held := self._held.pop(key, None)) and held.problem:
                    self._measurer.forget(held.problem)

    def drop_abandoned(self) -> None:
        with self._lock:
            oldest = time.monotonic() - LEASE_SECONDS
            self.drop([key for key, held in self._held.items() if held.renewed < oldest])


def _assemble(sizes: list[int], chunks: Iterable[bytes]) -> list[memoryview]:
    data, total = bytearray(), sum(sizes)
    for chunk in chunks:
        data += chunk
        if len(data) > total:
            break
    if len(data) != total:
        raise MalformedMessage(f"the data is {'longer' if len(data) > total else 'shorter'} than its {total} bytes")
    parts, rest = [], memoryview(data)
    for size in sizes:
        parts.append(rest[:size])
        rest = rest[size:]
    return parts
