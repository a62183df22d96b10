"""Refuses what cannot fit before it is allocated, since a host that overcommits would grant it and kill the process."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from autotune.spec.errors import DeviceMemoryError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 62]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # "max" for none
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(what: str, nbytes: int, available: int, where: str) -> None:
    if nbytes > available:
        raise DeviceMemoryError(f"{what} needs {nbytes >> 20:,} MB of memory, and {where} has {available >> 20:,} MB")
