"""NumPy work on all the host's cores."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_MOST_THREADS = 32
_NAME = "autotune-reference"
_TURN = threading.Lock()  # BLAS has one setting for the whole process
_Item = TypeVar("_Item")


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


def on_all_cores(work: Callable[[_Item], object], items: Iterable[_Item]) -> None:
    from threadpoolctl import threadpool_limits

    items = list(items)
    if len(items) < 2 or threading.current_thread().name.startswith(_NAME):
        for item in items:
            work(item)
        return
    with _TURN, threadpool_limits(1, "blas"), ThreadPoolExecutor(thread_count(), _NAME) as pool:
        list(pool.map(work, items))
