"""Measures on remote devices of one model. A trial whose device is lost runs again, there or on another."""

import socket
import threading
import time
import uuid
import warnings
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from autotune.measure.protocol import Measurement, Problem
from autotune.measure.remote.models import model_of
from autotune.measure.remote.wire import Offer, ProblemHeader, Results, Trials
from autotune.measure.threads import switch_quickly
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneWarning, DeviceError, NoDeviceError
from autotune.spec.program import Program

SILENCE_SECONDS = 10  # with no answer for this long, the other side counts as lost
_MOST_ATTEMPTS = 10
_MOST_IN_FLIGHT = 1024
_POLL_SECONDS = 0.05


class ConnectionLost(DeviceError):
    """The request may or may not have run. It says nothing about the program."""


@dataclass(eq=False)
class Shipment:
    """A problem, ready to be sent."""

    header: ProblemHeader
    parts: list[memoryview]
    is_dropped: bool = False

    @staticmethod
    def of(problem: Problem, device: DeviceInfo) -> "Shipment":
        inputs = [(name, data.nbytes) for name, data in problem.inputs.items()]
        header = ProblemHeader(
            uuid.uuid4().hex,
            model_of(device),
            inputs,
            problem.expected.nbytes,
            problem.dtype,
            problem.tolerance,
            problem.further,
            len(problem.margins),
        )
        parts = (*problem.inputs.values(), problem.expected, *filter(None, [memoryview(problem.margins)]))
        return Shipment(header, [part.cast("B") for part in parts])


class Fleet(Protocol):
    """Devices of one model that come and go."""

    device: DeviceInfo

    def offers(self) -> list[Offer]:
        """Those within reach now."""

    def trouble(self) -> str:
        """Why there are none."""

    def measure(self, shipment: Shipment, trials: Trials) -> Results:
        """One attempt, which may end in `ConnectionLost`."""

    def drop(self, shipment: Shipment) -> None:
        """Does not wait."""

    def close(self) -> None:
        """Also ends the attempts in progress."""


def _needs(header: ProblemHeader, programs: Sequence[Program]) -> list[tuple[str, str]]:
    """Each field of an offer that must be true, with what for."""
    roles = {buffer.role for program in programs for buffer in program.buffers}
    has_sizes = any(launch.scalars for program in programs for launch in program.launches)
    needs = (
        ("scalar" in roles, "takes_any_arguments", "pass a scalar to a kernel"),
        ("updated" in roles, "takes_any_arguments", "check a kernel that updates an input"),
        (header.has_types, "checks_types", "check this task's types or rows"),
        (header.has_further_types, "takes_any_arguments", "check this task's types"),
        (has_sizes, "takes_scalars", "run the kernels of a range"),
    )
    return [(field, what) for is_needed, field, what in needs if is_needed]


class RemoteMeasurer:
    def __init__(self, fleet: Fleet, timeout: float, device_wait: float) -> None:
        self.device = fleet.device
        self._fleet, self._timeout, self._device_wait = fleet, timeout, device_wait
        self.shares_host = self.device.is_cpu and any(offer.host == socket.gethostname() for offer in fleet.offers())
        self._shipments: dict[Problem, Shipment] = {}
        self._threads = ThreadPoolExecutor(_MOST_IN_FLIGHT)
        self._closed, self._is_waiting = threading.Event(), False
        self._restore_switching = switch_quickly()

    @property
    def parallelism(self) -> int:
        return max(1, sum(offer.parallelism for offer in self._fleet.offers()))

    def submit(self, problem: Problem, programs: Sequence[Program]) -> list[Future[Measurement]]:
        shipment = self._shipment(problem)
        return [
            self._threads.submit(lambda one: self._measure(shipment, [one]).measurements[0], each) for each in programs
        ]

    def compare(self, problem: Problem, programs: Sequence[Program]) -> Future[list[Measurement]]:
        shipment = self._shipment(problem)
        return self._threads.submit(lambda: self._measure(shipment, programs, are_finals=True).measurements)

    def compare_with_peers(self, problem: Problem, programs: Sequence[Program], workload: str) -> Results:
        return self._measure(self._shipment(problem), programs, are_finals=True, peers_of=workload)

    def _shipment(self, problem: Problem) -> Shipment:
        if problem not in self._shipments:
            self._shipments[problem] = Shipment.of(problem, self.device)
        return self._shipments[problem]

    def _measure(
        self, shipment: Shipment, programs: Sequence[Program], are_finals: bool = False, peers_of: str = ""
    ) -> Results:
        trials = Trials(shipment.header.key, list(programs), self._timeout, are_finals, peers_of)
        needs = _needs(shipment.header, programs)
        for _ in range(_MOST_ATTEMPTS):
            self._wait_for_a_device(shipment)
            for offer in self._fleet.offers() if needs else ():
                if lacking := [what for field, what in needs if not getattr(offer, field)]:
                    raise DeviceError(f"autotune on {offer.host} is too old to {lacking[0]}: upgrade it")
            try:
                return self._fleet.measure(shipment, trials)
            except ConnectionLost as error:
                cause = str(error)
        raise NoDeviceError(f"no device is left that can finish a trial, after {_MOST_ATTEMPTS} attempts: {cause}")

    def _wait_for_a_device(self, shipment: Shipment) -> None:
        deadline = time.monotonic() + self._device_wait
        while not (shipment.is_dropped or self._closed.is_set()):
            if self._fleet.offers():
                self._is_waiting = False
                return
            if time.monotonic() > deadline:
                raise NoDeviceError(
                    f"no device is left, after waiting {self._device_wait:g} s: {self._fleet.trouble()}"
                )
            if not self._is_waiting:
                self._is_waiting = True
                message = f"waiting up to {self._device_wait:g} s for a device: {self._fleet.trouble()}"
                warnings.warn(message, AutotuneWarning, stacklevel=1)
            self._closed.wait(_POLL_SECONDS)
        raise CancelledError

    def forget(self, problem: Problem) -> None:
        if shipment := self._shipments.pop(problem, None):
            shipment.is_dropped = True
            self._fleet.drop(shipment)

    def close(self) -> None:
        self._restore_switching()
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._fleet.close()
