"""The reference at scale, what the check of attention catches, and its peers."""

import importlib.util
import math
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import CPU

import autotune
from autotune import Task, axis, compute, tensor, where
from autotune.jobs.side_by_side import _agrees
from autotune.language import slicing
from autotune.language.margins import margins
from autotune.language.reference import Evaluator, evaluate, held_bytes
from autotune.measure.checker import checkers
from autotune.runtime.base import as_bytes
from autotune.runtime.targets import open_device, resolve
from autotune.search.problems import random_problem
from autotune.spec.dtypes import numpy_dtype

TILE = 32
MISTAKES = ["rescaling", "lazy rescaling", "first tile", "middle tile", "one key more", "one key less", "head"]


@autotune.workload
def written_attention(heads: int, q: int, kv: int, d: int, dtype: str = "float32", scores: str = "float32"):
    """Causal, with two heads to a group."""
    x, c, j = tensor("q", (1, heads, q, d), dtype), axis(d), axis(kv)
    k, v = (tensor(name, (1, heads // 2, kv, d), dtype) for name in "kv")
    rows, square = (1, heads, q), (1, heads, q, kv)
    dots = compute(square, lambda b, h, i, n: autotune.sum(x[b, h, i, c] * k[b, h // 2, n, c], c), dtype=scores)
    seen = compute(square, lambda b, h, i, n: where(n <= i + kv - q, dots[b, h, i, n] / math.sqrt(d), -math.inf))
    top = compute(rows, lambda *at: autotune.max(seen[*at, j], j))
    grown = compute(square, lambda *at: autotune.exp(seen[at] - top[at[:3]]))
    total = compute(rows, lambda *at: autotune.sum(grown[*at, j], j))
    shares = compute(square, lambda *at: grown[at] / total[at[:3]])
    return compute((*rows, d), lambda b, h, i, e: autotune.sum(shares[b, h, i, j] * v[b, h // 2, j, e], j))


@autotune.workload
def nearest_centres(n: int):
    """Rows are the middle axis, they read others' rows, and a near tie decides."""
    x, centres, r, j = tensor("x", (3, n, 5)), tensor("centres", (n, 5), "float16"), axis(5), axis(n)
    moved = compute((3, n, 5), lambda b, i, c: x[b, i, c] + x[b, n - 1 - i, c] / 3)
    far = compute((n, 3, n), lambda i, b, k: autotune.sum(moved[b, i, r] * centres[(i + k) // 2, r], r))
    smooth = compute((n, 3, n), lambda i, b, k: far[i, b, k] + where(k > 0, far[i, b, k - 1], 0), dtype="bfloat16")
    return compute((3, n), lambda b, i: autotune.argmax(smooth[i, b, j], j))


@autotune.workload
def gated_layers(n: int):
    x, first, second, r = tensor("x", (n, n)), tensor("first", (n, n)), tensor("second", (n, n)), axis(n)
    hidden = compute((n, n), lambda i, j: autotune.sum(x[i, r] * first[j, r], r))
    gated = compute((n, n), lambda i, j: hidden[i, j] / (1 + autotune.exp(-hidden[i, j])))
    return compute((n, n), lambda i, j: autotune.sum(gated[i, r] * second[j, r], r))


def inputs_of(task, problem):
    arrays = {t: np.frombuffer(problem.inputs[t.name], numpy_dtype(t.dtype)) for t in task.definition.inputs}
    return {t.name: array.reshape(task.definition.shape_of(t)) for t, array in arrays.items()}


def online_softmax(task, given, mistake=None):
    """As a kernel computes it: tile by tile in float32, with the weights rounded to the inputs' type."""
    given, dtype = {name.rstrip("_"): array for name, array in given.items()}, numpy_dtype(task.dtype)
    q, k, v = (given[name].astype(np.float32) for name in "qkv")
    heads = np.arange(q.shape[1])
    shared = heads % k.shape[1] if mistake == "head" else heads // (len(heads) // k.shape[1])
    scores, keys = q @ k[:, shared].swapaxes(2, 3) * np.float32(task.d**-0.5), np.arange(task.kv)
    if "mask" in given:
        mask = given["mask"]
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(np.float32)
    ends = given.get("kv_lengths", np.array(task.kv)).reshape(-1, 1, 1, 1)
    v = np.where(keys[:, None] < ends, v[:, shared], 0)
    if task.values.get("causal", True):
        ends = np.minimum(ends, np.arange(task.kv - task.q + 1, task.kv + 1)[:, None])
    scores = np.where(keys < ends + {"one key more": 1, "one key less": -1}.get(mistake, 0), scores, -np.inf)
    peak, total, sums = np.float32(-1e30), np.float32(0), np.float32(0)
    for first in range(0, task.kv, TILE):
        if first == {"first tile": 0, "middle tile": task.kv // TILE // 2 * TILE}.get(mistake):
            continue
        tile, before = scores[..., first : first + TILE], peak
        peak = np.maximum(peak, tile.max(-1, keepdims=True))
        weights, shrink = np.exp(tile - peak), np.exp(before - peak)
        total = total * shrink + weights.sum(-1, keepdims=True)
        if mistake == "lazy rescaling":  # wrong only where the maximum leaps
            shrink = np.where(peak - before > 5, np.float32(1), shrink)
        sums = sums * (1 if mistake == "rescaling" else shrink)
        sums = sums + weights.astype(dtype).astype(np.float32) @ v[:, :, first : first + TILE]
    return (sums / np.maximum(total, 1e-30)).astype(dtype)


def complaint(problem, got):
    device = open_device(resolve(CPU))
    memory = device.allocate(got.nbytes)
    device.upload(memory.handle, as_bytes(np.ascontiguousarray(got)))
    return checkers(device, problem)[0].complaint(memory.handle)


CHECKED = [
    "attention:b=1,heads=4,kv_heads=2,q=300,kv=300,d=64,causal=true",
    "attention:b=1,heads=4,kv_heads=2,q=5,kv=4000,d=128,causal=true",
    "attention:b=5,heads=8,kv_heads=2,q=1,kv=700,d=32,kv_lengths=true",
    "written_attention:heads=4,q=300,kv=333,d=64",
]
ODD = [
    "attention:b=4,heads=2,q=70,kv=45,d=8,causal=true,kv_lengths=true,mask=bool",
    "attention:b=2,heads=6,kv_heads=2,q=33,kv=200,d=1,mask=float32",
    "attention:b=1,heads=2,q=400,kv=400,d=256",
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("workload", CHECKED + ODD)
def test_a_right_kernel_passes_with_room_and_each_mistake_is_caught(workload, dtype):
    task = Task.parse(f"{workload},dtype={dtype}")
    problem = random_problem(task.definition, 0)
    given, want = inputs_of(task, problem), np.frombuffer(problem.expected, np.float32)
    right = online_softmax(task, given)
    assert complaint(problem, right) is None
    allowed = problem.tolerance * np.abs(want).max() + np.frombuffer(problem.margins or bytes(4), np.float32)
    assert (np.abs(right.astype(np.float32).reshape(-1) - want) / allowed).max() < 0.5
    for mistake in MISTAKES if workload in CHECKED else ():
        assert complaint(problem, online_softmax(task, given, mistake)), mistake


@pytest.mark.parametrize("workload", CHECKED[::3])
def test_a_faint_row_is_judged_by_its_own_magnitude(workload):
    task = Task.parse(f"{workload},dtype=bfloat16")
    problem = random_problem(task.definition, 0)
    rows = np.frombuffer(problem.expected, np.float32).reshape(-1, task.d).copy()
    faintest = np.abs(rows).max(1).argmin()
    assert np.abs(rows[faintest]).max() * 0.1 < problem.tolerance * np.abs(rows).max()
    rows[faintest] *= 1.1
    assert "its own bound" in complaint(problem, rows.astype(numpy_dtype("bfloat16")))


def test_inputs_have_every_sort_of_length_and_hidden_rows():
    given = Task.parse(ODD[0]).definition.random_inputs(0)
    assert given["kv_lengths"].tolist() == [39, 45, 0, 1]
    beyond = np.arange(45)[:, None] >= given["kv_lengths"].reshape(-1, 1, 1, 1)
    assert (np.isnan(given["k"]) == beyond).all() and (np.isnan(given["v"]) == beyond).all()
    assert 0.1 < given["mask"].any(-1).mean() < 0.9


def test_other_definitions_are_checked_as_before():
    for task in (gated_layers(16), written_attention(2, 8, 8, 16, "float16", scores="float16")):
        assert not task.definition.judges_rows and not random_problem(task.definition, 0).margins


def test_a_plain_attention_keeps_the_digest_that_the_first_release_gave_it():
    assert written_attention(2, 8, 8, 16, "float16").definition.digest == "3e006bf92835c83c"


@pytest.mark.parametrize(
    "workload", [*ODD[:2], CHECKED[2], "written_attention:heads=6,q=37,kv=50,d=4", "nearest_centres:n=90"]
)
def test_slices_give_the_same_values_and_margins(workload, monkeypatch):
    definition = Task.parse(workload).definition
    given, found = definition.random_inputs(0), []
    for elements in (1 << 30, 700):
        monkeypatch.setattr(slicing, "SLICE_ELEMENTS", elements)
        evaluator = Evaluator(given)
        found.append([*evaluator.all_values(definition.outputs), *margins(evaluator, definition.outputs)])
        assert list(evaluator.slicings) == ([definition.output] if elements == 700 else [])
    np.testing.assert_allclose(*found, atol=1e-12)
    assert found[1][1].any() == ("centres" in workload)


@pytest.mark.parametrize("name", ["attention:b=1,", "written_attention:"])
def test_the_reference_takes_no_more_memory_than_it_asks_for(name, monkeypatch):
    assert held_bytes(Task.parse(f"{name}heads=32,q=8192,kv=8192,d=128").definition.outputs) < 8 << 30
    monkeypatch.setattr(slicing, "SLICE_ELEMENTS", 1 << 16)
    definition = Task.parse(f"{name}heads=2,q=900,kv=900,d=8").definition
    given = definition.random_inputs(0)
    tracemalloc.start()
    evaluate(definition.output, given)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < held_bytes(definition.outputs)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ("q=9,kv=9,causal=true,scale=0.3", ["torch"]),
        ("q=1,kv=21,kv_heads=2,kv_lengths=true,dtype=bfloat16", ["torch", "torch-packed"]),
        ("q=5,kv=21,kv_heads=2,causal=true", ["torch", "torch-packed"]),
        ("q=9,kv=9,kv_heads=1,causal=true", ["torch"]),
        ("q=30,kv=7,causal=true,mask=float16,mask_axes=hk", ["torch"]),
        ("q=3,kv=7,kv_heads=2,mask=bool,mask_axes=bq", ["torch", "torch-packed"]),
        ("q=3,kv=7,mask=bool,mask_axes=none", ["torch"]),
    ],
)
def test_pytorch_agrees_with_the_reference(keys, names):
    pytest.importorskip("torch")
    from autotune.jobs.attention_peers import peers

    task = Task.parse(f"attention:b=4,heads=4,d=16,{keys}")
    problem = random_problem(task.definition, 0)
    found = list(peers(task, inputs_of(task, problem), 2, 2, None))
    assert [peer.name for peer in found if _agrees(task, peer, problem) and peer.sample() > 0] == names


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "flash3"), ("float16", "flash3-in-bfloat16")])
def test_flash_attention_3_gets_tokens_before_heads_and_a_refusal_is_not_fatal(dtype, name, monkeypatch):
    torch = pytest.importorskip("torch")
    from autotune.jobs import attention_peers

    def flash_attn_func(q, k, v, softmax_scale, causal, num_splits):
        assert (q.shape, q.dtype, causal, num_splits) == ((1, 9, 2, 16), torch.bfloat16, True, 0)
        arrays = (each.transpose(1, 2) for each in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=True).transpose(1, 2)

    module = importlib.util.module_from_spec(importlib.util.spec_from_loader("fa3_fwd_interface", None))
    module.flash_attn_func = flash_attn_func
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(attention_peers, "_FLASH3", {module.__name__: ("bfloat16",)})
    task = Task.parse(f"attention:b=1,heads=2,q=9,kv=9,d=16,causal=true,dtype={dtype}")
    problem = random_problem(task.definition, 0)
    given = {n: torch.tensor(a.astype("f4")).to(getattr(torch, dtype)) for n, a in inputs_of(task, problem).items()}
    refusing = attention_peers._sdpa_ways(task, given, attention_peers._CUDA_BACKENDS)
    ways = [*(way for way in refusing if way.name != "flash2"), *attention_peers._flash3_ways(task, given)]
    [peer] = [peer for way in ways for peer in attention_peers.peer_of(way, attention_peers._clock_timer, 2, 1)]
    assert len(ways) == 3 and peer.name == name and _agrees(task, peer, problem)
