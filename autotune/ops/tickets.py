"""Lets a weight or a kernel of ours pass through a PyTorch graph, as a small tensor that holds its number.

That tensor is an argument of the graph, so no guard and no cache knows one holder from another of its `_form`.
"""

import secrets
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from autotune.spec.errors import WorkloadError

_living = WeakValueDictionary[int, Any]()
_as_tensor: Callable[[int], Any] | None = None


def enrol(holder: Any, form: object) -> None:
    """Numbers are random, so one from another process finds nothing."""
    number = secrets.randbits(63)
    holder._form, _living[number] = form, holder
    if _as_tensor:
        holder._ticket = _as_tensor(number)


def issue_tickets(as_tensor: Callable[[int], Any]) -> None:
    """To the holders so far, and to all later ones. Until PyTorch traces a call, none needs one."""
    global _as_tensor
    _as_tensor = as_tensor
    for number, holder in _living.copy().items():
        holder._ticket = as_tensor(number)


def holder_of(ticket: Any) -> Any:
    if (holder := _living.get(ticket.item())) is None:
        raise WorkloadError("a weight or a kernel of this graph is gone: it cannot be saved without its model")
    return holder
