"""Lends one device over gRPC. Kernels run in the measurer's worker process, never in this one."""

import hmac
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import grpc
from msgspec import Struct

from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Problem
from autotune.measure.remote import lender, wire
from autotune.measure.remote.models import model_of
from autotune.measure.rpc.access import PROTOCOL_KEY, SERVICE, TOKEN_KEY, Address
from autotune.measure.rpc.store import Store, UnknownProblem
from autotune.spec.errors import AutotuneError, DeviceError, DeviceMemoryError

_MOST_CALLS = 1024  # a waiting trial holds a thread
_SWEEP_SECONDS = 1
_log = logging.getLogger("autotune.serve")


class _OverTimeLimit(DeviceError):
    pass


# The first that fits. Any other failure of the device sends the tuner elsewhere.
_CODES = (
    (wire.MalformedMessage, grpc.StatusCode.INVALID_ARGUMENT),
    (_OverTimeLimit, grpc.StatusCode.OUT_OF_RANGE),
    (DeviceMemoryError | MemoryError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (UnknownProblem | CancelledError, grpc.StatusCode.NOT_FOUND),
    (AutotuneError, grpc.StatusCode.UNAVAILABLE),
)


class _Gate(grpc.ServerInterceptor):
    """Refuses a call by its headers, before its body is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        headers = dict(handler_call_details.invocation_metadata)
        if not hmac.compare_digest(headers.get(TOKEN_KEY, "").encode(), self._expected):
            problem = "wrong" if TOKEN_KEY in headers else "missing"
            return _refusal(
                grpc.StatusCode.UNAUTHENTICATED, f"the token is {problem}: set AUTOTUNE_TOKEN to the server's"
            )
        if headers.get(PROTOCOL_KEY) != str(wire.PROTOCOL):
            return _refusal(grpc.StatusCode.FAILED_PRECONDITION, wire.mismatch(headers.get(PROTOCOL_KEY, "none")[:20]))
        return continuation(handler_call_details)


def _refusal(code: Any, reason: str) -> Any:
    return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(code, reason))


def _handler(work: Callable[[Any], Struct]) -> Callable[[Any, Any], bytes]:
    def handle(request: Any, context: Any) -> bytes:
        try:
            return wire.encode(work(request))
        except (AutotuneError, CancelledError, MemoryError) as error:
            code = next(code for kind, code in _CODES if isinstance(error, kind))
            return context.abort(code, (str(error) or type(error).__name__)[:1000])

    return handle


class Server:
    """`tls` is a private key and its certificate chain. With port 0, `address` says which one was free."""

    def __init__(
        self,
        measurer: LocalMeasurer,
        target: str,
        address: Address,
        token: str,
        limits: wire.Limits,
        tls: tuple[bytes, bytes] | None = None,
        time_with_peers: Callable[[Problem, wire.Trials], wire.Results] | None = None,
    ) -> None:
        self._offer, self._limits = lender.offer_of(measurer, target, limits), limits
        self._time_with_peers = time_with_peers
        self._store = Store(measurer, limits.memory_bytes)
        methods = {
            "Describe": grpc.unary_unary_rpc_method_handler(_handler(self._describe)),
            "Upload": grpc.stream_unary_rpc_method_handler(_handler(self._upload)),
            "Measure": grpc.unary_unary_rpc_method_handler(_handler(self._measure)),
            "Forget": grpc.unary_unary_rpc_method_handler(_handler(self._forget)),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(_MOST_CALLS),
            [grpc.method_handlers_generic_handler(SERVICE, methods)],
            [_Gate(token)],
            # By default a second server could take the same port, and half of the tuners with it.
            [("grpc.max_receive_message_length", limits.message_bytes), ("grpc.so_reuseport", 0)],
        )
        try:
            if tls:
                port = self._server.add_secure_port(str(address), grpc.ssl_server_credentials([tls]))
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            causes = "the port is taken or the address is not this machine's"
            causes += ", or the key does not go with the certificate" if tls else ""
            raise AutotuneError(f"cannot listen on {address}: {causes}") from None
        self.address = Address(address.host, port)
        self._server.start()

    def _describe(self, request: bytes) -> wire.Offer:
        self._store.renew(wire.decode(request, wire.Holding).problems)
        return self._offer

    def _upload(self, requests: Iterator[bytes]) -> wire.Done:
        header = wire.decode(next(requests, b""), wire.ProblemHeader)
        if header.model != (model := model_of(self._offer.device)):
            raise DeviceError(f"it now has another device model, {model}")
        self._store.receive(header, (wire.decode(request, wire.Chunk).data for request in requests))
        _log.info("Received a task of %s bytes", f"{sum(header.sizes):,}")
        return wire.Done()

    def _measure(self, request: bytes) -> wire.Results:
        trials = wire.decode(request, wire.Trials)
        if trials.timeout > (most := self._limits.trial_seconds):
            raise _OverTimeLimit(f"a timeout of {trials.timeout:g} s is over the server's --max-timeout of {most:g} s")
        alone = lender.finish(self._store.start(trials))
        if not (trials.peers_of and self._time_with_peers and all(each.status == "ok" for each in alone)):
            return wire.Results(alone)
        together = self._time_with_peers(self._store.problem(trials.problem), trials)
        return together if together.measurements else wire.Results(alone, note=together.note)

    def _forget(self, request: bytes) -> wire.Done:
        self._store.drop(wire.decode(request, wire.Holding).problems)
        return wire.Done()

    def run(self) -> None:
        while self._server.wait_for_termination(_SWEEP_SECONDS):
            self._store.drop_abandoned()

    def close(self) -> None:
        """Before the measurer's, so that tuners see a lost connection rather than failing trials."""
        self._server.stop(None).wait()
