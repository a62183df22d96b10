"""The names that both ends of a call use, and gRPC itself."""

import os

from autotune.spec.errors import missing_extra

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as exceptions; it would print them as well
try:
    import grpc
except ImportError as error:
    raise missing_extra("gRPC", "rpc") from error

__all__ = ["PROTOCOL_KEY", "SERVICE", "TOKEN_KEY", "bearer", "grpc"]

SERVICE = "autotune.Device"
TOKEN_KEY = "authorization"
PROTOCOL_KEY = "autotune-protocol"


def bearer(token: str) -> str:
    return f"Bearer {token}"
