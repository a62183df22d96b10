"""Attention, norms and rotary embedding as exporters spell them."""

import numpy as np
import pytest
from helpers import CPU, cpu_info, normal, record_of, space_of
from onnx_models import Model, attention, by_onnx_runtime

import autotune
from autotune.logs.files import write_log
from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import read_model
from autotune.networks.patterns import replace_patterns
from autotune.networks.patterns.logged import logged_apart
from autotune.networks.reference import outputs_of

LOWEST = np.finfo(np.float32).min
SEEN = np.tri(3, 5, 2, dtype=bool)


def checked_tasks(model, sizes=None, shapes=None):
    """Once it has given ONNX Runtime's results."""
    (reading := read_model(model, shapes)).require_complete()
    declared = [[n.dim_value or sizes[n.dim_param] for n in x.type.tensor_type.shape.dim] for x in model.graph.input]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(declared)]
    fuse(reading.graph)
    for got, want in zip(outputs_of(reading.graph, inputs, sizes), by_onnx_runtime(model, *inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)
    return [step.task for step in lower(reading.graph).steps]


def attending(scores=lambda m, x: x, sides=lambda m, x: x, weights=lambda m, x: x, kv_heads=4, batch=2):
    m = Model(q=(batch, 3, 4, 8), k=(batch, 5, kv_heads, 8), v=(batch, 5, kv_heads, 8), pad=(batch, 1, 1, 5))
    q, k, v = (m.Transpose(name, perm=[0, 2, 1, 3]) for name in "qkv")
    if kv_heads < 4:
        k, v = (m.Reshape(m.Expand(m.Unsqueeze(x, [2]), [1, 1, 4 // kv_heads, 1, 1]), [-1, 4, 5, 8]) for x in (k, v))
    k = m.Reshape(m.Transpose(m.Reshape(k, [-1, 5, 8]), perm=[0, 2, 1]), [-1, 4, 8, 5])
    y = m.MatMul(weights(m, m.Softmax(scores(m, m.MatMul(sides(m, q), sides(m, k))))), v)
    return m.finish(m.Reshape(m.Transpose(y, perm=[0, 2, 1, 3]), [-1, 3, 32]))


def shown(m):
    """One sequence has no key at all."""
    return m.Greater(m.Mul("pad", np.array([1.0, 0]).reshape(2, 1, 1, 1)), 0.0)


SPELLINGS = {
    "no scale": ({}, {"scale": 1.0, "mask": None}),
    "scaled scores": ({"scores": lambda m, x: m.Div(x, 8**0.5)}, {"scale": None}),
    "scaled sides": ({"sides": lambda m, x: m.Mul(x, 8**-0.25)}, {"scale": None}),
    "added mask": ({"scores": lambda m, x: m.Add("pad", x)}, {"mask": "float32", "mask_axes": "bk"}),
    "scaled mask": ({"scores": lambda m, x: m.Mul(m.Add(x, "pad"), 0.5)}, {"scale": 0.5}),
    "expanded mask": ({"scores": lambda m, x: m.Add(x, m.Relu(m.Expand("pad", [2, 4, 3, 5])))}, {"mask_axes": "bk"}),
    "zeros": ({"scores": lambda m, x: m.Add(x, np.zeros((3, 5)))}, {"mask": None}),
    "added triangle": ({"scores": lambda m, x: m.Add(x, ~SEEN * LOWEST)}, {"causal": True, "mask": None}),
    "first triangle": ({"scores": lambda m, x: m.Add(x, (1 - np.tri(3, 5)) * -1e9)}, {"causal": False}),
    "groups": ({"kv_heads": 2}, {"kv_heads": 2}),
    "one group": ({"kv_heads": 1}, {"kv_heads": 1}),
    "chosen": ({"scores": lambda m, x: m.Where(shown(m), x, LOWEST)}, {"mask": "float32"}),
    "filled": ({"scores": lambda m, x: m.Where(m.Not(shown(m)), -1e4, x)}, {"mask_axes": "bk"}),
    "two masks": ({"scores": lambda m, x: m.Add(m.Where(SEEN, x, -np.inf), "pad")}, {"causal": True}),
    "guarded": (
        {"scores": lambda m, x: m.Where(shown(m), x, -np.inf), "weights": lambda m, x: m.Where(m.IsNaN(x), 0.0, x)},
        {"mask": "bool"},
    ),
}


@pytest.mark.parametrize(("spelling", "keys"), SPELLINGS.values(), ids=SPELLINGS)
def test_attention_is_one_task_on_views(spelling, keys):
    *of_mask, task = checked_tasks(attending(**spelling))
    assert task.op == "attention" and {name: task.values[name] for name in keys} == keys
    assert all(each.definition.output.size <= 120 and each.op != "batch_matmul" for each in of_mask)
    assert task.mask or not of_mask


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@pytest.mark.parametrize("fill", [LOWEST, -1e9])
def test_layers_share_a_mask_and_kernels_average_where_it_hides_all(fill):
    m, x = Model(x=(2, 1, 5, 8), pad=(2, 1, 1, 5)), "x"
    is_shown = m.Expand(shown(m), [2, 1, 5, 5])
    for _ in range(2):
        scores = m.MatMul(x, m.Transpose(x, perm=[0, 1, 3, 2]))
        hidden = m.Add(scores, m.Where(is_shown, 0.0, fill)) if fill == LOWEST else m.Where(is_shown, scores, fill)
        x = m.MatMul(m.Softmax(hidden), x)
    model, inputs = m.finish(x), (normal(2, 1, 5, 8), normal(2, 1, 1, 5))
    network = autotune.load_model(model, CPU)
    assert [task.op for task, count in network.tasks.counts.items() if count > 1] == ["attention"]
    np.testing.assert_allclose(network(*inputs)[0], by_onnx_runtime(model, *inputs)[0], atol=1e-5)


def test_attention_over_a_range_of_batches():
    model = attending(lambda m, x: m.Add(x, "pad"), kv_heads=2, batch="n")
    [task] = checked_tasks(model, {"n": 3}, {"q": ("1..4", 3, 4, 8)})
    assert str(task) == "attention:b=1..4,heads=4,kv_heads=2,q=3,kv=5,d=8,scale=1.0,mask=float32,mask_axes=bk"


def test_heads_that_are_folded_into_the_batch():
    m = Model(x=(2, 5, 4, 8), pad=(2, 1, 1, 5))
    x = m.Reshape(m.Transpose("x", perm=[0, 2, 1, 3]), [8, 5, 8])
    scores = m.Reshape(m.Add(m.Reshape(m.MatMul(x, m.Transpose(x, perm=[0, 2, 1])), [2, 4, 5, 5]), "pad"), [8, 5, 5])
    y = m.Transpose(m.Reshape(m.MatMul(m.Softmax(scores), x), [2, 4, 5, 8]), perm=[0, 2, 1, 3])
    [task] = checked_tasks(m.finish(y))
    assert (task.b, task.heads) == (2, 4)


@pytest.mark.parametrize("flaw", ["weights are an output", "other axis", "wider values", "weights are scaled"])
def test_what_only_resembles_attention_keeps_its_parts(flaw):
    m = Model(x=(2, 4, 4), v=(2, 4, 6 if flaw == "wider values" else 4))
    weights = m.Softmax(m.MatMul("x", "x"), axis=1 if flaw == "other axis" else 2)
    y = m.MatMul(m.Mul(weights, "x") if flaw == "weights are scaled" else weights, "v")
    assert "attention" not in [t.op for t in checked_tasks(m.finish(y, *[weights] * (flaw == "weights are an output")))]


def mean(m, x):
    return m.ReduceMean(x, axes=[-1])


def spelled_layer_norm(m):
    centred = m.Sub("x", mean(m, "x"))
    return m.Add(m.Mul(m.Div(centred, m.Sqrt(m.Add(mean(m, m.Pow(centred, 2.0)), 0.1))), normal(8)), normal(8, seed=1))


def turned(m, first, second, interleaved, whole):
    cos, sin = map(m.name, normal(2, 3, 8 if whole else 4))
    slices = [([0], [8], [2], [2]), ([1], [8], [2], [2])] if interleaved else [([0], [4], [2]), ([4], [8], [2])]
    a, b = (m.Slice("x", *slices[n]) for n in (first, second))
    parts = (m.Neg(b), a) if whole else (m.Sub(m.Mul(a, cos), m.Mul(b, sin)), m.Add(m.Mul(b, cos), m.Mul(sin, a)))
    joined = m.Reshape(m.Concat(*(m.Unsqueeze(x, [3]) if interleaved else x for x in parts), axis=-1), [2, 3, 8])
    return m.Add(m.Mul("x", cos), m.Mul(joined, sin)) if whole else joined


ONE_KERNEL = {
    "layer norm": lambda m: m.LayerNormalization("x", *normal(2, 3, 8), axis=1, epsilon=0.1),
    "spelled layer norm": spelled_layer_norm,
    "rms norm": lambda m: m.Mul(normal(8), m.Mul("x", m.Div(1.0, m.Sqrt(m.Add(mean(m, m.Pow("x", 2.0)), 0.1))))),
    "rms by power": lambda m: m.Mul("x", m.Pow(m.Add(0.1, mean(m, m.Mul("x", "x"))), -0.5)),
    "halves": lambda m: turned(m, 0, 1, False, True),
    "neighbours": lambda m: turned(m, 0, 1, True, True),
    "halves apart": lambda m: turned(m, 0, 1, False, False),
    "neighbours apart": lambda m: turned(m, 0, 1, True, False),
}


@pytest.mark.parametrize("spell", ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_norms_and_rotary_embedding_are_one_task(spell):
    m = Model(x=(2, 3, 8))
    assert [task.op for task in checked_tasks(m.finish(spell(m)))] == ["net.compute"]


@pytest.mark.parametrize("whole", [True, False])
def test_swapped_halves_are_no_rotary_embedding(whole):
    m = Model(x=(2, 3, 8))
    assert len(checked_tasks(m.finish(turned(m, 1, 0, False, whole)))) > 1


def test_the_parts_run_where_only_they_are_logged(tmp_path):
    def tasks(choose):
        graph = read_model(attention()).graph
        fuse(graph, apart=choose(graph))
        return {step.task for step in lower(graph).steps}

    def log(name, logged):
        write_log(tmp_path / name, [record_of(str(t), space_of(str(t), cpu_info()).default) for t in logged])
        return tmp_path / name

    parts, whole = tasks(lambda _: replace_patterns(read_model(attention()).graph)), tasks(lambda _: ())
    old, new = log("old.jsonl", parts), log("new.jsonl", [task for task in whole if task.op == "attention"])
    with autotune.apply_best(old, strict=True):
        assert tasks(lambda graph: logged_apart(graph, True, cpu_info())) == parts
    with autotune.apply_best(old, new, strict=True):
        ops = {task.op for task in tasks(lambda graph: logged_apart(graph, True, cpu_info()))}
    assert {"attention", "net.reduce"} <= ops and not {"batch_matmul", "net.compute"} & ops
