"""Each rule alone, what the rules derive together, and every sketch of random definitions against the reference."""

import runpy
from pathlib import Path

import pytest
from helpers import CPU, H100, as_gpu, cpu_info, failures, random_configs, space_of
from random_definitions import STEPS, drawn

import autotune
from autotune import Task, axis, compute, tensor, where
from autotune.language.expr import Access, reductions
from autotune.language.tables import table_factor
from autotune.runtime.targets import describe, resolve
from autotune.schedule.sketch import derive, placements, rewrites
from autotune.schedule.sketch.draft import Draft

ROOT = Path(__file__).parents[1]
EXAMPLES = runpy.run_path(str(ROOT / "examples/definitions.py"))["CHECKS"]
runpy.run_path(str(ROOT / "benchmarks/plain_definitions.py"))


def draft_of(define, shape=(64, 96), constant=False, dtype="float32"):
    @autotune.workload
    def case():
        return define(tensor("x", shape, dtype), tensor("w", shape, dtype, constant=constant), axis(shape[1]))

    return Draft.of(case().definition, H100)


def names(draft):
    return [each.label for each in draft.pending]


def product(a, b, r, name="out"):
    return compute((64, 64), lambda i, j: autotune.sum(a[i, r] * b[j, r], r), name)


def mapped(source, function, name):
    return compute(source.shape, lambda *at: function(source[at]), name)


def test_fold_tables():
    def define(x, w, r):
        t, a, b = autotune.table([[1, 0], [1, -1]]), axis(2), axis(2)
        return compute((2, 2), lambda i, j: autotune.sum(x[a, b] * t[i, a] * t[j, b], a, b))

    [folded] = rewrites.fold_tables(draft_of(define))
    assert [(bool(table_factor(node)), node.length) for node in reductions(folded.pending[0].body)] == [(True, 2)] * 2
    assert not list(rewrites.fold_tables(folded))


@pytest.mark.parametrize(("first", "is_bound"), [(1, True), (2, False)])
def test_pad_by_predicate(first, is_bound):
    draft = draft_of(lambda x, w, r: compute((66, 96), lambda i, j: where((i >= first) & (i < 65), x[i - 1, j], 0)))
    assert [isinstance(each.pending[0].body, Access) for each in rewrites.pad_by_predicate(draft)] == [True] * is_bound


def test_hoist_reduction():
    [hoisted] = rewrites.hoist_reduction(
        draft_of(lambda x, w, r: compute(x.shape, lambda i, j: x[i, j] / autotune.sum(x[i, r], r)))
    )
    assert [each.shape for each in hoisted.pending] == [(64,), (64, 96)]
    assert not list(rewrites.hoist_reduction(hoisted))


@pytest.mark.parametrize("constant", [True, False])
def test_fold_constants(constant):
    draft = draft_of(lambda x, w, r: product(x, mapped(w, autotune.exp, "grown"), r), constant=constant)
    assert [each.marks for each in rewrites.fold_constants(draft)] == [{("stored", "grown_")}] * constant


def test_keep_operands_stores_a_transform_but_not_a_view():
    draft = draft_of(lambda x, w, r: product(mapped(x, lambda v: v, "view"), mapped(w, abs, "size"), r))
    [kept] = rewrites.keep_operands(draft)
    assert kept.marks == {("stored", "size_")}


@pytest.mark.parametrize(("function", "choices"), [(abs, [["out"]]), (autotune.exp, [["out"], ["made", "out"]])])
def test_inline_producer(function, choices):
    def define(x, w, r):
        made = mapped(x, function, "made")
        return compute((64, 96, 8), lambda i, j, k: made[i, j] + k, "out")

    assert list(map(names, rewrites.inline_producer(draft_of(define)))) == choices


def test_isolate_operands():
    draft = draft_of(lambda x, w, r: compute((64, 64), lambda i, j: autotune.sum(2 * abs(x[i, r]) * w[j, r], r), "out"))
    [isolated] = rewrites.isolate_operands(draft)
    assert names(isolated) == ["out_left", "out"]
    assert not list(rewrites.isolate_operands(isolated))


@pytest.mark.parametrize(
    ("shape", "shapes"), [((2, 100_001), [[(2, 24), (2,)]]), ((5000, 100_001), []), ((2, 999), [])]
)
def test_split_k(shape, shapes):
    draft = draft_of(lambda x, w, r: compute(shape[0], lambda i: autotune.max(x[i, r], r)), shape)
    assert [[each.shape for each in split.pending] for split in rewrites.split_k(draft)] == shapes


def test_fuse_consumer_unless_a_sum_would_be_done_twice():
    def both_ways(x, w, r):
        y = product(x, w, r, "y")
        return compute(y.shape, lambda i, j: y[i, j] + y[j, i])

    assert list(map(names, rewrites.fuse_consumer(draft_of(lambda *a: mapped(product(*a, "y"), abs, "out"))))) == [
        ["out"]
    ]
    assert not list(rewrites.fuse_consumer(draft_of(both_ways)))


def test_fuse_rows():
    def define(x, w, r):
        top = compute(64, lambda i: autotune.max(x[i, r], r), "top")
        return compute(x.shape, lambda i, j: x[i, j] - top[i], "out")

    assert list(map(names, rewrites.fuse_rows(draft_of(define)))) == [["out"], ["top", "out"]]


def kinds(rule, draft):
    return [each.parts[0].kind for each in rule(draft)]


