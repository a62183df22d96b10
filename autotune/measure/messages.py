"""The messages between a measurer and its worker processes, as length-prefixed MessagePack."""

import os
from typing import IO

import msgspec

from autotune.measure.protocol import Measurement, Problem
from autotune.spec.program import Program


class Open(msgspec.Struct, tag=True):
    """Gets the worker ready, so that starting up is not counted against a trial."""

    measures: bool


class Compile(msgspec.Struct, tag=True):
    source: str


class Hold(msgspec.Struct, tag=True):
    """Takes the place of the last one. It leaves the device alone."""

    problem: Problem


class Load(msgspec.Struct, tag=True):
    """Puts the first bytes of each of the held problem's arrays on the device."""

    number: int
    inputs: dict[str, int]
    expected: int
    keep: list[int]  # any other problem is dropped


class Measure(msgspec.Struct, tag=True):
    number: int
    programs: list[Program]
    binaries: list[list[bytes]]
    rounds: int


Request = Open | Compile | Hold | Load | Measure


class Reply(msgspec.Struct):
    binary: bytes = b""
    measurements: list[Measurement] = []
    error: str = ""
    is_out_of_memory: bool = False


def private_stdout() -> IO[bytes]:
    """A child's pipe to its parent. What drivers and kernels print goes to stderr instead."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies


def send(pipe: IO[bytes], message: msgspec.Struct) -> None:
    payload = msgspec.msgpack.encode(message)
    pipe.write(len(payload).to_bytes(8, "little"))
    pipe.write(payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    header = pipe.read(8)
    size = int.from_bytes(header, "little")
    payload = pipe.read(size)
    if len(header) < 8 or len(payload) < size:
        raise EOFError
    return payload
