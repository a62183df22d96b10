"""PyTorch's kernels for narrow types, on a CUDA device."""

from collections.abc import Iterator
from typing import Any

import torch

from autotune.jobs.peer import Peer
from autotune.jobs.torch_peers import Tensors, Way, graph_timer, on_device, peer_of, with_epilogue
from autotune.language.reference import Array
from autotune.operators import quantization
from autotune.operators.task import Task


def narrow_ways(task: Task, given: Tensors) -> Iterator[Way]:
    """Those that do less than the task are there to show a library's best case, and have no result to compare."""
    if task.op != "dense" or task.x_zero or task.qdq or task.dtype in quantization.EIGHT_BITS:
        return
    dtype, x_type = getattr(torch, task.dtype), quantization.input_type(task.values)
    is_plain = not task.group and "zeros" not in given
    if is_plain and x_type == task.weight_dtype == "int8":
        yield Way("cublas-int8-unscaled", lambda t: torch._int_mm(t["x"], t["w"].T), given, False)
    elif is_plain and x_type == task.weight_dtype == quantization.FLOAT8:
        one = given["scales"].new_ones(())
        rows = given.get("x_scale", one).reshape(-1, 1).expand(task.m, 1).contiguous()

        def scaled(t: Tensors) -> Any:
            return with_epilogue(task, torch._scaled_mm(t["x"], t["w"].T, t["rows"], t["lines"], out_dtype=dtype), t)

        yield Way("cublas-row-scales", scaled, given | {"rows": rows, "lines": given["scales"][None]})
        yield Way("cublas-one-scale", scaled, given | {"rows": one, "lines": one}, False)
    elif is_plain and task.weight_dtype == "int8" and x_type == task.dtype:

        def bytes_only(t: Tensors) -> Any:
            return with_epilogue(task, torch._weight_int8pack_mm(t["x"], t["w"], t["scales"]), t)

        yield Way("torch-int8", bytes_only, given | {"scales": given["scales"].to(dtype)})
    elif task.weight_dtype == "uint4" and x_type == task.dtype == "bfloat16" and _suits_tinygemm(task):
        # It wants the first code in the high half, and computes (code - 8) * scale + shift.
        w, scales = given["w"] << 4 | given["w"] >> 4, given["scales"]
        factors = torch.stack([scales, (8 - given.get("zeros", 0)) * scales], -1).transpose(0, 1).to(dtype).contiguous()

        def tinygemm(t: Tensors) -> Any:
            return with_epilogue(task, torch._weight_int4pack_mm(t["x"], t["w"], task.group, t["scales"]), t)

        yield Way("tinygemm", tinygemm, given | {"w": torch._convert_weight_to_int4pack(w, 8), "scales": factors})


def _suits_tinygemm(task: Task) -> bool:
    return task.group in (32, 64, 128, 256) and task.n % 8 == task.k % max(128, task.group) == 0


def peers(task: Task, inputs: dict[str, Array], sets: int, calls: int, ordinal: int) -> Iterator[Peer]:
    torch.cuda.set_device(ordinal)
    for way in narrow_ways(task, on_device(inputs, "cuda")):
        yield from peer_of(way, graph_timer, sets, calls)
