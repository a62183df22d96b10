"""The sketch rule for attention: what it finds, what it leaves alone, and that its kernels are right."""

import math
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, H100, cpu_info, failures, random_configs, space_of
from spelled_attention import CHOICES, SEES, spelled, spelling

import autotune
from autotune import Task, axis, compute, exp, maximum, tensor, where
from autotune.language.reference import values_over
from autotune.runtime.targets import describe, resolve
from autotune.schedule.knobs import Knobs, exactly
from autotune.schedule.sketch.attention.rules import attention_in
from autotune.schedule.sketch.derive import finished_drafts, schedule_of, with_attention_fused
from autotune.schedule.sketch.draft import Draft

ROOT = Path(__file__).parents[1]
runpy.run_path(str(ROOT / "benchmarks/plain_definitions.py"))
runpy.run_path(str(ROOT / "examples/definitions.py"))


def fused(task):
    """The problems found, and how many other tensors are left."""
    draft = with_attention_fused(Draft.of(task.definition, cpu_info()))
    problems = list(filter(None, map(attention_in, draft.pending))) if draft else []
    return problems, draft and len(draft.pending) - len(problems)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("key", ["hide", "layout", "source", "scale", "peak", "divide", "then"])
def test_a_spelling_keeps_the_fast_path(key, stored):
    others = {"bhdq": 3, "projected": 3, "rotary": 2, "project": 1}
    for value in CHOICES[key]:
        [problem], left = fused(spelled(**{key: value}, sees="causal", group=2, dtype="float16", stored=stored))
        assert (problem.scale, problem.dtype, problem.group, len(problem.ends)) == (0.25, "float16", 2, 1), value
        assert left == others.get(value, 0) or (key, value) == ("then", "weights"), value


@pytest.mark.parametrize("hide", ["where", "swapped", "low"])
@pytest.mark.parametrize(
    "sees", ["causal", "negated", "window", "band", "outside", "blocks", "chunks", "prefix", "halved"]
)
def test_bounds_say_just_what_the_condition_says(sees, hide):
    [p], _ = fused(spelled(sees=sees, hide=hide, q=45))
    keys, seen = np.arange(45), np.ones((45, 45), bool)
    for bounds, holds in ((p.begins, np.greater_equal), (p.ends, np.less)):
        for each in bounds:
            seen &= holds(keys, values_over(each, (p.query, p.key)))
    assert p.scale
    assert (seen == values_over(SEES[sees](None, 0, p.query, p.key), (p.query, p.key))).all()


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ("sees=lengths", (True, 0, 0, 1)),
        ("sees=both", (True, 0, 1, 1)),
        ("sees=sinks", (False, 0, 1, 0)),
        ("sees=falling", (False, 0, 0, 0)),
        ("sees=window,score=cap", (False, 1, 1, 0)),
        ("sees=causal,score=alibi,hide=low", (False, 0, 1, 0)),
        ("sees=window,b=1..4,q=1..99,kv=1..300", (True, 1, 1, 0)),
        # Each of these may hide a whole row, which -1e9 then leaves as a plain mean.
        ("sees=lengths,hide=low", (False, 0, 0, 0)),
        ("sees=causal,score=bias,hide=low", (False, 0, 0, 0)),
    ],
)
def test_what_stays_in_the_score(keys, counts):
    [p], _ = fused(Task.parse(f"spelled:{keys}"))
    assert (bool(p.scale), len(p.begins), len(p.ends), len(p.lengths)) == counts


def small(weight, total=None, guard=lambda x: x, peak=True, dtype="float32", out=None):
    """`weight` and `total` take the exponential, the query and the key."""

    @autotune.workload
    def case():
        (q, k, v), c, j = (tensor(name, (20, 8), dtype) for name in "qkv"), axis(8), axis(20)
        s = compute((20, 20), lambda i, r: autotune.sum(q[i, c] * k[r, c], c))
        top = compute(20, lambda i: autotune.max(s[i, j], j))
        grown = compute(s.shape, lambda i, r: exp(s[i, r] - top[i] if peak else s[i, r]))
        sums = compute(20, lambda i: guard(autotune.sum((total or weight)(grown, i, j), j)))
        return compute(q.shape, lambda i, e: autotune.sum(weight(grown, i, j) * v[j, e], j) / sums[i], dtype=out)

    return case()


def same(grown, i, j):
    return grown[i, j]


def test_what_only_looks_like_attention_is_left_alone():
    assert fused(small(same, guard=lambda x: maximum(x, 1)))[0]
    for task in (
        small(same, lambda grown, i, j: grown[j, i]),
        small(same, lambda grown, i, j: grown[i, j] * grown[i, j]),
        small(same, lambda grown, i, j: where(j <= i, grown[i, j], 0)),
        small(lambda grown, i, j: where(j <= i, grown[i, j], 0), same),
        small(lambda grown, i, j: grown[i, j] * autotune.sin(i + j), same),
        small(same, guard=lambda x: x + 1),
        small(same, guard=lambda x: maximum(x, 2)),
        small(same, guard=lambda x: x + 1e-6, peak=False),
    ):
        assert not fused(task)[0]


def test_weights_are_not_rounded_beyond_the_tolerance():
    assert [fused(small(same, dtype="float16", out=out))[0][0].dtype for out in (None, "float32")] == [
        "float16",
        "float32",
    ]


