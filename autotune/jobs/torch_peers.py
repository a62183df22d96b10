"""The ways that PyTorch offers to a task's result on a CUDA device, through cuBLAS and cuDNN."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from autotune.jobs.peer import Peer
from autotune.language.contiguous import reach, view_of
from autotune.language.reference import Array
from autotune.language.task import Task
from autotune.runtime.base import as_bytes

Tensors = dict[str, Any]

_WITH_EXTRA_RELU = "cudnn-fused-relu"

_IN_PLACE: dict[str | None, Callable[[Any], Any]] = {
    None: lambda y: y,
    "relu": torch.relu_,
    "relu6": partial(functional.relu6, inplace=True),
    "sigmoid": torch.sigmoid_,
    "silu": partial(functional.silu, inplace=True),
    "hardswish": partial(functional.hardswish, inplace=True),
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
}


def _tail(task: Task, y: Any, given: Tensors, has_activated: bool = False) -> Any:
    y = y if has_activated else _IN_PLACE[task.act](y)
    if task.residual:
        y = y.add_(given["residual"]) if task.residual == "add" else y.mul_(given["residual"])
    return _IN_PLACE[task.post](y)


def _matmul_ways(task: Task) -> dict[str, Callable[[Tensors], Any]]:
    def linear(t: Tensors) -> Any:
        return _tail(task, functional.linear(t["x"], t["w"], t.get("bias")), t)

    def fused(t: Tensors) -> Any:
        return _tail(task, torch._addmm_activation(t["bias"], t["x"], t["w"].T, use_gelu=task.act != "relu"), t, True)

    def batched(t: Tensors) -> Any:
        y = torch.bmm(t["x"], t["w"].mT)
        return _tail(task, y.add_(t["bias"]) if task.bias else y, t)

    if task.op == "batch_matmul":
        return {"cublas": batched}
    return {"cublas": linear} | ({"cublas-fused": fused} if task.bias and task.act in ("relu", "gelu_tanh") else {})


def _conv_ways(task: Task) -> dict[str, Callable[[Tensors], Any]]:
    top, left, bottom, right = task.pad
    is_even = (top, left) == (bottom, right)
    window = (task.stride, (top, left) if is_even else (0, 0), task.dilation, task.groups)

    def image(t: Tensors) -> Any:
        return t["x"] if is_even else functional.pad(t["x"], (left, right, top, bottom))

    def separate(t: Tensors) -> Any:
        return _tail(task, functional.conv2d(image(t), t["w"], t.get("bias"), *window), t)

    def with_relu(t: Tensors) -> Any:
        return _tail(task, torch.cudnn_convolution_relu(image(t), t["w"], t.get("bias"), *window), t, True)

    def with_residual(t: Tensors) -> Any:
        return torch.cudnn_convolution_add_relu(image(t), t["w"], t["residual"], 1.0, t.get("bias"), *window)

    ways: dict[str, Callable[[Tensors], Any]] = {"cudnn-separate": separate}
    if task.act == "relu":
        ways["cudnn-fused"] = with_relu
    elif task.bias and not task.act and not task.residual:
        # PyTorch adds a lone bias in a second kernel. cuDNN could fuse it, and this call shows at what speed.
        ways[_WITH_EXTRA_RELU] = with_relu
    elif (task.act, task.residual, task.post) == (None, "add", "relu"):
        ways["cudnn-fused"] = with_residual
    return ways


def graph_timer(way: Callable[[Tensors], Any], sets: list[Tensors], calls: int) -> Callable[[], float]:
    """As ours is timed. Each result is dropped, so all calls write the same memory, as ours do."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        way(sets[0])
        graph.capture_begin()
        try:
            for call in range(calls):
                way(sets[call % len(sets)])
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(inputs_of_the_graph: object = sets) -> float:
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return seconds


def _copy_peers(task: Task, source: Any, sets: int, calls: int) -> Iterator[Peer]:
    shape, strides = view_of(task.values)
    lowest, _ = reach(shape, strides)
    flipped = [axis for axis, stride in enumerate(strides) if stride < 0]
    dense = torch.empty(math.prod(shape), dtype=source.dtype, device=source.device)
    copies = [
        {"x": source.clone().as_strided(shape, [abs(stride) for stride in strides], task.offset)} for _ in range(sets)
    ]

    def copy(t: Tensors) -> Any:
        return t["x"].flip(flipped).contiguous() if lowest else t["x"].clone(memory_format=torch.contiguous_format)

    yield Peer("torch", copy(copies[0]).reshape(-1).view(torch.uint8).cpu().numpy(), graph_timer(copy, copies, calls))
    plain = [{"x": torch.randint(255, (dense.nbytes,), dtype=torch.uint8, device=dense.device)} for _ in range(sets)]
    yield Peer("plain copy", None, graph_timer(lambda t: t["x"].clone(), plain, calls), is_vendor=False)


def peers(
    task: Task, inputs: dict[str, Array], sets: int, calls: int, ordinal: int, with_compile: bool
) -> Iterator[Peer]:
    torch.cuda.set_device(ordinal)
    dtype = getattr(torch, task.dtype)
    given = {name: torch.from_numpy(as_bytes(array).copy()).cuda().view(dtype) for name, array in inputs.items()}
    if task.op == "contiguous":
        yield from _copy_peers(task, given["x"], sets, calls)
        return
    given = {name: tensor.reshape(inputs[name].shape) for name, tensor in given.items()}
    layouts = {"": given}
    if task.op == "conv2d":
        nhwc = {name: tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for name, tensor in given.items()}
        layouts = {
            "-nhwc": nhwc,
            "-nchw": {name: t.clone(memory_format=torch.contiguous_format) for name, t in nhwc.items()},
        }
    ways = _conv_ways(task) if task.op == "conv2d" else _matmul_ways(task)

    with ExitStack() as settings:
        use_tf32 = task.precision == "tf32"
        settings.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=use_tf32))
        settings.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", torch.backends.cuda.matmul.allow_tf32)
        torch.backends.cuda.matmul.allow_tf32 = use_tf32
        for layout, tensors in layouts.items():
            copies = [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(sets)]
            named = {name + layout: way for name, way in ways.items()}
            if with_compile and layout != "-nchw":
                torch.compiler.reset()
                named["torch.compile"] = torch.compile(next(iter(ways.values())), dynamic=False)
            for name, way in named.items():
                try:
                    y = way(copies[0])
                except RuntimeError:
                    if "fused" not in name:  # only a fused call may lack an engine for the shape
                        raise
                    continue
                result = np.asarray((y.permute(0, 2, 3, 1) if layout else y).float().cpu())
                yield Peer(
                    name,
                    None if name.startswith(_WITH_EXTRA_RELU) else result,
                    graph_timer(way, copies, calls),
                    is_vendor=name != "torch.compile",
                )
