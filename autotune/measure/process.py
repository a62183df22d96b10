"""A worker process as its parent sees it: started on demand, and killed after any fault."""

import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from autotune.measure import messages
from autotune.measure.messages import Reply, Request
from autotune.runtime.targets import Target
from autotune.spec.errors import DeviceError, DeviceMemoryError

SET_UP_SECONDS = 120
_WATCH_SECONDS = 0.25
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])


def python_command(module: str) -> list[str]:
    """Runs its `main`. From a string rather than by multiprocessing, which would import the user's script again."""
    bootstrap = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-P", "-c", bootstrap, _PACKAGE_PARENT]


class WorkerFault(Exception):
    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Worker:
    """For one thread at a time, but for `close`."""

    def __init__(self, target: Target, architecture: str, measures: bool) -> None:
        self._arguments = [target.kind, str(target.number), architecture, str(os.getpid())]
        self._measures = measures
        self._process: subprocess.Popen[bytes] | None = None
        self._folder = Path()
        self._lifecycle = threading.Lock()
        self._closed = False
        self.problems: set[int] = set()  # that the running process holds

    def start(self) -> None:
        with self._lifecycle:
            if self._closed:
                raise DeviceError("the measurer was closed")
            if self._process and self._process.poll() is None:
                return
            self._stop()
            self._folder = Path(tempfile.mkdtemp(prefix="autotune-"))
            # PoCL's own cache has no limit, and by default it compiles a loaded binary all over again.
            settings = {"POCL_CACHE_DIR": str(self._folder), "POCL_WORK_GROUP_SPECIALIZATION": "0"}
            # Keeps freed memory in the process: faulting a trial's buffers in afresh takes longer than timing it.
            settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
            with (self._folder / "stderr").open("wb") as stderr:
                self._process = subprocess.Popen(
                    [*python_command("autotune.measure.worker"), *self._arguments, str(self._folder)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    env=os.environ | settings | {"OPENBLAS_NUM_THREADS": "1", "PYOPENCL_NO_CACHE": "1"},
                    start_new_session=True,  # Ctrl-C is for the tuner to handle
                )
        self.set_up(messages.Open(self._measures))

    def set_up(self, request: Request) -> None:
        """A request whose failure is no program's fault."""
        try:
            error = self.ask(request, SET_UP_SECONDS).error
        except WorkerFault as fault:
            error = str(fault)
        if error:
            self.stop()
            raise DeviceError(f"the worker process could not be set up: {error}")

    def ask(self, request: Request, timeout: float) -> Reply:
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise DeviceError("the measurer was closed")
        answered, expired = threading.Event(), threading.Event()

        def watch() -> None:
            # In steps, so that time for which this process was suspended is not held against the program.
            steps = math.ceil(timeout / _WATCH_SECONDS)
            if not any(answered.wait(timeout / steps) for _ in range(steps)):
                expired.set()
                _kill(process)

        threading.Thread(target=watch, daemon=True).start()
        try:
            messages.send(process.stdin, request)
            reply = msgspec.msgpack.decode(messages.receive(process.stdout), type=Reply)
        except (EOFError, OSError, ValueError, msgspec.DecodeError):
            raise self._fault(process, timeout if expired.is_set() else None) from None
        finally:
            answered.set()
        if reply.is_out_of_memory:
            raise DeviceMemoryError(reply.error)
        return reply

    def _fault(self, process: "subprocess.Popen[bytes]", timeout: float | None) -> Exception:
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        last_words = ""
        with suppress(OSError):
            last_words = (self._folder / "stderr").read_text(errors="replace").strip()[-500:]
        self.stop()
        if timeout is not None:
            return WorkerFault(f"no answer in {timeout:g} s", timed_out=True)
        if process.returncode == -signal.SIGKILL:  # by `close`, or by the system for want of memory
            return DeviceMemoryError("the worker process was killed from outside")
        return WorkerFault(f"the worker process ended with status {process.returncode}. {last_words}".strip())

    def stop(self) -> None:
        with self._lifecycle:
            self._stop()

    def close(self) -> None:
        with self._lifecycle:
            self._closed = True
            self._stop()

    def _stop(self) -> None:
        if process := self._process:
            self._process, self.problems = None, set()
            _kill(process)
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()
            shutil.rmtree(self._folder, ignore_errors=True)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # with any linker that it started
