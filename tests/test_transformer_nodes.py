"""Attention, norms and rotary embedding as nodes of a network."""

import numpy as np
import pytest
from helpers import CPU, H100, normal

from autotune.dispatch.choice import choose_program
from autotune.execute.link import link
from autotune.networks.definitions.transformer import attention, norm, rotary
from autotune.networks.graph import Graph, Value
from autotune.networks.lowering import lower
from autotune.networks.network import Network
from autotune.networks.reference import outputs_of
from autotune.runtime.targets import resolve
from autotune.spec.sizes import between


def attending_to_thirds(batch, tokens, d, dtype):
    graph = Graph()
    x = graph.inputs["x"] = Value((batch, tokens, 3, 2, d), dtype)
    mask = graph.inputs["mask"] = Value((batch, 1, 1, tokens), "bool")

    def third(n):
        part = (slice(None), slice(None), slice(n, n + 1), slice(None), slice(None))
        return graph.view(x, lambda a: a[part].reshape((batch, tokens, 2, d)).transpose((0, 2, 1, 3)))

    y = attention(graph, *map(third, range(3)), mask)
    graph.outputs = [graph.view(y, lambda a: a.transpose((0, 2, 1, 3)).reshape((batch, tokens, 2 * d)))]
    return graph


def test_attention_reads_and_writes_views_in_place_at_every_size():
    graph = attending_to_thirds(between("n", 1, 3), between("s", 1, 9), 8, "float32")
    network = Network(graph, ["y"], resolve(CPU))
    assert [task.op for task in network.tasks] == ["attention"]
    for n, s in ((3, 9), (1, 1), (2, 5)):
        x, mask = normal(n, s, 3, 2, 8), np.arange(s) <= np.arange(n).reshape(n, 1, 1, 1) * 3
        q, k, v = x.transpose(2, 0, 3, 1, 4)
        weights = np.exp(q @ k.swapaxes(2, 3) / 8**0.5) * mask
        expected = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(n, s, 16)
        np.testing.assert_allclose(network(x, mask)[0], expected, atol=1e-5)
        np.testing.assert_allclose(outputs_of(graph, [x, mask], {"n": n, "s": s})[0], expected, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [256, between("s", 1, 256)], ids=["fixed", "range"])
def test_attention_on_thirds_of_a_projection_in_float16(tokens):
    graph = attending_to_thirds(4, tokens, 64, "float16")
    network, mask = Network(graph, ["y"], resolve("cuda")), normal(4, 1, 1, 256) > 0
    for seed in range(2):
        x = normal(4, 256, 3, 2, 64, dtype="float16", seed=seed)
        np.testing.assert_allclose(network(x, mask)[0], outputs_of(graph, [x, mask], {"s": 256})[0], atol=3e-3)


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_tensor_maps_start_where_their_views_do():
    steps = lower(attending_to_thirds(8, 512, 64, "float16"))
    [step] = steps.steps
    program = link(steps, {step.task: choose_program(step.task, H100, "cuda", for_views=True)[1]})
    maps = [each for each in program.run[0].arguments if getattr(each, "buffer", "") == "input0"]
    assert sorted(each.start for each in maps) == [0, 256, 512]


@pytest.mark.parametrize("centred", [True, False])
def test_a_norm_is_one_kernel_whose_squares_fit(centred):
    graph, data, (scale, shift) = Graph(), (normal(3, 5, 64) * 300 + 99).astype(np.float16), normal(2, 64)
    x = graph.inputs["x"] = Value(data.shape, "float16")
    graph.outputs = [norm(graph, x, [2], 1e-12, Value.of(scale), Value.of(shift), centred)]
    network, wide = Network(graph, ["y"], resolve(CPU)), data.astype(float)
    wide -= wide.mean(-1, keepdims=True) * centred
    assert len(network.program.run) == 1
    expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True)) * scale + shift
    np.testing.assert_allclose(network(data)[0], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_turns_pairs(interleaved):
    graph, data, (cos, sin) = Graph(), normal(2, 3, 8), normal(2, 3, 8)
    x = graph.inputs["x"] = Value(data.shape, "float32")
    graph.outputs = [rotary(graph, x, Value.of(cos), Value.of(sin), interleaved)]
    turned = (
        np.stack([-data[..., 1::2], data[..., ::2]], -1) if interleaved else np.dstack([-data[..., 4:], data[..., :4]])
    )
    np.testing.assert_allclose(outputs_of(graph, [data])[0], data * cos + turned.reshape(2, 3, 8) * sin, atol=1e-6)
