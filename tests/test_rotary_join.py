"""A decoder's rotation and its writes into the caches, inside the layer that makes queries, keys and values."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from cuda_emulator import COMPILER, emulated_failures
from helpers import CPU, H100, as_gpu, cpu_info, failures, normal, random_configs, space_of
from joins import logged

import autotune
from autotune import Task, WorkloadError
from autotune.runtime.targets import describe, resolve

pytestmark = pytest.mark.filterwarnings("error:a region has no program", "ignore::autotune.AutotuneWarning")

HALVES = "dense:m=6,n=24,k=40,rotary=halves,cache=2x1x5x12,angles=3x12,bias=true"
NEIGHBOURS = "dense:m=1,n=64,k=256,dtype=bfloat16,rotary=neighbours,cache=1x2x9x16,angles=1x8"


def test_the_workload_is_what_its_keys_say():
    x, w, bias, angles = normal(6, 40), normal(48, 40, scale=0.2), normal(48), np.tile(normal(3, 6), 2)
    keys, values = normal(2, 1, 5, 12), normal(2, 1, 5, 12, seed=1)
    heads = (x @ w.T + bias).reshape(2, 3, 4, 12).swapaxes(1, 2)
    turned = heads * np.cos(angles) + np.concatenate([-heads[..., 6:], heads[..., :6]], -1) * np.sin(angles)
    want_keys, want_values = keys.copy(), values.copy()
    want_keys[:, :, [3, 1]], want_values[:, :, [3, 1]] = turned[:, 2:3, :2], heads[:, 3:, :2]
    positions = np.array([-2, 1, 5])
    queries, *_ = autotune.build(HALVES, CPU)(x, w, bias, np.cos(angles), np.sin(angles), positions, keys, values)
    np.testing.assert_allclose(queries, turned[:, :2].swapaxes(1, 2).reshape(6, 24), atol=1e-4)
    np.testing.assert_allclose([keys, values], [want_keys, want_values], atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("m=1,n=8,rotary=halves", "needs cache"),
        ("m=1,n=8,cache=1x1x4x8", "need rotary"),
        ("m=3,n=8,rotary=halves,cache=2x1x4x8", "the batch times"),
        ("m=1..4,n=8,rotary=halves,cache=1x1x4x8", "fixed number of tokens"),
        ("m=1,n=12,rotary=halves,cache=1x1x4x8", "divide n"),
        ("m=1,n=8,rotary=halves,cache=1x1x4x8,angles=1x3", "angles has"),
        ("m=1,n=8,rotary=halves,cache=1x1x4x8,act=relu", "whole epilogue"),
    ],
)
def test_keys_that_do_not_fit_are_named(keys, message):
    with pytest.raises(WorkloadError, match=message):
        Task.parse(f"dense:k=8,{keys}")


def test_a_gpus_plain_cores_are_right():
    candidates = [
        random_configs(HALVES, as_gpu(cpu_info()), core, 1)[0] for core in ("dense.simt", "dense.small_batch")
    ]
    assert failures(candidates, CPU) == []


@pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
@pytest.mark.parametrize(
    ("keys", "core"),
    [
        ("norm=rms", "small_batch"),
        ("weight_dtype=uint4,group=128", "small_batch_mma"),
        ("weight=constant,norm=layer,gain=constant", "mma"),
    ],
)
def test_cuda_is_right_in_one_kernel(keys, core):
    candidate = space_of(f"{NEIGHBOURS},{keys}", replace(H100, compute_units=4), f"dense.{core}").default
    assert len(candidate.plan.program().run) == 1
    assert emulated_failures([candidate]) == []


@pytest.mark.gpu
def test_random_configs_are_right_on_cuda():
    workloads = HALVES, f"{NEIGHBOURS},norm=rms", f"{NEIGHBOURS},weight_dtype=uint4,group=128"
    candidates = [each for own in workloads for each in random_configs(own, describe(resolve("cuda")), "dense", 6)]
    assert failures(candidates, "cuda") == []


def attention_layer(torch, style):
    nn = torch.nn

    def rotated(x, cos, sin):
        if style == "neighbours":
            a, b = x[..., ::2], x[..., 1::2]
            return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
        return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layers = nn.RMSNorm(16), nn.ModuleList(nn.Linear(16, n, False) for n in (32, 16, 16))
            for at, each in enumerate(self.layers if style == "codes" else ()):
                codes = (each.weight * 400).to(torch.int8)
                self.layers[at] = autotune.QuantizedLinear(autotune.quantized(codes, torch.full((len(codes),), 0.003)))
            self.register_buffer("keys", torch.randn(2, 2, 6, 8))
            self.register_buffer("values", torch.randn(2, 2, 6, 8))

        def forward(self, x, angles, positions):
            y, old = self.norm(x), self.keys.sum() if style == "reads the old keys" else 0
            q, k, v = (each(y).unflatten(-1, (-1, 8)) for each in self.layers)
            self.values[:, :, (later := positions + 1)] = v.transpose(1, 2)
            angles = self.values[0, 0, :2] if style == "turns by the new values" else angles
            if style == "neighbours":
                cos, sin = angles[:, None, :4].cos(), angles[:, None, :4].sin()
                q, k = (rotated(each, cos, sin).transpose(1, 2) for each in (q, k))
            else:
                cos, sin = angles.cos(), angles.sin()
                q, k = (rotated(each.transpose(1, 2), cos, sin) for each in (q, k))
            self.keys.index_copy_(2, later, k)
            y = nn.functional.scaled_dot_product_attention(q, self.keys, self.values, enable_gqa=True) + old
            return (y, k) if style == "gives the new keys" else (y, self.keys.flatten().clone())

    return Layer()


@pytest.mark.parametrize(
    ("style", "is_joined"),
    [
        ("halves", True),
        ("neighbours", True),
        ("codes", True),
        ("reads the old keys", False),
        ("gives the new keys", False),
        ("turns by the new values", False),
    ],
)
def test_a_compiled_decoder_joins_them_where_the_logs_call_for_it(tmp_path, style, is_joined):
    torch = pytest.importorskip("torch")

    def run(first):
        inputs = torch.randn(2, 2, 16), torch.randn(2, 4).repeat(1, 2), torch.tensor([first, first + 2])
        with torch.no_grad(), autotune.collect() as tasks:
            got = fast(*inputs)
        with torch.no_grad():
            want = twin(*inputs)
        torch.testing.assert_close(
            [*got, model.keys, model.values], [*want, twin.keys, twin.values], rtol=1e-4, atol=1e-4
        )
        return tasks

    torch.compiler.reset()
    twin = copy.deepcopy(model := attention_layer(torch, style))
    fast = torch.compile(model, backend="autotune", options={"freeze": True, "fallback": False, "target": CPU})
    apart = run(0)
    rivals = {task for each in apart.counts.rivals for task in each()}
    wholes = {task for task in rivals if task.values.get("rotary")}
    assert not any(task.values.get("rotary") for task in apart) and len(wholes) == is_joined
    if style == "gives the new keys":  # as for a prompt: their write does not wait for their rotation
        assert max(len(task.definition.outputs) for task in apart) == 4
    if is_joined:
        seconds = dict.fromkeys([*apart, *rivals], 1.0) | dict.fromkeys(wholes, 0.5)
        with autotune.apply_best(logged(seconds, tmp_path / "both.log")):
            assert wholes < set(run(1))
