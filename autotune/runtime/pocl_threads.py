"""Keeps each of PoCL's threads on a core of its own.

They sleep between kernels, and Linux often wakes two on one core, where a short kernel then takes twice as long. PoCL's
own setting for this counts cores from 0, whichever the process may use, and aborts on one that it may not.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path


def native_threads() -> set[int]:
    """Python's own are left out, as one may start at any time. There are none without Linux's /proc."""
    every = {int(each.name) for each in Path("/proc/self/task").glob("*")}
    return every - {each.native_id for each in threading.enumerate()}


def pin(threads: set[int]) -> None:
    """Only if they are as many as the cores. With fewer, processes would crowd on the first ones."""
    if threads and "POCL_AFFINITY" not in os.environ and len(threads) == len(cores := os.sched_getaffinity(0)):
        with suppress(OSError):  # a sandbox may forbid it
            for thread, core in zip(sorted(threads), sorted(cores), strict=True):
                os.sched_setaffinity(thread, {core})
