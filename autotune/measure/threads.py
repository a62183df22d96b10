"""Keeps a measurer's threads responsive."""

import sys
from collections.abc import Callable
from functools import partial

_SWITCH_SECONDS = 1e-4


def switch_quickly() -> Callable[[], None]:
    """Our threads wait for the interpreter after each read and write, and the search hardly ever lets go of it.

    Returns the function that undoes this.
    """
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    return partial(sys.setswitchinterval, before)
