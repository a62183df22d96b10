"""A worker process's side: it compiles or measures until its pipe closes or its parent dies."""

import os
import shutil
import signal
import sys
import threading
import time

import msgspec

from autotune.measure import messages
from autotune.measure.harness import Harness
from autotune.measure.messages import Reply
from autotune.measure.protocol import sliced
from autotune.runtime.targets import Target, open_device
from autotune.spec.errors import AutotuneError, DeviceMemoryError

_SAMPLE_SECONDS = 4e-4  # shorter than a benchmark's: starting a graph adds the same to every config


class _Server:
    def __init__(self, target: Target, architecture: str) -> None:
        self._target, self._architecture = target, architecture
        self._harnesses: dict[int, Harness] = {}

    def _compile(self, source: str) -> bytes:
        if self._target.kind == "cuda":  # needs no context
            from autotune.runtime.nvrtc import compile_cubin

            return compile_cubin(source, self._architecture)
        return open_device(self._target).compile(source)

    def answer(self, request: messages.Request) -> Reply:
        if isinstance(request, messages.Compile):
            return Reply(binary=self._compile(request.source))
        if isinstance(request, messages.Open):
            if not request.measures:
                os.nice(5)  # the device should never wait for a compiler
            if request.measures or self._target.kind != "cuda":
                open_device(self._target)
            return Reply()
        if isinstance(request, messages.Hold):
            self._held = request.problem
            return Reply()
        device = open_device(self._target)
        with device.current():
            if isinstance(request, messages.Load):
                self._harnesses = {number: kept for number, kept in self._harnesses.items() if number in request.keep}
                problem = sliced(self._held, request.inputs, request.expected)
                self._harnesses[request.number] = Harness(device, problem, _SAMPLE_SECONDS)
                return Reply()
            harness = self._harnesses[request.number]
            return Reply(measurements=harness.measure(request.programs, request.binaries, request.rounds))


def _exit_with(parent: int, folder: str) -> None:
    """On a thread of its own, because the main one may be stuck in a kernel."""
    while os.getppid() == parent:
        time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    kind, number, architecture, parent, folder = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(parent), folder), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that the parent sees it for what it is
    replies = messages.private_stdout()
    server = _Server(Target(kind, int(number)), architecture)
    decoder = msgspec.msgpack.Decoder(messages.Request)
    try:
        while True:
            request = decoder.decode(messages.receive(sys.stdin.buffer))
            try:
                reply = server.answer(request)
            except AutotuneError as error:
                reply = Reply(error=str(error) or "unknown", is_out_of_memory=isinstance(error, DeviceMemoryError))
            except (MemoryError, OSError) as error:
                reply = Reply(error=f"in the worker process: {error!r}", is_out_of_memory=True)
            messages.send(replies, reply)
    except (EOFError, BrokenPipeError):
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
