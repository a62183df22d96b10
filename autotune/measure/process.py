"""A worker process as its parent sees it: started on demand, and killed after any fault."""

import math
import os
import re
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
from autotune.measure.protocol import Problem
from autotune.runtime.pocl_cache import check_room, worker_settings
from autotune.runtime.targets import Target
from autotune.spec.errors import DeviceError, DeviceMemoryError

SET_UP_SECONDS = 120
_WATCH_SECONDS = 0.25
_MOST_REQUESTS = 500  # PoCL leaves a file in a worker's folder with each build that fails
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP")  # any other signal was sent from outside
_SHORTAGE = re.compile(
    "No space left|quota exceeded|Too many open files|Cannot allocate memory|bad_alloc|out of memory"
)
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
        self._uses_folder = target.kind == "opencl"
        self._arguments = [target.kind, str(target.number), architecture, str(os.getpid())]
        self._measures = measures
        self._process: subprocess.Popen[bytes] | None = None
        self._folder = Path()
        self._lifecycle = threading.Lock()
        self._closed = False
        self._requests = 0
        self.problems: set[int] = set()  # that the running process holds
        self.held: Problem | None = None  # whose bytes it has on the host

    def start(self) -> None:
        with self._lifecycle:
            if self._closed:
                raise DeviceError("the measurer was closed")
            if self._process and self._process.poll() is None and self._requests < _MOST_REQUESTS:
                return
            self._stop()
            try:
                self._spawn()
            except OSError as error:
                raise DeviceMemoryError(f"a worker process cannot be started: {error}") from None
        self.set_up(messages.Open(self._measures))

    def _spawn(self) -> None:
        self._folder, self._requests = Path(tempfile.mkdtemp(prefix="autotune-")), 0
        settings = worker_settings(self._folder)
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
        self._requests += self._uses_folder

        def watch() -> None:
            # In steps, so that time for which this process was suspended is not held against the program.
            steps = math.ceil(timeout / _WATCH_SECONDS)
            if not any(answered.wait(timeout / steps) for _ in range(steps)):
                if not _is_suspended(process):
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
        if reply.error and (shortage := self._shortage(reply.error)):
            self.stop()
            raise shortage
        return reply

    def _shortage(self, complaint: str) -> DeviceMemoryError | None:
        """Compilers report a folder that is full, or gone, as they would a bad source. Or they abort."""
        try:
            if self._uses_folder:
                (self._folder / "stderr").stat()  # PoCL makes the folder again if a cleaner has removed it
                check_room(self._folder)
        except OSError as error:
            return DeviceMemoryError(f"cannot write in {self._folder.parent}: {error.strerror}; free it, or set TMPDIR")
        found = _SHORTAGE.search(complaint)
        return DeviceMemoryError(f"the worker process ran short: {found[0]}") if found else None

    def _fault(self, process: "subprocess.Popen[bytes]", timeout: float | None) -> Exception:
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        last_words = ""
        with suppress(OSError):
            last_words = (self._folder / "stderr").read_text(errors="replace").strip()[-500:]
        shortage = self._shortage(last_words)
        self.stop()
        if shortage:
            return shortage
        if timeout is not None:
            return WorkerFault(f"no answer in {timeout:g} s", timed_out=True)
        if (number := -process.returncode) > 0 and number not in [signal.Signals[name] for name in _CRASHES]:
            return DeviceMemoryError(f"the worker process was stopped from outside ({signal.strsignal(number)})")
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
            self._process, self.problems, self.held = None, set(), None
            _kill(process)
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()
            shutil.rmtree(self._folder, ignore_errors=True)


def _is_suspended(process: "subprocess.Popen[bytes]") -> bool:
    with suppress(ChildProcessError, AttributeError):  # macOS has no waitid before Python 3.13
        return bool(os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # with any linker that it started
