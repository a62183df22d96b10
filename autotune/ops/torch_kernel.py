"""The PyTorch operators that a traced call of a built kernel becomes. Dynamo imports this when it meets one."""

import json
from functools import cache
from typing import Any

import torch

from autotune.ops.quantized import Quantized
from autotune.ops.tickets import holder_of
from autotune.ops.torch_library import LIBRARY, TAGS, check_no_gradient
from autotune.spec.errors import WorkloadError


def traced(kernel: Any, inputs: tuple[Any, ...], out: Any, named: dict[str, Any]) -> Any:
    """Dynamo traces this. What does not fit the kernel's ports breaks the graph, and runs as it would outside."""
    ports, outputs, unseen = kernel._form
    given = {}
    rest = list(ports)
    for each in inputs:
        if each is not None and rest:
            given[rest.pop(0)[0]] = each
            del rest[: _further_parts(each, rest)]
        elif each is not None:
            return untraced(kernel, inputs, out, named)
    given.update({name: each for name, each in named.items() if each is not None and name not in unseen})
    updates = [name for _, name in outputs if name]
    scalars = [name for name, is_scalar in ports if is_scalar]
    read, roles, shapes = [kernel._ticket], [], {}
    written: list[Any] = []
    for name, each in given.items():
        if name in scalars and isinstance(each, (int, float)):
            role, tensor = "number", _as_tensor(each)
        elif hasattr(each, "_ticket") and name not in updates:
            role, tensor, shapes[name] = "ticket", each._ticket, each.shape
        elif isinstance(each, torch.Tensor):
            check_no_gradient(each)
            role, tensor, shapes[name] = "updated" if name in updates else "read", each, each.shape
        else:
            return untraced(kernel, inputs, out, named)
        (written if role == "updated" else read).append(tensor)
        roles.append((name, role))
    lengths = kernel._shapes.unchecked_outputs(shapes, named)
    if lengths is None or not shapes or any(name not in given for name in updates):
        return untraced(kernel, inputs, out, named)

    made = [(dtype, len(shape)) for (dtype, name), shape in zip(outputs, lengths, strict=True) if not name]
    numbers = [length for (_, name), shape in zip(outputs, lengths, strict=True) if not name for length in shape]
    operator = getattr(torch.ops.autotune, _operator(len(made)))
    text = _spelled(tuple(roles), tuple(made), unseen)
    new = operator(read, written, numbers + [named[name] for name in unseen], text)
    new = [] if not made else [new] if len(made) == 1 else list(new)
    results = [given[name] if name else new.pop(0) for _, name in outputs]
    if out is not None:
        outs = list(out) if isinstance(out, (tuple, list)) else [out]
        if [(each.shape, each.dtype) for each in outs] != [(each.shape, each.dtype) for each in results]:
            raise WorkloadError("out must have the shapes and the types of the results")
        results = [own if own is each else own.copy_(each) for own, each in zip(outs, results, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _further_parts(given: Any, ports: list[tuple[str, bool]]) -> int:
    """A quantized weight stands for its scales and zeros too."""
    return sum(name in ("scales", "zeros") for name, _ in ports[:2]) if isinstance(given, Quantized) else 0


def _as_tensor(number: Any) -> Any:
    """As an operator's number, each value would compile anew."""
    if isinstance(number, float):
        return torch.ones((), dtype=torch.float64, device="cpu") * number
    return torch.full((), number, dtype=torch.int64, device="cpu")


@torch.compiler.disable
def untraced(kernel: Any, inputs: tuple[Any, ...], out: Any, named: dict[str, Any]) -> Any:
    return kernel(*inputs, out=out, **named)


@torch.compiler.assume_constant_result
def _spelled(roles: tuple[Any, ...], made: tuple[Any, ...], unseen: tuple[str, ...]) -> str:
    return json.dumps([roles, made, unseen])


_parsed = cache(json.loads)


def _returned(results: list[Any]) -> Any:
    return None if not results else results[0] if len(results) == 1 else tuple(results)


def _run(read: list[Any], written: list[Any], numbers: list[int], text: str) -> Any:
    (roles, _, unseen), tensors, updated = _parsed(text), iter(read), iter(written)
    kernel, given = holder_of(next(tensors)), {}
    for name, role in roles:
        each = next(updated if role == "updated" else tensors)
        given[name] = each.item() if role == "number" else holder_of(each) if role == "ticket" else each
    results = kernel(**given, **dict(zip(unseen, numbers[len(numbers) - len(unseen) :], strict=True)))
    results = results if isinstance(results, tuple) else [results]
    return _returned([each for each, (_, name) in zip(results, kernel._form[1], strict=True) if not name])


def _fake(read: list[Any], written: list[Any], numbers: list[int], text: str) -> Any:
    (_, made, _), lengths = _parsed(text), iter(numbers)
    like = next((each for each in (*written, *read) if each.device.type != "cpu"), read[0])
    shapes = [([next(lengths) for _ in range(rank)], getattr(torch, dtype)) for dtype, rank in made]
    return _returned([like.new_empty(shape, dtype=dtype) for shape, dtype in shapes])


@cache
def _defined(count: int) -> str:
    """An operator that writes to its arguments cannot return a list, so there is one for each count of results."""
    name, results = f"kernel{count}", ", ".join(["Tensor"] * count)
    LIBRARY.define(f"{name}(Tensor[] read, Tensor(a!)[] written, SymInt[] numbers, str text) -> ({results})", tags=TAGS)
    LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autotune::{name}", _fake, lib=LIBRARY)
    return name


@torch.compiler.assume_constant_result
def _operator(count: int) -> str:
    return _defined(count)
