"""Sizes that vary: their arithmetic, their kernels, and tuning and serving a range."""

import itertools
import json
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers import CPU, H100, as_gpu, assert_right, cpu_info, failures, normal, numpy_conv, numpy_dense, record_of

import autotune
from autotune import AutotuneError, Task, WorkloadError, ops
from autotune.dispatch.choice import choose_cover
from autotune.dispatch.cover import Cover
from autotune.dispatch.points import anchors, ragged, survey
from autotune.execute import executor
from autotune.execute.arrays import kind_of
from autotune.execute.switch import switched
from autotune.logs.files import write_log
from autotune.runtime.opencl import OpenCLDevice
from autotune.runtime.targets import open_device, resolve
from autotune.schedule.space import Space
from autotune.search.range_losses import losses, shares, worth_keeping
from autotune.spec.index import ALWAYS, NEVER, as_index, below, minimum, variable
from autotune.spec.program import Buffer, Launch, Program
from autotune.spec.sizes import between, bound, evaluator

DENSE = "dense:m=1..70,n=40,k=72"


@autotune.workload
def scaled_mean(rows: int = 4, n: int = 8, shift: int = 0):
    x, j = autotune.tensor("x", (rows, n)), autotune.axis(n)
    mean = autotune.compute(rows, lambda i: autotune.sum(x[i, j], j) / n)
    return autotune.compute((rows, n), lambda i, c: (x[i, n - 1 - c] - mean[i]) * n**-0.5 + shift)


@autotune.workload
def branching(n: int = 8):
    x = autotune.tensor("x", n)
    return autotune.compute(n, lambda i: x[i] * (2 if n > 16 else 3))


def at_point(workload, **point):
    return Task.parse(workload).pointed(point)


@pytest.fixture
def compiled(monkeypatch):
    sources, compile_ = [], OpenCLDevice.compile
    monkeypatch.setattr(OpenCLDevice, "compile", lambda self, source: sources.append(source) or compile_(self, source))
    executor.executor_for.cache_clear()
    return sources


