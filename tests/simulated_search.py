"""A search on a measurer that makes up its times."""

import threading
import zlib
from collections import Counter
from concurrent.futures import Future

from helpers import H100

from autotune import Task
from autotune.logs.files import LogWriter, read_logs
from autotune.measure.protocol import Measurement
from autotune.search.options import Options
from autotune.search.session import Session
from autotune.spec.errors import DeviceMemoryError

DENSE = "dense:m=256,n=256,k=256,dtype=float16"


def hashed_seconds(program):
    return 1e-5 * (1 + zlib.crc32(repr(program).encode()) / 2**32)


class Simulated:
    parallelism, shares_host = 2, True

    def __init__(self, trial=hashed_seconds, final=None, device=H100, delay=0):
        self.device, self._trial, self._final, self._delay = device, trial, final or trial, delay

    def _later(self, work):
        future = Future()

        def finish():
            try:
                future.set_result(work())
            except DeviceMemoryError as error:
                future.set_exception(error)

        threading.Timer(self._delay, finish).start() if self._delay else finish()
        return future

    @staticmethod
    def _measurement(outcome):
        return Measurement(outcome, message="simulated") if isinstance(outcome, str) else Measurement("ok", (outcome,))

    def submit(self, problem, programs):
        return [self._later(lambda each=each: self._measurement(self._trial(each))) for each in programs]

    def compare(self, problem, programs):
        return self._later(lambda: [self._measurement(self._final(each)) for each in programs])

    def forget(self, problem):
        pass


def run(log, workloads, measurer=None, **options):
    return Session(measurer or Simulated(), LogWriter(log), Options(**options)).run(Counter(map(Task.parse, workloads)))


def trials_in(log):
    return [entry.record for entry in read_logs([log]) if not entry.record.result.confirmed]
