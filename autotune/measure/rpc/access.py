"""Addresses and headers, the token, and when a connection needs TLS."""

import ipaddress
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from autotune.spec.errors import AutotuneError, attempt

SERVICE = "autotune.Device"
TOKEN_KEY = "authorization"
PROTOCOL_KEY = "autotune-protocol"


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> "Address":
        if "," in str(text):
            raise AutotuneError(f"give --rpc once for each server (a list in Python), not {text!r}")
        host, _, port = str(text).strip().rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise AutotuneError(f"a server's address is HOST:PORT, not {text!r}")
        return Address(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host.lower() == "localhost"

    def allow_plain_text(self, insecure: bool, tls_flags: str) -> None:
        if not (self.is_loopback or insecure):
            raise AutotuneError(
                f"{self.host} is not a loopback address, so the token would cross the network in the clear: "
                f"give {tls_flags}, or --insecure"
            )


def read_pem(path: str | os.PathLike[str]) -> bytes:
    with attempt(f"read {path}"):
        content = Path(path).read_bytes()
    if b"-----BEGIN " not in content:
        raise AutotuneError(f"{path} is not a PEM file")
    return content


def token_path() -> Path:
    return platformdirs.user_config_path("autotune") / "token"


def find_token() -> str | None:
    if token := os.environ.get("AUTOTUNE_TOKEN", "").strip():
        return _checked(token, "AUTOTUNE_TOKEN")
    path = token_path()
    with attempt(f"read the token in {path}"), suppress(FileNotFoundError, NotADirectoryError):
        if path.stat().st_mode & 0o077:
            raise AutotuneError(f"other users can reach the token in {path}: delete the file, or chmod 600 it")
        return _checked(path.read_text(errors="replace").strip(), str(path))
    return None


def find_or_make_token() -> str:
    """The file is kept, so that a restarted server still knows its tuners."""
    while not (token := find_token()):
        path = token_path()
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # only its user can read it
                file.write(secrets.token_urlsafe(32) + "\n")
                file.flush()
                with suppress(FileExistsError):  # another server was quicker
                    os.link(file.name, path)
            path.stat()
        except OSError as error:
            raise AutotuneError(f"cannot write a token to {path} ({error.strerror}): set AUTOTUNE_TOKEN") from None
    return token


def _checked(token: str, origin: str) -> str:
    if not (token and token.isascii() and token.isprintable()):
        raise AutotuneError(f"the token in {origin} must be one line of ASCII text")
    return token
