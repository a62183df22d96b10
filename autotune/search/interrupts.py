"""Lets a scheduler end a run as a person would."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RETRY_SECONDS = 0.02


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """SIGTERM ends the block as Ctrl-C does, unless the program handles it. A second one must not stop the saving."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    def repeat_if_dropped(dropped: Any) -> None:
        """Python drops an interrupt that lands in a finalizer, and imports and threads run many of those."""
        if dropped.exc_type is not KeyboardInterrupt or threading.current_thread() is not threading.main_thread():
            return earlier_hook(dropped)
        signal.signal(signal.SIGTERM, interrupt)
        retries.append(threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)))
        retries[-1].start()

    retries: list[threading.Timer] = []
    earlier_hook, sys.unraisablehook = sys.unraisablehook, repeat_if_dropped
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        try:
            sys.unraisablehook = earlier_hook
            for retry in retries:
                retry.join()  # or its signal would end the process
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
