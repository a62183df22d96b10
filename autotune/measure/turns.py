"""Tuners and benchmarks that share a cache folder take turns on a device."""

import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from autotune.runtime.cache import cache_folder
from autotune.runtime.targets import Target, identity
from autotune.spec.errors import AutotuneWarning

_BEAT_SECONDS = 0.25
_SILENCE_SECONDS = 3
_WAIT_SECONDS = 0.02


@contextmanager
def exclusive_use(target: Target, cancelled: threading.Event | None = None) -> Iterator[None]:
    """Goes ahead without a turn where the cache folder cannot be written, or the holder is suspended."""
    path = cache_folder() / f"device-{identity(target)}"
    lock, heartbeat = FileLock(f"{path}.lock"), Path(f"{path}.beat")
    with ExitStack() as held:
        with suppress(OSError):
            if _acquire(lock, heartbeat, cancelled):
                held.callback(lock.release)
                heartbeat.touch()
                threading.Thread(target=_beat, args=(heartbeat, done := threading.Event()), daemon=True).start()
                held.callback(done.set)
        yield


def _acquire(lock: FileLock, heartbeat: Path, cancelled: threading.Event | None) -> bool:
    while not (cancelled and cancelled.is_set()):
        with suppress(Timeout):
            lock.acquire(_WAIT_SECONDS, poll_interval=0.002)
            return True
        if time.time() - heartbeat.stat().st_mtime > _SILENCE_SECONDS:
            warnings.warn("a suspended process holds the device, so it is used out of turn", AutotuneWarning, 1)
            return False
    raise CancelledError


def _beat(heartbeat: Path, done: threading.Event) -> None:
    while not done.wait(_BEAT_SECONDS):
        with suppress(OSError):
            heartbeat.touch()
