"""A device whose times a test sets, and a script that runs nights on it and signals them.

Usage: python scripted_nights.py JOBS.toml
For each line of input it starts a night in a process of its own, and prints that one's id and then its exit status.
"""

import itertools
import os
import sys
import zlib
from concurrent.futures import Future

from autotune.cli import main
from autotune.logs.files import LogWriter
from autotune.measure.protocol import Measurement
from autotune.spec.device import DeviceInfo

DEVICE = DeviceInfo("cuda", "Scripted", 40, 1024, 48 << 10, 4 << 20, 1.5e9, 3e11, capability=75)


class ScriptedDevice:
    """Stands in for a `Placement` and for its measurer."""

    device, parallelism, shares_host = DEVICE, 2, False

    def __init__(self):
        self.load = 1.0  # slows every kernel, the controls too
        self.usual = lambda program: 1e-6 * (1000 + zlib.crc32(repr(program).encode()) % 1000)
        self.special = {}  # by program: seconds, or a failure's status
        self.spread = 0.0
        self.control_status = "ok"
        self.hangs_in_trials = False

    def __call__(self, *_, **__):
        return self

    def open(self, timeout):
        return self

    def _measure(self, program, is_trial):
        is_control = program.run[0].name.startswith("control")
        if is_control:
            outcome = 1e-5 if self.control_status == "ok" else self.control_status
        else:
            outcome = self.special.get(program) or self.usual(program)
            outcome = outcome(is_trial) if callable(outcome) else outcome
        if isinstance(outcome, str):
            return Measurement(outcome, message="as scripted | <b>@all</b> `\n# heading")
        return Measurement("ok", tuple(outcome * self.load * (1 + self.spread * step) for step in (-1, 0, 1)))

    def submit(self, problem, programs):
        return [Future() if self.hangs_in_trials else _done(self._measure(each, True)) for each in programs]

    def compare(self, problem, programs):
        return _done([self._measure(each, False) for each in programs])

    def forget(self, problem):
        """It keeps none."""

    def close(self):
        """It holds nothing."""


def _done(result):
    future = Future()
    future.set_result(result)
    return future


def _night_that_keeps_improving(jobs_file, number):
    """Each config is faster than all before it, so the hub is rewritten often. Finished records go to finished.txt."""
    device, counter, known, append = ScriptedDevice(), itertools.count(), {}, LogWriter.append
    device.usual = lambda program: known.setdefault(program, 0.5**number * 0.99 ** next(counter))
    finished = os.open("finished.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def noted(writer, record):
        append(writer, record)
        os.write(finished, b".")

    LogWriter.append, job.Placement = noted, device
    sys.stdout = sys.stderr
    return main(["nightly", jobs_file])


if __name__ == "__main__":
    from autotune.jobs.nightly import job, night  # noqa: F401 - once, for all the nights

    for number, _ in enumerate(sys.stdin):
        if not (child := os.fork()):
            os._exit(_night_that_keeps_improving(sys.argv[1], number))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
