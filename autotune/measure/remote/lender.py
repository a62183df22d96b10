"""A measurer as a server or a Dask worker lends it to tuners."""

import socket
from concurrent.futures import Future

from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Measurement, Problem
from autotune.measure.remote.wire import Limits, Offer, Trials
from autotune.spec.version import VERSION

Started = list[Future[Measurement]] | Future[list[Measurement]]


def offer_of(measurer: LocalMeasurer, target: str, limits: Limits | None = None) -> Offer:
    return Offer(
        measurer.device,
        target,
        socket.gethostname(),
        measurer.parallelism,
        VERSION,
        limits,
        checks_types=True,
        takes_scalars=True,
        takes_any_arguments=True,
    )


def start(measurer: LocalMeasurer, problem: Problem, trials: Trials) -> Started:
    return (measurer.compare if trials.are_finals else measurer.submit)(problem, trials.programs, trials.timeout)


def finish(started: Started) -> list[Measurement]:
    return [future.result() for future in started] if isinstance(started, list) else started.result()
