"""The calls to one server, over one channel. After a loss, a new connection takes its place."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc

from autotune.measure.remote import wire
from autotune.measure.remote.measurer import ConnectionLost, Shipment
from autotune.measure.rpc.access import PROTOCOL_KEY, SERVICE, TOKEN_KEY, Address, find_token, read_pem
from autotune.spec.errors import DeviceError, DeviceMemoryError

_CHUNK_BYTES = 512 << 10  # under the smallest message limit that a server can have
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNIMPLEMENTED,
)
# gRPC has one status for every failure to connect, so its text has to tell them apart. Any other is shown as it is.
_CAUSES = {
    "Connection refused": "nothing listens there; start `autotune serve`, with --host or a tunnel for another machine",
    "Socket closed": "it closed the connection; it has ended, or expects TLS (--tls-ca), or a tunnel leads nowhere",
    "WRONG_VERSION_NUMBER": "it does not use TLS; leave out --tls-ca",
    "CERTIFICATE_VERIFY_FAILED": "its certificate has expired, or --tls-ca does not vouch for it",
    "Hostname Verification": "its certificate is for another name; use one in its subjectAltName",
    "HTTP proxy": "the proxy named in the environment refused; add the host to no_proxy",
}


class _NotHeld(ConnectionLost):
    """The server was restarted, or has not heard from us for too long."""


@dataclass(frozen=True)
class Endpoint:
    address: Address
    token: str | None = field(repr=False)
    authority: bytes | None  # the certificates to trust; without them there is no TLS

    @staticmethod
    def of(text: str, tls_ca: str | os.PathLike[str] | None = None, insecure: bool = False) -> "Endpoint":
        address = Address.parse(text)
        if not tls_ca:
            address.allow_plain_text(insecure, "--tls-ca")
        return Endpoint(address, find_token(), read_pem(tls_ca) if tls_ca else None)


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._address = address = endpoint.address
        self._headers = [(PROTOCOL_KEY, str(wire.PROTOCOL))]
        self._headers += [(TOKEN_KEY, f"Bearer {endpoint.token}")] if endpoint.token else []
        # A shared pool would hand a new channel the old one's dead socket, or its wait before reconnecting.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", int(not address.is_loopback))]
        if endpoint.authority:
            credentials = grpc.ssl_channel_credentials(endpoint.authority)
            self._channel = grpc.secure_channel(f"dns:///{address}", credentials, options)
        else:
            self._channel = grpc.insecure_channel(f"dns:///{address}", options)
        self._calls: dict[str, Any] = {
            name: self._channel.unary_unary(f"/{SERVICE}/{name}") for name in ("Describe", "Measure", "Forget")
        }
        self._calls["Upload"] = self._channel.stream_unary(f"/{SERVICE}/Upload")
        self._upload_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._uploads: dict[str, object] = {}  # by key, something that tells one upload from the next
        self._lock = threading.Lock()

    def describe(self, holding: list[str], seconds: float) -> wire.Offer:
        """Also renews the server's hold on those problems."""
        return wire.decode(self._call("Describe", wire.encode(wire.Holding(holding)), seconds), wire.Offer)

    def forget(self, keys: list[str], seconds: float) -> None:
        with self._lock:
            for key in keys:
                self._upload_locks.pop(key, None)
                self._uploads.pop(key, None)
        self._call("Forget", wire.encode(wire.Holding(keys)), seconds)

    def measure(self, shipment: Shipment, trials: wire.Trials) -> wire.Results:
        """Sends the problem only if the server asks: it may still hold it from an earlier connection."""
        request, key = wire.encode(trials), shipment.header.key
        upload = self._uploads.get(key)
        with suppress(_NotHeld):
            return wire.decode(self._call("Measure", request), wire.Results)
        with self._lock:
            one_at_a_time = self._upload_locks[key]
        with one_at_a_time:
            if shipment.is_dropped:
                raise CancelledError
            if self._uploads.get(key) is upload:  # or else another trial has sent it meanwhile
                self._call("Upload", _pieces(shipment))
                self._uploads[key] = object()
        try:
            return wire.decode(self._call("Measure", request), wire.Results)
        except _NotHeld:
            if shipment.is_dropped:
                raise CancelledError from None
            raise

    def _call(self, name: str, request: bytes | Iterator[bytes], seconds: float | None = None) -> bytes:
        try:
            return self._calls[name](request, timeout=seconds, metadata=self._headers)
        except ValueError:  # how gRPC says that the channel was closed
            raise ConnectionLost(f"{self._address}: the connection was closed") from None
        except grpc.RpcError as error:
            code, details = error.code(), " ".join((error.details() or "").split())
            if code in _REFUSALS:
                raise DeviceError(f"{self._address} refused: {details}") from None
            if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise DeviceMemoryError(f"{self._address} refused: {details}") from None
            if code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise ConnectionLost(f"{self._address} does not answer") from None
            if details.startswith("failed to connect"):
                details = next((cause for mark, cause in _CAUSES.items() if mark in details), details)
            kind = _NotHeld if code == grpc.StatusCode.NOT_FOUND else ConnectionLost
            raise kind(f"{self._address}: {details}") from None

    def close(self) -> None:
        """Calls in progress end in `ConnectionLost`."""
        self._channel.close()


def _pieces(shipment: Shipment) -> Iterator[bytes]:
    yield wire.encode(shipment.header)
    for part in shipment.parts:
        for start in range(0, part.nbytes, _CHUNK_BYTES):
            yield wire.encode(wire.Chunk(bytes(part[start : start + _CHUNK_BYTES])))
