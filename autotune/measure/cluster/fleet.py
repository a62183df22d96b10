"""Measures through a Dask scheduler, which places each trial and moves it if its worker dies."""

import threading
import time
import uuid
import warnings
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from typing import Any

import dask
import distributed
import numpy as np

from autotune.measure.cluster import worker
from autotune.measure.cluster.local import local_cluster
from autotune.measure.cluster.results import fetched
from autotune.measure.cluster.roster import Roster
from autotune.measure.remote import wire
from autotune.measure.remote.measurer import SILENCE_SECONDS, ConnectionLost, Shipment
from autotune.measure.remote.models import Wanted, model_of
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError, AutotuneWarning, DeviceMemoryError, NoDeviceError

_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 3


class Workers:
    def __init__(self, address: str, wanted: Wanted, device_wait: float) -> None:
        self._parcels: dict[Shipment, tuple[Any, set[str]]] = {}  # a Dask future, and the workers it was meant for
        self._lock = threading.Lock()
        self._idle = threading.Condition()
        self._attempts, self._closed = 0, False
        with ExitStack() as opened:
            if address == "local":
                address = opened.enter_context(local_cluster(wanted))
                device_wait = max(device_wait, SILENCE_SECONDS)
            self._client = _connect(address, min(device_wait, SILENCE_SECONDS))
            opened.callback(self._disconnect)
            self._roster = Roster(self._client, wanted.target)
            opened.callback(self._roster.close)
            self.device = self._choose(wanted, device_wait)
            self._opened = opened.pop_all()
        self._model = model_of(self.device)

    def _choose(self, wanted: Wanted, device_wait: float) -> DeviceInfo:
        """Waits for a first fitting worker, and then a little for others that are still answering."""
        deadline, has_warned = time.monotonic() + device_wait, False
        while True:
            is_complete, offers = self._roster.is_complete, self._roster.offers().values()
            if any(map(wanted.accepts, offers)):
                deadline = min(deadline, time.monotonic() + SILENCE_SECONDS)
                if is_complete or time.monotonic() > deadline:
                    return wanted.choose(offers)
            elif time.monotonic() > deadline:
                raise NoDeviceError(f"no device was found in {device_wait:g} s: {self.trouble()}")
            elif is_complete and not has_warned:
                has_warned, message = True, f"waiting up to {device_wait:g} s for a device: {self.trouble()}"
                warnings.warn(message, AutotuneWarning, stacklevel=1)
            time.sleep(_POLL_SECONDS / 10)

    def _holders(self) -> dict[str, wire.Offer]:
        return {
            address: each for address, each in self._roster.offers().items() if model_of(each.device) == self._model
        }

    def offers(self) -> list[wire.Offer]:
        return list(self._holders().values())

    def trouble(self) -> str:
        return self._roster.trouble()

    def measure(self, shipment: Shipment, trials: wire.Trials) -> wire.Results:
        with self._idle:
            if self._closed:
                raise CancelledError
            self._attempts += 1
        try:
            reply = self._attempt(shipment, trials)
        except (DeviceMemoryError, ConnectionLost):
            raise
        except Exception as error:  # a kernel's faults come as measurements, so this is the cluster's
            raise ConnectionLost(" ".join(str(error).split()) or type(error).__name__) from error
        finally:
            with self._idle:
                self._attempts -= 1
                self._idle.notify_all()
        return wire.decode(reply, wire.Results)

    def _attempt(self, shipment: Shipment, trials: wire.Trials) -> bytes:
        holders, done = set(self._holders()), threading.Event()
        future = self._client.submit(
            worker.measure,
            self._parcel(shipment, holders),
            wire.encode(trials),
            key=f"autotune-{'finals' if trials.are_finals else 'trial'}-{uuid.uuid4().hex}",
            resources={worker.resource_of(self._model): 1},
        )
        try:
            future.add_done_callback(lambda _: done.set())
            while not (self._closed or shipment.is_dropped):
                if done.wait(_POLL_SECONDS):
                    with suppress(TimeoutError):  # its worker died with the result
                        reply: bytes = fetched(self._client, future, SILENCE_SECONDS)
                        return reply
                # Dask would keep the trial waiting, even for a worker that declares the model later.
                if holders.isdisjoint(self._holders()):
                    raise ConnectionLost(self.trouble())
            raise CancelledError
        finally:
            future.release()

    def _parcel(self, shipment: Shipment, holders: set[str]) -> Any:
        """The result of a task, unlike scattered data, is made again if the workers that hold it die."""
        with self._lock:
            if shipment.is_dropped:
                raise CancelledError
            parcel, meant_for = self._parcels.get(shipment, (None, set()))
            # Once all of those are gone, Dask never hands it to a worker that joins later, though it is allowed to.
            if parcel is None or parcel.status in ("error", "cancelled") or holders.isdisjoint(meant_for):
                parts = [np.frombuffer(part, np.uint8) for part in shipment.parts]
                with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
                    parcel = self._client.submit(
                        worker.Parcel,
                        wire.encode(shipment.header),
                        parts,
                        key=f"autotune-problem-{uuid.uuid4().hex}",
                        workers=list(holders),
                        allow_other_workers=True,
                    )
                self._parcels[shipment] = parcel, holders
            return parcel

    def drop(self, shipment: Shipment) -> None:
        with self._lock:
            self._parcels.pop(shipment, None)

    def _disconnect(self) -> None:
        with suppress(OSError):  # a scheduler that is gone
            self._client.close(_CLOSE_SECONDS)

    def close(self) -> None:
        with self._idle:  # Dask prints tracebacks if its client is used while it closes
            self._closed = True
            self._idle.wait_for(lambda: not self._attempts, _CLOSE_SECONDS)
        self._parcels.clear()
        self._opened.close()


def _connect(address: str, seconds: float) -> Any:
    try:
        distributed.comm.get_address_host_port(address)  # a client that fails on it would hang as it is deleted
        return distributed.Client(address, timeout=seconds, set_as_default=False)
    except OSError:
        raise NoDeviceError(f"no Dask scheduler answers at {address}") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise AutotuneError(f"cannot use the Dask cluster {address!r}: {error}") from None
