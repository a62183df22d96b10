"""The threads around a measurer."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from threading import Thread
from typing import TypeVar

_SWITCH_SECONDS = 1e-4
_Result = TypeVar("_Result")


def switch_quickly() -> Callable[[], None]:
    """Our threads wait for the interpreter after each read and write, and the search hardly ever lets go of it.

    Returns the function that undoes this.
    """
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    return partial(sys.setswitchinterval, before)


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """On a thread that, unlike an executor's, does not hold up the process's exit."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
