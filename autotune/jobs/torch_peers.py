"""The ways that PyTorch offers to a task's result on a CUDA device, through cuBLAS and cuDNN."""

import math
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from autotune.jobs import cublaslt_peers
from autotune.jobs.peer import Peer, by_input_channel
from autotune.language.reference import Array
from autotune.operators.contiguous import reach, view_of
from autotune.operators.products import CONVOLUTIONS
from autotune.operators.task import Task
from autotune.runtime.base import as_bytes
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import AutotuneWarning

Tensors = dict[str, Any]

_WITH_EXTRA_RELU = "cudnn-fused-relu"
_WITHOUT_EPILOGUE = "cudnn-bare"  # PyTorch fuses none into a transposed convolution. This is as if it were free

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


class Way(NamedTuple):
    name: str
    call: Callable[[Tensors], Any]
    tensors: Tensors  # in the form that it is fastest with, which is made beforehand
    is_comparable: bool = True  # whether its result is meant to be the task's


def on_device(arrays: dict[str, Array], device: str) -> Tensors:
    raw = {name: torch.from_numpy(as_bytes(array).copy()).to(device) for name, array in arrays.items()}
    return {name: raw[name].view(getattr(torch, each.dtype.name)).reshape(each.shape) for name, each in arrays.items()}


def peer_of(way: Way, timer: Callable[..., Callable[[], float]], sets: int, calls: int) -> Iterator[Peer]:
    """None if it has no kernel for the shape. Any other fault is told, and does not stop the others."""
    try:
        with warnings.catch_warnings(action="ignore"):  # each back end that is left out says why
            result = np.asarray(way.call(way.tensors).float().cpu())
        copies = [{name: tensor.clone() for name, tensor in way.tensors.items()} for _ in range(sets)]
        yield Peer(way.name, result if way.is_comparable else None, timer(way.call, copies, calls))
    except Exception as error:
        if not any(words in str(error) for words in ("No available kernel", "No viable backend")):
            warnings.warn(f"{way.name} is left out: {error}", AutotuneWarning, stacklevel=1)


def with_epilogue(task: Task, y: Any, given: Tensors) -> Any:
    return _tail(task, y.add_(given["bias"]) if task.bias else y, given)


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
        return with_epilogue(task, torch.bmm(t["x"], t["w"].mT), t)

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


def _transposed_ways(task: Task) -> dict[str, Callable[[Tensors], Any]]:
    top, left, bottom, right = task.pad
    # PyTorch cuts both ends alike, and adds less than a stride.
    is_native = (top, left) == (bottom, right) and all(map(operator.lt, task.output_pad, task.stride))
    window = (task.stride, *(((top, left), task.output_pad) if is_native else (0, 0)), task.groups, task.dilation)
    edges = (-left, task.output_pad[1] - right, -top, task.output_pad[0] - bottom)

    def bare(t: Tensors) -> Any:
        y = functional.conv_transpose2d(t["x"], t["w"], None, *window)
        return y if is_native else functional.pad(y, edges)

    def separate(t: Tensors) -> Any:
        return _tail(task, bare(t).add_(t["bias"][:, None, None]) if task.bias else bare(t), t)

    has_epilogue = task.bias or task.act or task.residual
    return {"cudnn-separate": separate} | ({_WITHOUT_EPILOGUE: bare} if has_epilogue else {})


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
    element = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[SIZES[task.dtype]]
    source = source.view(element)  # our kernel takes it as words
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
    if task.op == "conv2d_transpose":
        inputs = inputs | {"w": by_input_channel(task, inputs["w"])}
    given = on_device(inputs, "cuda")
    if task.op == "contiguous":
        yield from _copy_peers(task, given["x"], sets, calls)
        return
    layouts = {"": given}
    if task.op in CONVOLUTIONS:
        nhwc = {name: tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for name, tensor in given.items()}
        layouts = {
            "-nhwc": nhwc,
            "-nchw": {name: t.clone(memory_format=torch.contiguous_format) for name, t in nhwc.items()},
        }
    ways = {"conv2d": _conv_ways, "conv2d_transpose": _transposed_ways}.get(task.op, _matmul_ways)(task)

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
                    None if name.startswith((_WITH_EXTRA_RELU, _WITHOUT_EPILOGUE)) else result,
                    graph_timer(way, copies, calls),
                    is_vendor=name != "torch.compile",
                )
            yield from cublaslt_peers.peers(task, copies, calls, graph_timer)
