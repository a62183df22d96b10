"""cuBLASLt tuned: each algorithm that its heuristic offers for `x @ w.T`, where PyTorch would take only the first."""

import ctypes as c
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from autotune.jobs.peer import Peer
from autotune.operators.task import Task
from autotune.spec.errors import AutotuneWarning

NAME = "cublaslt"

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_TF32, _TRANSA, _MAX_WORKSPACE = 68, 77, 3, 1
_RESULT_BYTES, _OFFERED, _WORKSPACE_BYTES = 96, 16, 64 << 20

Tensors = dict[str, Any]
Algorithm = Callable[[Tensors], Any]


@cache
def _library() -> Any:
    """A symbol is also looked up in what a library links, so this finds the release that PyTorch loaded."""
    return c.CDLL(torch._C.__file__)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} gives status {status}")


def _made(name: str, *arguments: Any) -> c.c_void_p:
    _call(f"{name}Create", c.byref(pointer := c.c_void_p()), *arguments)
    return pointer


@cache
def _handle(device: Any) -> c.c_void_p:
    return _made("")


def _at(tensor: Any) -> c.c_void_p:
    return c.c_void_p(tensor.data_ptr())


def _algorithms(task: Task, device: Any) -> list[Algorithm]:
    """Its matrices are column-major, so it computes the transpose: `w @ x.T`."""
    m, n, k, compute = task.m, task.n, task.k, _COMPUTE_TF32 if task.precision == "tf32" else _COMPUTE_32F
    handle, product, preference = _handle(device), _made("MatmulDesc", compute, 0), _made("MatmulPreference")
    _call("MatmulDescSetAttribute", product, _TRANSA, c.byref(c.c_int(1)), c.c_size_t(4))
    room = c.byref(c.c_uint64(_WORKSPACE_BYTES))
    _call("MatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE, room, c.c_size_t(8))
    w, x, y = (
        _made("MatrixLayout", _TYPES[task.dtype], c.c_uint64(rows), c.c_uint64(columns), c.c_int64(rows))
        for rows, columns in ((k, n), (k, m), (n, m))
    )
    results, count = (c.c_uint64 * (_RESULT_BYTES // 8 * _OFFERED))(), c.c_int()
    _call("MatmulAlgoGetHeuristic", handle, product, w, x, y, y, preference, _OFFERED, results, c.byref(count))

    def run(number: int, given: Tensors) -> Any:
        out = given["x"].new_empty(m, n)
        factors = (c.byref(c.c_float(1)), _at(given["w"]), w, _at(given["x"]), x)
        written = (c.byref(c.c_float(0)), _at(out), y, _at(out), y)
        how = (c.byref(results, number * _RESULT_BYTES), _at(given["workspace"]), c.c_size_t(_WORKSPACE_BYTES))
        _call("Matmul", handle, product, *factors, *written, *how, c.c_void_p(torch.cuda.current_stream().cuda_stream))
        return out

    return [partial(run, number) for number in range(count.value)]


def peers(task: Task, sets: list[Tensors], calls: int, timer: Callable[..., Callable[[], float]]) -> Iterator[Peer]:
    """Only for a dense layer with no epilogue. An algorithm that fails is left out."""
    if task.op != "dense" or task.bias or task.act or task.residual or task.post:
        return
    device = sets[0]["x"].device
    try:
        algorithms = _algorithms(task, device)
        workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    except (AttributeError, RuntimeError) as error:  # a PyTorch that lacks the library, or a shape that this refuses
        warnings.warn(f"{NAME} is left out: {error}", AutotuneWarning, stacklevel=1)
        return
    sets = [each | {"workspace": workspace} for each in sets]  # which a timer keeps alive
    for number, algorithm in enumerate(algorithms):
        with suppress(RuntimeError):
            result = np.asarray(algorithm(sets[0]).float().cpu())
            yield Peer(f"{NAME}-{number}", result, timer(algorithm, sets, calls), is_optional=True)
