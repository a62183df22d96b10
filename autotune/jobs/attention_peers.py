"""Attention by each of PyTorch's fused back ends, and by FlashAttention 3 where it is installed."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from autotune.jobs.peer import Peer, by_the_clock
from autotune.jobs.torch_peers import Tensors, Way, graph_timer, on_device, peer_of
from autotune.language.reference import Array
from autotune.operators.attention import scale_of
from autotune.operators.task import Task

_CUDA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_FLASH3 = {"flash_attn_interface": ("float16", "bfloat16"), "fa3_fwd_interface": ("bfloat16",)}
_MASK_ALIGNMENT = 16  # elements; PyTorch copies a mask whose rows have less
_FEW_QUERIES = 64


def _seen(task: Task, given: Tensors) -> Any:
    """The keys that the causal rule and the lengths leave."""
    keys = torch.arange(task.kv, device=given["q"].device)
    seen = torch.ones(1, 1, 1, task.kv, dtype=torch.bool, device=keys.device)
    if task.causal:
        seen = seen & (keys <= torch.arange(task.kv - task.q, task.kv, device=keys.device)[:, None])
    return seen & (keys < given["kv_lengths"].view(-1, 1, 1, 1)) if task.kv_lengths else seen


def _bias(task: Task, given: Tensors) -> Any:
    """All that hides keys, as one array to add. A mask of truth values would be converted in every call."""
    seen, added = _seen(task, given), given["q"].new_zeros(())
    if task.mask:
        mask = given["mask"]
        seen, added = (seen & mask, added) if task.mask == "bool" else (seen, mask.to(added.dtype))
    return functional.pad(torch.where(seen, added, -torch.inf), (0, -task.kv % _MASK_ALIGNMENT))


def _sdpa_ways(task: Task, given: Tensors, backends: dict[str, Any]) -> Iterator[Way]:
    group, plain = task.heads // (task.kv_heads or task.heads), {name: given[name] for name in "qkv"}
    needs_mask = bool(task.mask or task.kv_lengths)
    is_ragged = task.causal and task.q != task.kv
    masked = plain | {"bias": _bias(task, given)} if needs_mask or is_ragged else plain

    def attend(backend: Any, t: Tensors, rule: Any = None) -> Any:
        mask = t["bias"][..., : task.kv] if "bias" in t else rule
        is_causal, is_grouped = task.causal and mask is None, t["q"].shape[1] != t["k"].shape[1]
        with nullcontext() if backend is None else sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(
                t["q"], t["k"], t["v"], mask, is_causal=is_causal, scale=scale_of(task.values), enable_gqa=is_grouped
            )

    def as_rows(tensor: Any) -> Any:
        return tensor.expand(-1, task.heads, task.q, -1).reshape(len(tensor), -1, group * task.q, tensor.shape[-1])

    forms = {"": masked}
    if group > 1 and task.q <= _FEW_QUERIES and ("bias" in masked or not task.causal):
        per_row = [name for name in ("q", "bias") if name in masked and masked[name].shape[1:3] != (1, 1)]
        forms["-packed"] = masked | {name: as_rows(masked[name]) for name in per_row}
    for name, backend in backends.items():
        for suffix, tensors in forms.items():
            yield Way(name + suffix, partial(attend, backend), tensors)
        if name == "efficient" and group > 1:  # which has no grouped heads
            repeated = {each: given[each].repeat_interleave(group, 1) for each in "kv"}
            yield Way(f"{name}-repeated", partial(attend, backend), masked | repeated)
        if name in ("flash2", "efficient") and is_ragged and task.q < task.kv and not needs_mask:
            yield Way(f"{name}-causal", partial(attend, backend, rule=causal_lower_right(task.q, task.kv)), plain)


def _flash3_ways(task: Task, given: Tensors) -> Iterator[Way]:
    package = next((name for name in _FLASH3 if importlib.util.find_spec(name)), None)
    if package is None or task.mask or task.dtype == "float32":
        return

    def attend(t: Tensors) -> Any:
        module, arrays = importlib.import_module(package), (t[name].transpose(1, 2) for name in "qkv")
        options = {"softmax_scale": scale_of(task.values), "causal": task.causal, "num_splits": 0}
        if task.kv_lengths:
            y = module.flash_attn_with_kvcache(*arrays, cache_seqlens=t["kv_lengths"], **options)
        else:
            y = module.flash_attn_func(*arrays, **options)
        return (y[0] if isinstance(y, tuple) else y).transpose(1, 2)

    if task.causal and task.kv_lengths:  # it would align the queries with each length, and so do other work
        return
    if task.dtype in _FLASH3[package]:
        yield Way("flash3", attend, given)
    else:
        yield Way("flash3-in-bfloat16", attend, given | {name: given[name].bfloat16() for name in "qkv"}, False)


def _clock_timer(call: Callable[[Tensors], Any], sets: list[Tensors], calls: int) -> Callable[[], float]:
    def run() -> None:
        for number in range(calls):
            call(sets[number % len(sets)])

    return by_the_clock(run, calls)


def peers(task: Task, inputs: dict[str, Array], sets: int, calls: int, ordinal: int | None) -> Iterator[Peer]:
    """On the CUDA device of that number, or with none on the CPU."""
    given = on_device(inputs, "cpu" if ordinal is None else f"cuda:{ordinal}")
    given |= {name: given[name].nan_to_num(0) for name in "kv"}  # a mask does not hide a NaN
    if ordinal is None:
        for way in _sdpa_ways(task, given, {"torch": None}):  # naming a back end would add to its time
            yield from peer_of(way, _clock_timer, sets, calls)
        return
    torch.cuda.set_device(ordinal)
    for way in (*_sdpa_ways(task, given, _CUDA_BACKENDS), *_flash3_ways(task, given)):
        yield from peer_of(way, graph_timer, sets, calls)
