"""Where PoCL unpacks kernels.

Its own cache has no limit, and it aborts the process on a file that is cut or gone. Ours holds the binaries already,
so each process gives PoCL a folder that no other reads, and that ends with it. It holds little more than
the kernels that are loaded.
"""

import atexit
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from autotune.runtime.cache import cache_folder
from autotune.spec.errors import DeviceError

# By default PoCL compiles a loaded binary all over again, for its work-group size.
_AS_COMPILED = {"POCL_WORK_GROUP_SPECIALIZATION": "0"}
_LEAST_ROOM_BYTES = 4 << 20
_SPARED = 16  # programs that are no longer loaded: a launch of one may still be queued
_FOLDER_IN_HEADER = re.compile(rb"poclbin.{,64}?([A-P]{2}/[A-P]{30,})", re.DOTALL)
_PRIVATE = "AUTOTUNE_PRIVATE_POCL_CACHE"  # tells a worker that the folder is its alone


class Lease:
    """While it lives, a program's files stay. PoCL may open them again at any launch."""


_root = os.environ.get(_PRIVATE)
_leases: dict[str, weakref.ref[Lease]] = {}  # by folder, the latest last
_leasing = threading.Lock()


def lease(binary: bytes) -> Lease | None:
    """Also removes the files of old programs that have no lease."""
    if not _root or not (found := _FOLDER_IN_HEADER.match(binary)):
        return None
    with _leasing:
        earlier = _leases.pop(name := found[1].decode(), None)
        own = (earlier and earlier()) or Lease()
        _leases[name] = weakref.ref(own)
        for old in [each for each, held in _leases.items() if not held()][:-_SPARED]:
            del _leases[old]
            shutil.rmtree(Path(_root, old), ignore_errors=True)
    return own


def runs_as_compiled() -> bool:
    return _AS_COMPILED.items() <= os.environ.items()


def worker_settings(folder: Path) -> dict[str, str]:
    return _AS_COMPILED | {"POCL_CACHE_DIR": str(folder), _PRIVATE: str(folder)}


def check_room(folder: Path) -> None:
    """Raises the `OSError` that a compiler would meet there."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(_LEAST_ROOM_BYTES))


def _claim(parent: Path | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="autotune-", dir=parent))
    lock, owner = FileLock(folder / "starting", thread_local=False), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)
            lock.release()

    atexit.register(remove)
    check_room(folder)
    lock.acquire()
    (folder / "starting").rename(folder / "in-use")  # so that no other process finds it unlocked
    return folder


def _own_folder() -> Path:
    with suppress(OSError):
        (parent := cache_folder() / "pocl").mkdir(parents=True, exist_ok=True, mode=0o700)
        for mark in parent.glob("*/in-use"):
            with suppress(OSError), FileLock(mark, timeout=0):  # its process was killed
                shutil.rmtree(mark.parent)
        return _claim(parent)
    try:
        return _claim(None)
    except OSError as error:
        raise DeviceError(f"neither {cache_folder()} nor a temporary folder can be written: {error}") from None


@contextmanager
def private_cache() -> Iterator[None]:
    """Surrounds the start of PoCL, which is when it reads the setting."""
    global _root
    if os.environ.get("POCL_CACHE_DIR"):
        yield
        return
    os.environ["POCL_CACHE_DIR"] = _root = str(_own_folder() / "kernels")
    try:
        yield
    finally:
        os.environ.pop("POCL_CACHE_DIR", None)  # a child may outlive the folder
    if os.path.exists(_root):  # or else there is no PoCL, or the program has started it for itself
        os.environ.update(_AS_COMPILED | dict(os.environ))
