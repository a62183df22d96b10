"""Users' own workloads and templates."""

import json
import math
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, assert_right, cpu_info, normal, record_of, space_of

import autotune
from autotune import Task, WorkloadError, axis, compute, ops, tensor, where
from autotune.cli import main
from autotune.logs.files import read_logs, write_log

pytestmark = pytest.mark.filterwarnings("ignore:.*is not tuned:autotune.AutotuneWarning")
EXAMPLES = Path(__file__).parents[1] / "examples"


def scaled(factor):
    @autotune.workload
    def scale(n: int, shift: float = 0.5, flip: bool = False, dtype: str = "float32"):
        x = tensor("x", n, dtype)
        return compute(n, lambda i: x[n - 1 - i if flip else i] * factor + shift)

    return scale


def test_a_workload_is_an_operator():
    scale = scaled(2)
    task = scale(5, flip=True, dtype="fp16")
    assert str(task) == "scale:n=5,flip=true,dtype=float16"
    assert task == Task.parse("Scale: dtype=float16, n=5, shift=0.50, flip=1")
    x = normal(5, dtype="float16")
    with autotune.collect() as tasks:
        assert_right(autotune.build(task, CPU)(x=x), x[::-1] * 2.0 + 0.5, "float16")
    assert tasks == [task]
    with pytest.raises(WorkloadError, match="did you mean 'shift'"):
        Task.parse("scale:n=1,shfit=2")


@pytest.mark.filterwarnings("error:.*skipped")
def test_editing_a_definition_invalidates_its_records_and_others_can_still_read_them(tmp_path):
    task = scaled(2)(8)
    record = record_of(task, space_of(task, cpu_info()).default)
    unknown = record_of(task, space_of(task, cpu_info()).default)
    unknown.input.workload = "not_imported:n=1"
    write_log(tmp_path / "a.log", [record, unknown])
    assert len(list(read_logs([tmp_path / "a.log"]))) == 2
    with autotune.apply_best(tmp_path / "a.log"):
        assert [autotune.explain(scaled(factor)(8), CPU).origin for factor in (2, 3, 2)] == ["log", "default", "log"]


def test_several_outputs_constants_casts_and_tables(tmp_path):
    @autotune.workload
    def many(n: int):
        x, a, b = tensor("half", (n, 20)), tensor("a", 20, constant=True), tensor("b", 20, constant=True)
        r, signs = axis(20), autotune.table([1, -1, 0.5])
        weights = compute(20, lambda j: autotune.exp(a[j]) + b[j])
        rounded = compute((n, 20), lambda i, j: autotune.cast(x[i, j] * weights[j] * signs[j % 3], "float16"))
        return rounded, compute((), lambda: autotune.min(autotune.max(x[(s := axis(n)), r], r), s))

    x, a, b = normal(6, 20), normal(20), normal(20, seed=1)
    autotune.tune([many(6)], CPU, trials=1, log=tmp_path / "a.log", progress=False)
    kernel = autotune.build(many(6), CPU)
    given = np.empty((6, 20), "float16"), np.empty((), "float32")
    for rounded, lowest in (kernel(x, a, b), kernel(x, autotune.constant(a), autotune.constant(b), out=given), given):
        assert (rounded.dtype, lowest.shape, lowest) == (np.float16, (), x.max(1).min())
        assert_right(rounded, x * (np.exp(a) + b) * np.resize([1, -1, 0.5], 20), "float16")


def test_the_maths_and_conditions():
    @autotune.workload(inputs=lambda task, rng: [rng.uniform(0.5, 2, task.n)], tolerance=1e-5)
    def maths(n: int):
        x = tensor("x", n)

        def element(i):
            smooth = autotune.log(x[i]) + autotune.sqrt(x[i]) * autotune.cos(i) + x[i] ** 1.5 + 2 ** x[i]
            return where(~(x[i] <= 1) | autotune.equal(i % 4, 0), smooth, np.float32(3) * i / 2)

        return compute(n, element)

    [x], i = maths(37).definition.random_inputs(0).values(), np.arange(37)
    want = np.where((x > 1) | (i % 4 == 0), np.log(x) + np.sqrt(x) * np.cos(i) + x**1.5 + 2**x, 1.5 * i)
    assert_right(autotune.build(maths(37), CPU)(x), want)
    assert maths(37).definition.tolerance == 1e-5