def test_arithmetic_on_sizes_agrees_with_numbers():
    rng, m, n = random.Random(0), between("m", 1, 6), between("n", 4, 12, 4)
    sizes = [lambda m, n: m, lambda m, n: n, lambda m, n: m * n, lambda m, n: (m + 3) // 4, lambda m, n: 3]

    def drawn(depth):
        if not depth:
            return rng.choice([lambda i, m, n: i, lambda i, m, n: i * 0 + m, lambda i, m, n: i * 4 - 7])
        left, right, size, op = drawn(depth - 1), drawn(rng.randrange(depth)), rng.choice(sizes), rng.randrange(6)
        return [
            lambda *at: left(*at) + right(*at),
            lambda *at: left(*at) - size(*at[1:]),
            lambda *at: left(*at) * size(*at[1:]),
            lambda *at: left(*at) // size(*at[1:]),
            lambda *at: left(*at) % size(*at[1:]),
            lambda *at: (min if type(at[0]) is int else minimum)(left(*at), right(*at)),
        ][op]

    counter = variable("i", 0, 71, m * n)
    for _ in range(150):
        formula, end = drawn(3), rng.choice(sizes)
        index = formula(counter, m, n).recombined()
        guard = below(index, end(m, n))
        for a, b in itertools.product((1, 5, 6), (4, 12)):
            for i in (0, a * b // 2, a * b - 1):
                values, want = {"i": i, "m": a, "n": b}, formula(i, a, b)

                def value(each, values=values):
                    return each.replaced(lambda atom: values[atom.name] // atom.unit).constant

                assert index.low <= value(index) == want <= min(index.high, value(index.ceiling()))
                assert all(value(each) < 0 for each in guard.negatives) == (want < end(a, b))


def test_bounds_and_factors_remove_guards():
    m, k = between("m", 1, 4096), between("k", 8, 512, 8)
    step, lane = variable("step", 0, 63, k // 8), variable("lane", 0, 7)
    assert below(step * 8 + lane, k) == ALWAYS
    assert below(variable("tile", 0, 31, m // 128) * 128 + 127, m) == ALWAYS
    assert below(variable("tile", 0, 31, (m + 127) // 128) * 128 + 127, m) not in (ALWAYS, NEVER)
    assert (as_index(m) * k).divisor == 8
    assert evaluator([(m + 127) // 128 * k, 3])({"m": 129, "k": 16}) == (32, 3) == (bound(k * 2, {"k": 16}), 3)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("dense:m=64..8,n=8,k=8", "reversed: write 8..64"),
        ("dense:m=8,n=1..8,k=8", "n cannot be a range: of dense, only m can"),
        ("dense:m=0..8,n=8,k=8", "at least 1"),
        ("dense:m=1..,n=8,k=8", "both its ends"),
        ("batch_matmul:b=1,m=1,n=1,k=4..20/8", "multiples of 8"),
        ("conv2d:n=1,h=1..9,w=9,ci=3,co=3,kernel=3", "more than the 1x9 input"),
        ("branching:n=1..32", "n cannot be a range.*compared"),
    ],
)
def test_a_bad_range_is_refused(workload, message):
    with pytest.raises(WorkloadError, match=message):
        _ = Task.parse(workload).definition


def test_a_users_word_may_look_like_a_range():
    @autotune.workload
    def labelled(label: str):
        x = autotune.tensor("x", 2)
        return autotune.compute(2, lambda i: x[i])

    assert labelled("1..5").label == "1..5"


def test_a_range_has_one_spelling():
    assert str(Task.parse("dense: M = 1 .. 70, k=72,n=40")) == DENSE
    assert str(Task.parse("dense:m=7..7,n=4,k=4")) == "dense:m=7,n=4,k=4"
    same = Task.parse("conv2d:n=1,h=4..9,w=8,ci=3,co=3,kernel=3,stride=2,pad=same")
    assert same.at({"h": 7}) == Task.parse("conv2d:n=1,h=7,w=8,ci=3,co=3,kernel=3,stride=2,pad=same")
    assert same.sizes_of(same.at({"h": 6})) == {"h": 6}
    assert same.sizes_of(Task.parse("conv2d:n=1,h=6,w=8,ci=3,co=3,kernel=3,stride=2")) is None


def test_points_reach_both_ends_and_ragged_sizes():
    task = Task.parse("dense:m=1..4096,n=8,k=8")
    assert [at["m"] for at in anchors(task)] == [4096, 1024, 256, 64, 16, 4, 1]
    assert survey(task, 51)[:30] == survey(task, 30)
    assert [at["m"] for at in ragged(task)] == [1, 2925, 731, 183, 45, 11, 3]


def test_trials_go_above_the_hull_and_spare_configs_are_dropped():
    assert losses([(1, 2.0), (2, 4.0), (3, 4.0), (5, 6.0)]) == pytest.approx([0.04, 0.29, 0.04, 0.04])
    assert shares(Task.parse("dense:m=1..256,n=8,k=8"), [{"m": 16}, {"m": 256}]) == pytest.approx(
        [0.28, 0.72], abs=0.01
    )
    points = [(0.01, {"a": 1.0, "b": 1.01}), (0.5, {"b": 1.0, "a": 1.2}), (0.01, {"c": 1.0, "b": 1.3})]
    assert worth_keeping({"a", "b", "c"}, points) == {"b", "c"}


CONV = "conv2d:n=1..3,h=3..14,w=3..12,ci=8,co=8,kernel=3"
KERNELS = [
    (
        "batch_matmul:b=1..3,m=1..40,n=1..50,k=1..90,bias=true",
        {"b": 2, "m": 3, "n": 21, "k": 67},
        "cpu simt small_batch",
    ),
    (f"{CONV},stride=2,pad=same,dtype=float16", {"n": 2, "h": 7, "w": 10}, "cpu simt"),
    (f"{CONV},pad=1,groups=8", {"n": 3, "h": 5, "w": 11}, "conv2d_depthwise"),
    (f"{CONV},pad=1", {"n": 2, "h": 5, "w": 3}, "conv2d_winograd"),
    ("scaled_mean:rows=1..9,n=1..300", {"rows": 5, "n": 77}, "sketch"),
]


@pytest.mark.parametrize(("workload", "point", "patterns"), KERNELS)
def test_every_core_takes_its_sizes_at_run_time(workload, point, patterns):
    task, rng = at_point(workload, **point), random.Random(workload)
    spaces = (Space(task, each, [name]) for name in patterns.split() for each in (cpu_info(), as_gpu(cpu_info())))
    assert failures([each for space in spaces for each in space.sample(rng, 1, 300)], CPU, task.timed.definition) == []


def test_a_short_last_band_covers_every_tile():
    task = at_point("batch_matmul:b=2,m=1..99,n=40,k=8", m=41)
    space = Space(task, as_gpu(cpu_info()), ["batch_matmul.simt"], {"tile_m": 8, "tile_n": 8, "band": 4})
    assert failures([space.default], CPU, task.timed.definition) == []


def test_tensor_maps_follow_the_sizes():
    task = at_point("dense:m=1..4096,n=768,k=768,dtype=float16", m=300)
    [launch] = Space(task, H100, ["dense.wgmma"]).default.plan.program().run
    assert {each.buffer: each.shape for each in launch.arguments if not isinstance(each, str)}["x"] == (768, 300)


def test_the_first_case_that_is_large_enough_runs():
    ranges = {"a": between("a", 1, 9), "b": between("b", 1, 9)}
    scratch = (Buffer("s", ranges["a"] * 4, "scratch"),)
    x, y, z = (Program(scratch * (name == "x"), (), (Launch(name, "", (), (1,), (1,)),)) for name in "xyz")
    cases = [((2, 2), x), ((1, 7), y), ((8, 2), z), ((4, 6), x), ((9, 9), y)]
    program = switched(ranges, [(dict(zip("ab", at, strict=True)), own) for at, own in cases])
    for a, b in itertools.product(range(1, 10), repeat=2):
        want = next(own for at, own in cases if a <= at[0] and b <= at[1])
        got = program.at({"a": a, "b": b})
        assert (got.run, got.buffers[0].nbytes) == (want.run, 4 * a * (want is x))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranges") / "range.log"
    [result] = autotune.tune(DENSE, CPU, 6, path, progress=False)
    assert (result.trials, result.cover[-1].task.point) == (6, {"m": 70})
    return path


def test_tuning_a_range_resumes(log):
    before = log.read_text()
    assert autotune.tune(DENSE, CPU, 6, log, progress=False)[0].trials == 6
    assert log.read_text() == before
    assert {json.loads(line)["input"]["at"]["m"] for line in before.splitlines()} >= {1, 70}


def test_a_ranges_records_serve_every_size_and_compile_once(log, compiled):
    w = normal(40, 72)
    with autotune.apply_best(log, strict=True):
        kernel = autotune.build(DENSE, CPU)
        assert kernel.choice.origin == autotune.explain("dense:m=33,n=40,k=72", CPU).origin == "log"
        compiled.clear()
        for x in (normal(m, 72) for m in (1, 2, 17, 33, 69, 70)):
            assert_right(kernel(x, w), numpy_dense(x, w))
            assert_right(ops.dense(x, w, target=CPU), numpy_dense(x, w))
        assert compiled == []
        with pytest.raises(AutotuneError, match=r"axis 0 of x has length 71, outside the range 1\.\.70"):
            kernel(normal(71, 72), w)
        with pytest.raises(autotune.NotTunedError):
            ops.dense(normal(71, 72), w, target=CPU)


def test_a_record_of_the_exact_size_comes_first(log, tmp_path):
    exact = Space(Task.parse("dense:m=33,n=40,k=72"), cpu_info(), ["dense.cpu"], {"vector": 2}).default
    write_log(tmp_path / "exact.log", [record_of("dense:m=33,n=40,k=72", exact)])
    with autotune.apply_best(tmp_path / "exact.log"), autotune.apply_best(log):
        assert autotune.explain("dense:m=33,n=40,k=72", CPU).knobs == exact.knobs
        assert autotune.explain("dense:m=34,n=40,k=72", CPU).donor == DENSE


def test_a_config_that_is_wrong_at_a_ragged_size_is_revoked(tmp_path, monkeypatch):
    at, [*_, size] = Program.at, (each for each in ragged(Task.parse(DENSE)) if each["m"] > 20)

    def spoiled(program, sizes):
        is_hit = sizes == size and program.run[-1].name == "contraction_cpu"
        return replace(at(program, sizes), run=at(program, {"m": 4} if is_hit else sizes).run)

    monkeypatch.setattr(Program, "at", spoiled)
    with pytest.raises(AutotuneError, match=f"wrong_result.*at m={size['m']}"):
        autotune.tune(DENSE, CPU, 1, tmp_path / "log", schedule="dense.cpu", progress=False)
    with autotune.apply_best(tmp_path / "log"), pytest.warns(autotune.AutotuneWarning, match="not tuned"):
        assert autotune.explain(DENSE, CPU).origin == "default"


def test_an_untuned_cover_packs_its_weights_one_way():
    with warnings.catch_warnings(action="ignore"):
        _, cover = choose_cover(Task.parse("dense:m=1..4096,n=576,k=576,weight=constant"), H100, "cuda")
    assert len(cover.parts) > 2 and len(cover.program().with_role("packed")) == 1


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_a_range_packs_only_what_a_call_reads_and_replaces_other_packings():
    whole, device, info = Task.parse("dense:m=1..64,n=96,k=32,weight=constant"), open_device(resolve(CPU)), cpu_info()
    kinds = {8: (["dense.small_batch"],), 32: (["dense.cpu"], {"vectors": 1}), 64: (["dense.cpu"], {"vectors": 2})}
    parts = [Space(whole.pointed({"m": m}), info, *kind).default for m, kind in kinds.items()]
    ranged = executor.Executor(device, Cover(whole, parts).program())
    w, kept = normal(96, 32), autotune.constant(normal(96, 32))
    single = Space(whole.at({"m": 9}), info, ["dense.cpu"], {"vectors": 3}).default.plan.program()
    x = normal(9, 32)
    executor.Executor(device, single).run(kind_of(x), x, (x, kept), (9, 96), None)
    for m, weights in itertools.product((5, 20, 50), (w, kept)):
        x, bound = normal(m, 32), ranged.at({"m": m})
        assert bound.packed_bytes == w.nbytes * (m > 8)
        assert_right(bound.run(kind_of(x), x, (x, weights), (m, 96), None), numpy_dense(x, w))
    assert len(kept._layouts) == 1


def test_untuned_calls_stop_compiling(compiled):
    w, stalls = autotune.constant(normal(24, 16)), 0
    with warnings.catch_warnings(action="ignore"):
        for m in random.Random(0).sample(range(1, 900), 60):
            compiled.clear()
            x = normal(m, 16)
            assert_right(ops.dense(x, w, target=CPU), numpy_dense(x, normal(24, 16)))
            stalls += bool(compiled)
    assert stalls == 4


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_images_of_any_size_share_kernels(compiled):
    w = normal(4, 3, 3, 2)
    for number, side in enumerate((5, 6, 7, 8, 9, 20, 3)):
        compiled.clear()
        x = normal(1, side, side + 1, 2)
        assert_right(ops.conv2d(x, w, pad=1, target=CPU), numpy_conv(x, w, pad=(1, 1, 1, 1)))
        assert bool(compiled) == (number < 4)


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_a_users_range_is_an_extent_or_a_number():
    kernel = autotune.build(scaled_mean(3, "1..20", "-2..2"), CPU)
    for n, shift in ((1, 0), (7, -2), (20, 2)):
        x = normal(3, n)
        assert_right(kernel(x, shift=shift) + 9, (x[:, ::-1] - x.mean(1, keepdims=True)) / np.sqrt(n) + shift + 9)
    with pytest.raises(WorkloadError, match="pass shift="):
        kernel(normal(3, 4))