def test_placements():
    single, half = draft_of(product), draft_of(product, dtype="float16")
    row, plain = (
        draft_of(lambda x, w, r: compute(64, lambda i: autotune.sum(x[i, r], r))),
        draft_of(lambda x, *_: mapped(x, abs, "y")),
    )
    assert kinds(placements.tile_contraction, half) == ["wgmma", "mma", "simt", "small_batch"]
    assert [kinds(placements.tile_contraction, each) for each in (single, row)] == [
        ["split_tf32", "split_mma", "simt", "small_batch"],
        [],
    ]
    assert [kinds(placements.reduce_across_threads, each) for each in (single, row, plain)] == [[], ["rows"], []]
    assert [kinds(placements.vectorise_map, each) for each in (single, row, plain)] == [[], ["map"], ["map"]]


def test_only_a_reduction_over_outer_axes_goes_by_columns():
    column = draft_of(lambda x, w, r: compute(64, lambda j: autotune.sum(x[r, j], r)), shape=(96, 96))
    row = draft_of(lambda x, w, r: compute(64, lambda i: autotune.sum(x[i, r], r)))
    assert [kinds(placements.reduce_columns, each) for each in (column, row, draft_of(product))] == [
        ["columns"],
        [],
        [],
    ]


def test_a_map_never_unrolls_a_long_reduction():
    configs = random_configs("dense:m=1,n=1000,k=2048", H100, "sketch.map", 30)
    assert {candidate.knobs["rolled_axes"] for candidate in configs} == {1}


def test_a_wide_tile_on_an_opencl_gpu_keeps_its_reduction_a_loop():
    def rollings(vector):
        configs = random_configs("dense:m=256,n=1,k=206", as_gpu(cpu_info()), "sketch.map", 30, vector=vector)
        return {candidate.knobs["rolled_axes"] for candidate in configs}

    assert (rollings(2), rollings(16)) == ({0, 1}, {1})


def test_a_users_rule(monkeypatch):
    monkeypatch.setattr(derive, "REWRITES", list(rewrites.REWRITES))

    @autotune.sketch_rule(before="inline_producer")
    def store_everything(draft):
        for each in draft.pending:
            if not draft.is_marked("stored", each):
                yield draft.marking("stored", each).noting(each.label)
                return

    try:
        assert space_of("plain_conv:n=1,size=8,c=8", H100).schedules[0].name.startswith("sketch.padded:map+")
    finally:
        derive.sketches.cache_clear()


def test_winograds_transforms_stay_stages_of_their_own():
    stages = space_of("plain_winograd:n=8,size=28,c=128", H100).default.plan.stages
    timed = [(type(stage).__name__, stage.output.label) for stage in stages if not stage.output.is_constant]
    assert timed[:2] == [("Map", "v"), ("SplitMma", "m")]
    assert len(timed) == 3


def test_a_plain_convolution_gets_the_templates_kernel_and_softmax_a_single_one():
    plain = space_of("plain_conv:n=8,size=28,c=128,dtype=float16", H100).default
    built_in = space_of("conv2d:n=8,h=28,w=28,ci=128,co=128,kernel=3,pad=1,dtype=float16,bias=true,act=relu", H100)
    assert plain.knobs == built_in.default.knobs | {"preload": 2}  # its weights are constant
    assert "sketch.wgmma" in [schedule.name for schedule in built_in.schedules]
    assert len(space_of("softmax:rows=8192,columns=1024", H100).default.plan.stages) == 1


def every_sketch(workloads, device):
    spaces = [space_of(workload, device, "sketch") for workload in workloads]
    assert all(space.schedules for space in spaces)
    return [random_configs(space.task, device, each.name, 1)[0] for space in spaces for each in space.schedules]


OTHERS = ["plain_winograd:n=1,size=6,c=20,tile=2", "einsum:a=ij,out=i,i=2,j=20001"]


@pytest.mark.parametrize("gpu_style", [False, True])
def test_every_sketch_of_random_definitions_is_right(gpu_style):
    seeds = range(gpu_style, len(STEPS), 2)
    device = as_gpu(cpu_info()) if gpu_style else cpu_info()
    assert failures(every_sketch([*map(drawn, seeds), Task.parse(OTHERS[gpu_style])], device), CPU) == []


@pytest.mark.parametrize(
    "workload", ["layer_norm:rows=99,columns=1000,dtype=float16", *list(EXAMPLES)[2:], drawn(9)], ids=str
)
def test_sketches_compile_for_cuda(workload):
    from test_kernels_cuda import compile_logs

    assert "Used" in compile_logs(space_of(workload, H100).default)


@pytest.mark.gpu
def test_every_sketch_is_right_on_cuda():
    half = ["attention_scores:heads=3,tokens=77,width=40,dtype=float16", "plain_conv:n=2,size=9,c=24,dtype=float16"]
    half += [f"einsum:a={a},b={b},out=ik,i=50,j=24,k=72,dtype=float16" for a, b in (("ji", "jk"), ("iij", "kj"))]
    workloads = [*EXAMPLES, *OTHERS, *half, *map(drawn, range(60))]
    assert failures(every_sketch(workloads, describe(resolve("cuda"))), "cuda") == []


def test_every_sketch_of_a_hopper_card_has_a_legal_config():
    assert len(every_sketch(map(drawn, range(18, 24)), H100)) > 6


def test_wgmma_is_not_offered_rows_that_tma_cannot_follow():
    assert every_sketch(["einsum:a=cihk,b=hnk,out=ichn,c=2,i=64,n=64,k=64,h=8,dtype=float16"], H100)