@pytest.mark.parametrize(
    ("element", "cause"),
    [
        (lambda x, i: x[i, i + 1], "axis 1 of x has length 8, but its index can be 8"),
        (lambda x, i: where(i > 1, x[i - 3, 0], 0), "axis 0 of x has length 8, but its index can be -1"),
        (lambda x, i: where(i < 4, 0, x[i + 1, 0]), "axis 0 of x"),
        (lambda x, i: x[i * i % 8, 0], "needs an index"),
        (lambda x, i: x[i / 2, 0], "needs an index"),
        (lambda x, i: x[i], "x has 2 axes"),
        (lambda x, i: x[i, axis(8)], "neither one of its indices nor reduced"),
        (lambda x, i: autotune.sum(x[i, 0], i), "its own indices"),
        (lambda x, i: x[i, 0] if i < 3 else 0, "use autotune.where"),
        (lambda x, i: where(i == 0, 1, x[i, 0]), "autotune.equal"),
        (lambda x, i: where(x[i, 0], 1, 2), "need comparisons"),
        (lambda x, i: x + 1, "TypeError"),
        (lambda x, i: math.exp(x[i, 0]), "TypeError"),
        (lambda x, i: tensor("y; evil()", 1)[0], "letters, digits and underscores"),
        (lambda x, i: tensor("y", 1, "float64")[0], "cast to float32"),
        (lambda x, i: i * 2, "depend on an input"),
    ],
)
def test_mistakes_are_refused_when_defined(element, cause):
    @autotune.workload
    def faulty():
        x = tensor("x", (8, 8))
        return compute(8, lambda i: element(x, i))

    with pytest.raises(WorkloadError, match=cause):
        faulty()


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 8), (2, 3, 7, 8)]),
        ("ij,jk", [(9, 4), (4, 18)]),
        ("...ij,j->...i", [(2, 3, 4), (4,)]),
        ("ii", [(5, 5)]),
        ("aB->Ba", [(3, 20)]),
        ("ij,jk,kl->li", [(3, 4), (4, 5), (5, 6)]),
        ("iij,jk->ik", [(4, 4, 3), (3, 5)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [normal(*shape, seed=number) for number, shape in enumerate(shapes)]
    assert_right(ops.einsum(equation, *operands, target=CPU), np.einsum(equation, *operands))


def test_einsum_spellings_mistakes_and_empty_sums():
    assert str(Task.parse("einsum:b=bc,a=ab,out=ac,a=8,b=16,c=4")) == "einsum:a=ij,b=jk,out=ik,i=8,j=16,k=4"
    np.testing.assert_array_equal(ops.einsum("ij,jk", normal(2, 0), normal(0, 3), target=CPU), np.zeros((2, 3)))
    for equation, cause in {
        "ij,ik->z": "no operand has",
        "ij,jk": "j has lengths 3 and 2",
        "ij": "2 are given",
    }.items():
        with pytest.raises(WorkloadError, match=cause):
            ops.einsum(equation, normal(2, 3), normal(2, 3), target=CPU)


@pytest.mark.filterwarnings("error")
def test_collect_counts_calls_and_does_not_warn():
    x = normal(2, 3)
    with autotune.collect() as tasks:
        for _ in range(3):
            ops.dense(x, x, target=CPU)
        ops.contiguous(x.T, target=CPU)
    assert [(str(task), tasks.counts[task]) for task in tasks] == [
        ("dense:m=2,n=2,k=3", 3),
        ("contiguous:shape=2x3,perm=1x0", 1),
    ]


FILL = (
    "__kernel void add(__global const float* x, __global float* y) { int i = get_global_id(0); y[i] = x[i] + ADDED; }"
)


def test_a_template_in_a_huge_space_is_checked_like_any_other(tmp_path):
    @autotune.workload
    def plus_one(n: int):
        return autotune.external(n, lambda x: x + 1, tensor("x", n))

    @autotune.template(plus_one, target="opencl")
    def guess(task, knobs):
        added = knobs.choice("added", [0, 1])
        for name in "abc":
            knobs.choice(name, range(1000))
        return autotune.Source(FILL, name="add", defines={"ADDED": added}, grid=task.n // 4, block=4)

    space = space_of(plus_one(16), cpu_info())
    assert space.size(*space.schedules) == 2e9
    assert space.mutate(space.default, random.Random(0), 1).knobs != space.default.knobs
    [result] = autotune.tune([plus_one(16)], CPU, trials=5, log=tmp_path / "a.log", progress=False)
    assert (result.schedule, result.knobs["added"]) == ("plus_one.guess", 1)
    assert next(read_logs([tmp_path / "a.log"])).record.result.status == "wrong_result"


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda task, knobs: 1 / 0, "raised ZeroDivisionError"),
        (lambda task, knobs: "text", "must return an autotune.Source"),
        (lambda task, knobs: autotune.Source(FILL, "add", grid=0, block=1), "positive whole numbers"),
        (lambda task, knobs: autotune.Source(FILL, "add", 1, 1, {"A": "1\n#include <x>"}), "one line of text"),
        (lambda task, knobs: knobs.require(False, "n must be even"), "n must be even"),
    ],
)
def test_a_faulty_template_is_named(function, cause):
    @autotune.workload
    def opaque(n: int):
        return autotune.external(n, np.sort, tensor("x", n))

    autotune.template(opaque, target="opencl")(function)
    with pytest.raises(autotune.AutotuneError, match=cause):
        autotune.explain(opaque(4), CPU)


def test_the_command_line_imports_and_shows_derivations(capsys, tmp_path):
    imported = ["--import", str(EXAMPLES / "own_opencl_kernel.py"), "--target", CPU]
    assert main(["sketches", "scaled_gram:n=96,d=8", *imported, "--json"]) == 0
    own, sketch, *_ = json.loads(capsys.readouterr().out)
    assert (own["schedule"], own["knobs"], own["configs"]) == (
        "scaled_gram.by_hand",
        {"tile": [4, 8, 16], "unroll": [1, 4]},
        6,
    )
    assert sketch["rules"] == ["fuse_consumer: t1 into t2", "tile_contraction: t2 on the cpu core"]
    assert main(["tune", "scaled_gram:n=96,d=8", *imported, "--trials", "1", "--log", str(tmp_path / "a.log")]) == 0
    (tmp_path / "broken.py").write_text("\nimport missing_module")
    assert main(["tasks", "dense:m=1,n=1,k=1", "--import", str(tmp_path / "broken.py")]) == 2
    assert "broken.py:2: ModuleNotFoundError" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_cuda_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "own_cuda_kernel.py"), run_name="__main__")
    assert "matches" in capsys.readouterr().out