@autotune.workload
def decoding(own_axis: bool):
    """With no axis for the queries, and a mask of ones and zeros that is read."""
    heads = (2, 3) if own_axis else (6,)
    q, k, v = tensor("q", (*heads, 8)), tensor("k", (2, 50, 8)), tensor("v", (2, 50, 24))
    ones, c, j = tensor("ones", 50, "bool"), axis(8), axis(50)
    mask = compute(50, lambda r: where(ones[r] | (r < 1), 1.0, 0.0) * autotune.cos(k[0, r, 0] * 0))

    def grown(*at):
        dot = autotune.sum(q[*at, c] * k[at[0] if own_axis else at[0] // 3, j, c], c)
        return 2 ** (dot + (1 - mask[j]) * -1e9)

    def element(*at):
        value = v[at[0] if own_axis else at[0] // 3, j, at[-1]]
        return autotune.sum(grown(*at[:-1]) * value, j) / autotune.sum(grown(*at[:-1]), j)

    return compute((*heads, 24), element)


@autotune.workload
def two_layers():
    """The first has a group's heads on an axis of their own and a second product, and hides its first rows wholly."""
    x, y, c, j = tensor("x", (2, 3, 20, 8)), tensor("y", (2, 20, 8)), axis(8), axis(20)

    def layer(q, score):
        s = compute((2, 3, 20, 20), lambda h, g, i, r: score(autotune.sum(q[h, g, i, c] * y[h, r, c], c), h, i, r))
        w = compute(s.shape, lambda *at: exp(s[at] - autotune.max(s[*at[:3], j], j)))
        mean = compute(q.shape, lambda h, g, i, e: autotune.sum(w[h, g, i, j] * y[h, j, e], j))
        return compute(q.shape, lambda *at: q[at] + mean[at] / autotune.sum(w[*at[:3], j], j))

    first = layer(x, lambda s, h, i, r: where(r < i - 2, s / 4 + autotune.sum(y[h, r, c], c) / 8, -1e9))
    return layer(first, lambda s, h, i, r: where(r <= i, s / 4, -math.inf))


def test_groups_and_layers():
    shapes = [
        [(p.query.extent, p.group) for p in fused(task)[0]] for task in (decoding(False), decoding(True), two_layers())
    ]
    assert shapes == [[(1, 3)], [(3, 1)], [(20, 3), (20, 3)]]


def test_fused_kernels_are_right():
    rng = random.Random(0)
    tasks = [spelled(**spelling(rng), group=2, width=24) for _ in range(2)] + [decoding(False), two_layers()]
    candidates = [space_of(task, cpu_info()).default for task in tasks]
    assert all(each.schedule.matches("attention") for each in candidates)
    assert failures(candidates, CPU) == []


def test_a_range_is_right():
    task = Task.parse("spelled:q=1..99,kv=1..300,sees=window,layout=packed").pointed({"q": 40, "kv": 77})
    assert failures([space_of(task, cpu_info()).default], CPU, task.timed.definition) == []


def test_the_sketches_that_logs_name_come_first_and_are_no_default():
    space = space_of("window_attention:heads=8,tokens=64,width=64,window=9,dtype=float16", H100)
    assert [each.matches("attention") for each in space.schedules[:17]] == [False] * 16 + [True]
    assert [each.may_be_default for each in space.schedules] == [each.matches("attention") for each in space.schedules]


ROWS = [row for row in (ROOT / "benchmarks/workloads/attention.txt").read_text().splitlines() if row[0] != "#"]


@pytest.mark.parametrize("row", ROWS[7:11:3])
def test_a_plain_definition_gets_the_templates_default(row):
    plain, template = (space_of(prefix + row, H100, "wgmma").default for prefix in ("plain_", ""))
    assert (plain.knobs, plain.plan.estimated_seconds) == (template.knobs, template.plan.estimated_seconds)


@pytest.mark.parametrize("keys", ["q=1,kv_heads=1", "q=70,kv_heads=2,causal=true,kv_lengths=true,mask=bool"])
def test_the_built_in_definition_gives_the_templates_kernels_so_it_has_no_sketch(keys):
    space = space_of(f"attention:b=2,heads=4,kv=300,d=64,dtype=float16,{keys}", H100)
    task, template = space.task, space.default
    drafts = finished_drafts(with_attention_fused(Draft.of(task.definition, H100)))
    [sketch] = (s for s in (schedule_of(task, d) for d in drafts) if s.name == f"sketch.{template.schedule.name}")
    stages = sketch.stages(task, H100, Knobs(exactly(template.knobs), {}))
    sources = [[each.emit(H100, None).launch().source for each in own] for own in (stages, template.plan.stages)]
    assert sources[0] == sources[1]
    assert not any(each.matches("sketch") for each in space.schedules)


@pytest.mark.gpu
def test_spellings_are_right_on_cuda():
    rng, device = random.Random(0), describe(resolve("cuda"))
    tasks = [spelled(**spelling(rng), group=2, q=150, kv=333, d=64, dtype="float16") for _ in range(16)]
    tasks += [decoding(False), decoding(True), two_layers()]
    candidates = [space_of(task, device).default for task in tasks]
    assert failures(candidates + [random_configs(task, device, "attention", 1)[0] for task in tasks], "cuda") == []
