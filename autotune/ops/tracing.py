"""Has `torch.compile` trace an operator as one node. It imports no PyTorch, and costs other calls nothing."""

import inspect
from collections.abc import Callable
from typing import Any

from autotune.operators.einsum import OPERANDS


def trace_as_node(function: Callable[..., Any]) -> None:
    parameters = inspect.signature(function).parameters.values()
    name, names, most = function.__name__, tuple[str, ...](), 0
    for each in parameters:
        names += tuple(map(str, range(len(OPERANDS)))) if each.kind is each.VAR_POSITIONAL else (each.name,)
        most = most if each.kind is each.KEYWORD_ONLY else len(names)

    def traced(*args: Any, **kwargs: Any) -> Any:
        from autotune.ops import torch_operator

        if len(args) > most or any(key not in names[len(args) :] for key in kwargs):
            return torch_operator.untraced(name, args, kwargs)  # which names the mistake
        given = {names[at]: each for at, each in enumerate(args)}
        given.update(kwargs)
        return torch_operator.traced(name, {key: given[key] for key in names if key in given})

    function._torchdynamo_inline = traced  # type: ignore[attr-defined]  # Dynamo reads this in the function's place
