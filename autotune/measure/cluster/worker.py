"""What runs on a Dask worker. Dask sends these functions by name, so their names and arguments are protocol."""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import distributed
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Problem
from autotune.measure.remote import lender, wire
from autotune.measure.remote.models import model_of
from autotune.runtime.targets import resolve
from autotune.spec.errors import DeviceError

COMPILE_SECONDS = 60


@dataclass(eq=False)
class Parcel:
    """A problem in Dask's keeping.

    It does not tell Dask its size: a copy serves a whole task's trials, so no trial should queue to save one.
    """

    header: bytes
    parts: list[NDArray[np.uint8]]


class _Station:
    def __init__(self, measurer: LocalMeasurer, target: str) -> None:
        self.measurer, self.offer = measurer, lender.offer_of(measurer, target)
        self._problems: weakref.WeakKeyDictionary[Parcel, Problem] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def start(self, parcel: Parcel, trials: wire.Trials) -> lender.Started:
        with self._lock:
            if parcel not in self._problems:
                header = wire.decode(parcel.header, wire.ProblemHeader)
                self._problems[parcel] = header.problem([part.data for part in parcel.parts])
                weakref.finalize(parcel, self.measurer.forget, self._problems[parcel])
            return lender.start(self.measurer, self._problems[parcel], trials)


_stations: weakref.WeakKeyDictionary[Any, dict[str, _Station]] = weakref.WeakKeyDictionary()  # by worker and model
_assigned: weakref.WeakKeyDictionary[Any, _Station] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def resource_of(model: str) -> str:
    """The Dask resource of the workers that hold this model."""
    return f"autotune {wire.PROTOCOL}: {model}"


def assign(worker: Any, measurer: LocalMeasurer, target: str) -> None:
    """Gives a worker its device, whatever target a tuner names."""
    _assigned[worker] = _Station(measurer, target)


def open_device(protocol: int, target: str | None) -> bytes:
    """Returns the worker's offer, and declares its model to the scheduler."""
    if protocol != wire.PROTOCOL:
        raise DeviceError(wire.mismatch(protocol))
    worker = distributed.get_worker()
    with _lock:
        stations = _stations.setdefault(worker, {})
        if not (station := _assigned.get(worker)):
            chosen = resolve(os.environ.get("AUTOTUNE_TARGET") or target)
            opened = (each for each in stations.values() if each.offer.target == str(chosen))
            station = next(opened, None) or _Station(LocalMeasurer(chosen, COMPILE_SECONDS), str(chosen))
        model, threads = model_of(station.offer.device), worker.state.nthreads
        if (kept := stations.setdefault(model, station)) is not station:
            station.measurer.close()  # one device of a model to a worker
        distributed.utils.sync(worker.loop, worker.set_resources, **{resource_of(model): threads})
    # One more waits in its queue, to hide the trip through the scheduler.
    return wire.encode(replace(kept.offer, parallelism=threads + 1))


def measure(parcel: Parcel, request: bytes) -> bytes:
    station = _stations[distributed.get_worker()][wire.decode(parcel.header, wire.ProblemHeader).model]
    return wire.encode(wire.Results(lender.finish(station.start(parcel, wire.decode(request, wire.Trials)))))
