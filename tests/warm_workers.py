"""Hands a closed measurer's idle worker processes to the next one.

Starting them, and PoCL's first build in each, takes longer than most tests' kernels do. A worker that has run a wrong
kernel is never handed on, since its measurer has stopped it. Commands that a test starts have workers of their own.
"""

import copy
import os
import threading
from contextlib import contextmanager
from unittest import mock

from autotune.measure import local, messages
from autotune.measure.process import Worker

_MOST_SPARES = 6
_spares = []
_handing = threading.Lock()


class WarmWorker(Worker):
    def __init__(self, target, architecture, measures):
        super().__init__(target, architecture, measures)
        self._asking, self._is_open, self._started_with = threading.Lock(), False, None

    def _spawn(self):
        settings = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self._started_with, self._is_open = (self._arguments, self._measures, settings), False
        with _handing:
            for spare in reversed(_spares):
                if spare._started_with == self._started_with and spare._process.poll() is None:
                    _spares.remove(spare)
                    self._process, self._folder, self._requests = spare._process, spare._folder, spare._requests
                    self._is_open = True
                    return
        super()._spawn()

    def set_up(self, request):
        if not (self._is_open and isinstance(request, messages.Open)):  # each would lower a compiler's priority further
            super().set_up(request)
            self._is_open = True

    def ask(self, request, timeout):
        with self._asking:
            return super().ask(request, timeout)

    def close(self):
        if self._uses_folder and self._asking.acquire(blocking=False):
            with self._lifecycle, _handing:
                self._closed = True
                if self._process and self._is_open and (self._folder / "stderr").exists():
                    _spares.append(copy.copy(self))
                    self._process = None
            self._asking.release()
        super().close()
        _stop_spares(_MOST_SPARES)


def _stop_spares(kept):
    with _handing:
        while len(_spares) > kept:
            _spares.pop(0)._stop()


@contextmanager
def shared_workers():
    with mock.patch.object(local, "Worker", WarmWorker):
        yield
    _stop_spares(0)
