"""Awkward attention workloads, and a check of a kernel on scores so peaked that a missed rescaling shows."""

import numpy as np
from helpers import TOLERANCES

from autotune.execute.arrays import kind_of
from autotune.execute.executor import Executor

AWKWARD = [
    "b=2,heads=2,q=37,kv=150,d=40",
    "b=1,heads=6,kv_heads=2,q=70,kv=83,d=16,causal=true",
    "b=3,heads=4,kv_heads=1,q=1,kv=300,d=64,kv_lengths=true",
    "b=3,heads=2,q=21,kv=70,d=13,mask=bool,mask_axes=bqk,kv_lengths=true,causal=true",
    "b=1,heads=2,kv_heads=1,q=9,kv=5,d=24,causal=true,mask=float32,scale=-0.3",
    "b=1,heads=1,q=3,kv=67,d=256,mask=float16,mask_axes=k",
    "b=1,heads=1,q=1,kv=1,d=1",
]


def inputs_of(task):
    inputs = task.definition.random_inputs(0)
    inputs["q"] = (inputs["q"].astype(float) * 3).astype(inputs["q"].dtype)
    if task.kv_lengths:
        inputs["kv_lengths"][:] = np.resize([task.kv // 2 + 1, task.kv, 0], task.b)
        for name in "kv":
            for own, length in zip(inputs[name], inputs["kv_lengths"], strict=True):
                own[:, length:] = np.nan
    return inputs


def attended(scores, v):
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1)


def numpy_attention(task, inputs):
    q, k, v = (np.nan_to_num(inputs[name].astype(float)) for name in "qkv")
    k, v = (each.repeat(task.heads // k.shape[1], 1) for each in (k, v))
    scores = q @ k.swapaxes(2, 3) * (task.scale or task.d**-0.5)
    if task.mask:
        mask = inputs["mask"].reshape(
            [n if a in task.mask_axes else 1 for a, n in zip("bhqk", scores.shape, strict=True)]
        )
        scores = np.where(mask, scores, -np.inf) if task.mask == "bool" else scores + mask.astype(float)
    if task.causal:
        scores = np.where(np.tri(task.q, task.kv, task.kv - task.q), scores, -np.inf)
    if task.kv_lengths:
        scores = np.where(np.arange(task.kv) < inputs["kv_lengths"].reshape(-1, 1, 1, 1), scores, -np.inf)
    return attended(scores, v)


def is_close(got, want, dtype):
    """Row by row, so a query that sees no key must give exact zeros."""
    return (np.abs(got.astype(float) - want).max(-1) <= TOLERANCES[dtype] * np.abs(want).max(-1)).all()


def attends(device, task, program):
    inputs = inputs_of(task)
    arrays, q = [inputs[each.name] for each in program.with_role("input")], inputs["q"]
    got = Executor(device, program).run(kind_of(q), q, arrays, q.shape, None)
    return is_close(got, numpy_attention(task, inputs), task.dtype)
