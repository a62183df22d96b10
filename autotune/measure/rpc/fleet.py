"""The servers of a run. Each is watched by a thread that notices its loss and its return."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from autotune.measure.remote.measurer import SILENCE_SECONDS, ConnectionLost, Shipment
from autotune.measure.remote.models import Wanted, model_of
from autotune.measure.remote.wire import Offer, Results, Trials
from autotune.measure.rpc.connection import Connection, Endpoint
from autotune.spec.errors import AutotuneError, AutotuneWarning, DeviceError, NoDeviceError

_BEAT_SECONDS = 0.5
_FAREWELL_SECONDS = 1
_LEAST_SILENCE_SECONDS = 2


def describe(endpoint: Endpoint, seconds: float = SILENCE_SECONDS) -> Offer:
    with closing(Connection(endpoint)) as connection:
        return connection.describe([], seconds)


def _unfit(offer: Offer, model: str, timeout: float) -> str | None:
    if model_of(offer.device) != model:
        return f"has another device model, {model_of(offer.device)}"
    if offer.limits and timeout > (most := offer.limits.trial_seconds):
        return f"allows {most:g} s for a trial, not {timeout:g} s: lower --timeout, or raise the server's --max-timeout"
    return None


class _Link:
    """A server, through any number of connections. It has an `offer` while it can be used."""

    def __init__(self, endpoint: Endpoint, first: Offer | str, model: str, timeout: float, silence: float) -> None:
        self._endpoint, self._model, self._timeout, self._silence = endpoint, model, timeout, silence
        self.offer = first if isinstance(first, Offer) else None
        self.trouble = first if isinstance(first, str) else ""
        self.in_flight = 0
        self._connection = Connection(endpoint)
        self._shipments: set[Shipment] = set()
        self._lock = threading.Lock()
        self.wake, self._closed = threading.Event(), False
        threading.Thread(target=self._watch, daemon=True).start()

    def measure(self, shipment: Shipment, trials: Trials) -> Results:
        with self._lock:
            connection = self._connection
            self._shipments.add(shipment)
        try:
            return connection.measure(shipment, trials)
        except ConnectionLost as error:
            self._lose(connection, str(error))
            raise

    def _lose(self, connection: Connection, trouble: str) -> None:
        with self._lock:
            if connection is not self._connection or self._closed:
                return
            was_in_use, self.offer, self.trouble = self.offer, None, trouble
            self._connection = Connection(self._endpoint)
        connection.close()
        if was_in_use:
            warnings.warn(f"lost a server, so its trials will run again: {trouble}", AutotuneWarning, stacklevel=1)

    def _watch(self) -> None:
        while not self._closed:
            self.wake.wait(_BEAT_SECONDS)
            self.wake.clear()
            with self._lock:
                connection, shipments = self._connection, list(self._shipments)
            try:
                self._beat(connection, shipments)
            except DeviceError as error:
                self._lose(connection, str(error))

    def _beat(self, connection: Connection, shipments: list[Shipment]) -> None:
        if dropped := [shipment for shipment in shipments if shipment.is_dropped]:
            connection.forget([shipment.header.key for shipment in dropped], self._silence)
        offer = connection.describe([shipment.header.key for shipment in shipments], self._silence)
        if reason := _unfit(offer, self._model, self._timeout):
            raise DeviceError(f"{self._endpoint.address} {reason}")
        with self._lock:
            self._shipments.difference_update(dropped)
            if connection is self._connection:
                self.offer = offer

    def close(self) -> None:
        with self._lock:
            self._closed, keys = True, [shipment.header.key for shipment in self._shipments]
        if self.offer and keys:
            with suppress(DeviceError):
                self._connection.forget(keys, _FAREWELL_SECONDS)
        self._connection.close()


class Servers:
    def __init__(self, endpoints: Sequence[Endpoint], wanted: Wanted, timeout: float, device_wait: float) -> None:
        def ask(endpoint: Endpoint) -> Offer | str:
            try:
                return describe(endpoint)
            except ConnectionLost as error:
                return str(error)

        with ThreadPoolExecutor(len(endpoints)) as threads:
            answers = dict(zip(endpoints, threads.map(ask, endpoints), strict=True))
        offers = [answer for answer in answers.values() if isinstance(answer, Offer)]
        if not offers:
            raise NoDeviceError(f"no server can be reached: {'; '.join(map(str, answers.values()))}")
        self.device = wanted.choose(offers)
        model = model_of(self.device)
        for endpoint, answer in answers.items():
            if isinstance(answer, Offer) and (reason := _unfit(answer, model, timeout)):
                if model_of(answer.device) == model:
                    raise AutotuneError(f"{endpoint.address} {reason}")
                answers[endpoint] = f"{endpoint.address} {reason}"
        for answer in answers.values():
            if isinstance(answer, str):
                warnings.warn(f"starting without a server: {answer}", AutotuneWarning, stacklevel=1)
        silence = min(SILENCE_SECONDS, max(device_wait, _LEAST_SILENCE_SECONDS))
        self._links = [_Link(endpoint, answer, model, timeout, silence) for endpoint, answer in answers.items()]
        self._lock = threading.Lock()

    def offers(self) -> list[Offer]:
        return [offer for link in self._links if (offer := link.offer)]

    def trouble(self) -> str:
        return "; ".join(link.trouble for link in self._links)

    def measure(self, shipment: Shipment, trials: Trials) -> Results:
        with self._lock:
            loads = {link: link.in_flight / offer.parallelism for link in self._links if (offer := link.offer)}
            if not loads:
                raise ConnectionLost(self.trouble())
            link = min(loads, key=loads.__getitem__)
            link.in_flight += 1
        try:
            return link.measure(shipment, trials)
        finally:
            with self._lock:
                link.in_flight -= 1

    def drop(self, shipment: Shipment) -> None:
        for link in self._links:
            link.wake.set()

    def close(self) -> None:
        for link in self._links:
            link.close()
