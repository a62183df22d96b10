"""`@autotune.onnx_operator`: a user's task stands for a node. Importing this needs no onnx package."""

from collections.abc import Callable
from typing import Any, TypeVar

from autotune.spec.errors import AutotuneError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_registered: dict[tuple[str, str], Callable[..., Any]] = {}


def onnx_operator(name: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Registers a function that gives the task for each such node, or None to pass it on.

    It takes the node's inputs, each with a `shape` and a `dtype`, and then its attributes by name. The task's inputs
    and outputs are the node's. A later registration replaces an earlier one.
    """
    if not (name and isinstance(name, str) and isinstance(domain, str)):
        raise AutotuneError('onnx_operator takes the names of an operator and its domain: ("Snake", domain="lab")')

    def add(function: _Function) -> _Function:
        _registered[_key(name, domain)] = function
        return function

    return add


def user_converter(name: str, domain: str) -> Callable[..., Any] | None:
    return _registered.get(_key(name, domain))


def _key(name: str, domain: str) -> tuple[str, str]:
    return name, "" if domain == "ai.onnx" else domain
