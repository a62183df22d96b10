"""A measurer as a server or a Dask worker lends it to tuners."""

import socket
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from autotune.measure.protocol import Measurement, Measurer, Problem
from autotune.measure.remote.wire import Limits, Offer, Trials
from autotune.spec.program import Program
from autotune.spec.version import VERSION

Started = list[Future[Measurement]] | Future[list[Measurement]]


class Lendable(Measurer, Protocol):
    """Each tuner brings its own timeout."""

    def submit(
        self, problem: Problem, programs: Sequence[Program], timeout: float | None = None
    ) -> list[Future[Measurement]]: ...

    def compare(
        self, problem: Problem, programs: Sequence[Program], timeout: float | None = None
    ) -> Future[list[Measurement]]: ...


def offer_of(measurer: Lendable, target: str, limits: Limits | None = None) -> Offer:
    return Offer(measurer.device, target, socket.gethostname(), measurer.parallelism, VERSION, limits)


def start(measurer: Lendable, problem: Problem, trials: Trials) -> Started:
    return (measurer.compare if trials.are_finals else measurer.submit)(problem, trials.programs, trials.timeout)


def finish(started: Started) -> list[Measurement]:
    return [future.result() for future in started] if isinstance(started, list) else started.result()
