"""Whole numbers, truth values, eight-bit floats, indices from data and argmax, against NumPy."""

import json
import runpy
import shutil
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import test_export as exports
from helpers import CPU, H100, as_gpu, cpu_info, failures, normal, space_of
from random_definitions import TYPED_STEPS, drawn_typed
from test_sketches import ROOT, every_sketch

import autotune
from autotune import Task, WorkloadError, axis, cast, compute, tensor, where
from autotune.cli import main
from autotune.language.reference import evaluate_all
from autotune.measure.local import LocalMeasurer
from autotune.runtime.opencl import all_devices
from autotune.runtime.targets import describe, resolve
from autotune.search.problems import random_problem
from autotune.spec.dtypes import numpy_dtype

pytestmark = pytest.mark.filterwarnings("ignore:.*(is not tuned|near ties):autotune.AutotuneWarning")
runpy.run_path(str(ROOT / "examples/definitions.py"))


@pytest.fixture(params=[CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param


def task_for(define, *arrays, **options):
    @autotune.workload(**options)
    def typed_case():
        return define(*(tensor(f"x{n}", each.shape, each.dtype) for n, each in enumerate(arrays)))

    return typed_case()


def assert_computes(target, define, arrays, *wanted):
    """Both the kernel and the reference."""
    task = task_for(define, *arrays)
    got = autotune.build(task, target)(*arrays)
    named = {each.name: array for each, array in zip(task.definition.inputs, arrays, strict=True)}
    reference = evaluate_all(task.definition.outputs, named)
    for ours, theirs, want in zip(got if len(wanted) > 1 else [got], reference, wanted, strict=True):
        assert ours.dtype == want.dtype
        np.testing.assert_array_equal(ours.astype(theirs.dtype), want.astype(theirs.dtype))
        np.testing.assert_array_equal(theirs, want.astype(theirs.dtype))


def each(x, *functions):
    return tuple(compute(x.shape, function) for function in functions)


def test_whole_numbers_are_exact(target):
    a = np.array([2**31 - 1, -(2**31), 2**24 + 1, -7, 7, 5], "int32")
    b, c = np.array([2, -1, 3, 2, -2, 0], "int8"), np.array([2**53 + 1, -(2**62), 3, 4, 5, 6], "int64")

    def define(a, b, c):
        return each(
            a,
            lambda i: a[i] * b[i] + 1,
            lambda i: a[i] // b[i],
            lambda i: a[i] % b[i],
            lambda i: c[i] + a[i],
            lambda i: b[i] / 4,
            lambda i: (a[i] > 2**24) & ~(b[i] < 3),
        )

    with np.errstate(all="ignore"):
        wanted = a * b + 1, a // b, a % b, c + a, (b / 4).astype("float32"), (a > 2**24) & (b >= 3)
    assert_computes(target, define, (a, b, c), *wanted)


def test_a_float_is_cast_towards_zero_and_saturates(target):
    x = np.array([-1.9, 0.5, 0, 300, -1e30, np.inf, np.nan], "float32")
    wanted = {
        "int8": [-1, 0, 0, 127, -128, 127, 0],
        "uint8": [0, 0, 0, 255, 0, 255, 0],
        "int32": [-1, 0, 0, 300, -(2**31), 2**31 - 1, 0],
        "int64": [-1, 0, 0, 300, -(2**63), 2**63 - 1, 0],
        "bool": [1, 1, 0, 1, 1, 1, 1],
    }

    def define(x):
        return each(x, *((lambda i, dtype=dtype: cast(x[i], dtype)) for dtype in wanted))

    assert_computes(target, define, [x], *(np.array(values, dtype) for dtype, values in wanted.items()))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # some codes are NaN
@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
def test_every_eight_bit_float_and_every_midpoint(target, dtype, largest):
    codes = np.arange(256, dtype="uint8").view(numpy_dtype(dtype))
    values = codes.astype("float32")
    between = (values + np.roll(values, 1)) / 2
    between[:2] = 1e9, -np.inf

    def define(codes, between):
        return each(codes, lambda i: codes[i], lambda i: cast(between[i], dtype))

    assert_computes(target, define, (codes, between), values, between.clip(-largest, largest).astype(codes.dtype))


def test_an_index_outside_reads_zero(target):
    ids, rows = np.array([2, -1, 5, 4, 2**32, 2**32 + 1, -(2**63), 2**63 - 1]), normal(5, 20, dtype="float16")
    want = np.where(((ids >= 0) & (ids < 5))[:, None], rows[ids.clip(0, 4)], np.float16(0))

    def define(ids, rows):
        doubled = compute(rows.shape, lambda i, j: rows[i, j] * 0 + 1)
        return compute((8, 20), lambda i, j: rows[ids[i], j]), compute((20, 8), lambda j, i: doubled[ids[i], j])

    assert_computes(target, define, (ids, rows), want, (want != 0).T.astype("float16"))


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
def test_the_first_of_equal_extremes(target, dtype):
    x = np.random.default_rng(0).integers(-3, 3, (5, 70)).astype(dtype)
    if dtype == "float32":
        x[0], x[1, [9, 40]], x[2], x[2, ::2] = -np.inf, np.nan, 0.0, -0.0

    def define(x):
        r = axis(70)
        return compute(5, lambda i: autotune.argmax(x[i, r], r)), compute(5, lambda i: autotune.argmin(x[i, r], r))

    assert_computes(target, define, [x], x.argmax(1), x.argmin(1))


def test_a_definition_of_floats_alone_still_counts_in_floats():
    def define(x):
        return compute(1, lambda _: autotune.sum(where(x[(r := axis(9))] > 0, 1, 0), r))

    assert task_for(define, normal(9)).definition.output.dtype == "float32"


def test_test_inputs_stay_within_what_they_index():
    def define(ids, lengths, mask, rows):
        return compute((900, 7), lambda i, j: where((j < lengths[i]) & mask[i], rows[ids[i] + 2, j], 0))

    arrays = (np.zeros(900, dtype) for dtype in ("int64", "int32", "bool"))
    ids, lengths, mask, _ = task_for(define, *arrays, normal(11, 7)).definition.random_inputs(0).values()
    assert (set(ids + 2), set(lengths), set(mask)) == (set(range(11)), set(range(8)), {False, True})


@pytest.mark.parametrize(
    ("dtype", "element", "cause"),
    [
        ("float32", lambda x, i: x[x[i]], "a whole number, not float32: cast it"),
        ("bool", lambda x, i: x[x[i]], "a whole number, not bool"),
        ("int16", lambda x, i: x[i], "only an external reads"),
        ("float32", lambda x, i: x[i] % 2, "need whole numbers"),
        ("int32", lambda x, i: where(x[i], 1, 0), "or bools"),
        ("int32", lambda x, i: cast(x[i], "uint64"), "bad dtype"),
    ],
)
def test_mistakes_with_types_are_refused(dtype, element, cause):
    with pytest.raises(WorkloadError, match=cause):
        task_for(lambda x: compute(8, lambda i: element(x, i)), np.zeros(8, dtype))


def statuses(problem, *tasks):
    programs = [space_of(task, cpu_info()).default.plan.program() for task in tasks]
    with closing(LocalMeasurer(resolve(CPU), 20, 120)) as measurer:
        return [future.result().status for future in measurer.submit(problem, programs)]


def test_the_check_is_exact_for_whole_numbers_beside_floats():
    def off_by(error):
        def define(x):
            return each(x, lambda i: x[i] / 3, lambda i: x[i] + 2**60 + where(i < 32, 0, error), lambda i: x[i] > 0)

        return task_for(define, np.zeros(33, "int64"))

    assert statuses(random_problem(off_by(0).definition, 0), off_by(0), off_by(1)) == ["ok", "wrong_result"]


def test_the_check_allows_either_side_of_a_near_tie_and_nothing_else():
    x = normal(20, 8)
    x[3, [2, 3]] = 9, np.nextafter(np.float32(9), 10)

    def best(row, position):
        def define(x):
            r = axis(8)
            return compute(20, lambda i: where(autotune.equal(i, row), position, autotune.argmax(x[i, r] / 7, r)))

        return task_for(define, x, inputs=lambda *_: [x])

    problem = random_problem(best(-1, 0).definition, 0)
    assert np.flatnonzero(np.frombuffer(problem.margins, np.float32)).tolist() == [3]
    tasks = best(3, 2), best(3, 3), best(3, 0), best(4, int(x[4].argmax()) + 1)
    assert statuses(problem, *tasks) == ["ok", "ok", "wrong_result", "wrong_result"]


def test_decisions_on_exact_values_have_no_margin():
    assert not random_problem(Task.parse("masked_argmax:rows=99,columns=999,dtype=bfloat16").definition, 0).margins


def test_a_check_that_says_little_warns():
    task = task_for(lambda x: compute(99, lambda i: x[i] / 3 * 3 > x[i]), normal(99))
    with pytest.warns(autotune.AutotuneWarning, match="near ties"):
        random_problem(task.definition, 0)


def test_an_external_takes_any_type():
    def define(z, shorts):
        return autotune.external(8, lambda z, shorts: shorts + (z.imag > 0), z, shorts, dtype="int32")

    z, shorts = np.arange(-4, 4, dtype="complex64") * 1j, np.arange(8, dtype="int16")
    task = task_for(define, z, shorts)
    text = """__kernel void f(__global const float2* z, __global const short* s, __global int* y) {
        int i = get_global_id(0); y[i] = s[i] + (z[i].y > 0); }"""
    autotune.template("typed_case", target="opencl")(lambda task, knobs: autotune.Source(text, "f", grid=8, block=1))
    assert statuses(random_problem(task.definition, 0), task) == ["ok"]
    np.testing.assert_array_equal(autotune.build(task, CPU)(z, shorts), shorts + (z.imag > 0))


ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch.cuda")]


@pytest.fixture(params=["numpy", "torch", "pyopencl", *ON_A_GPU])
def library(request):
    """Its target, and the ways there from NumPy and back."""
    name = request.param
    module = pytest.importorskip(name.removesuffix(".cuda"))
    if name == "pyopencl":
        queue = module.CommandQueue(module.Context([all_devices()[resolve(CPU).number]]))
        return CPU, partial(pytest.importorskip("pyopencl.array").to_device, queue), lambda array: array.get()
    if name == "torch.cuda":
        return "cuda", partial(module.asarray, device="cuda"), lambda array: array.cpu().numpy()
    return ("cuda", module.asarray, module.asnumpy) if name == "cupy" else (CPU, module.asarray, np.asarray)


def test_a_lookup_takes_a_view_of_ids_and_constant_rows(library):
    target, send, fetch = library
    ids, rows = np.array([4, 9, 0, 9, 7, 9]), normal(5, 24, dtype="float16")
    kernel = autotune.build("embedding:tokens=3,vocabulary=5,width=24,dtype=float16", target)
    got = kernel(send(ids)[::2], autotune.constant(send(rows)))
    np.testing.assert_array_equal(fetch(got), np.stack([rows[4], rows[0], 0 * rows[0]]), strict=True)
    with pytest.raises(WorkloadError, match="ids is int32, but this kernel needs int64"):
        kernel(send(ids[:3].astype("int32")), send(rows))


def test_outputs_of_several_types_are_returned_or_written(library):
    def define(x, allowed):
        r = axis(40)
        return each(
            np.empty(3),
            lambda i: autotune.argmax(where(allowed[i, r], x[i, r], -np.inf), r),
            lambda i: autotune.sum(allowed[i, r], r),
            lambda i: autotune.max(allowed[i, r], r),
            lambda i: autotune.max(x[i, r], r),
        )

    target, send, fetch = library
    x, wide = normal(3, 40, dtype="float16"), normal(3, 80) > [[0], [9], [1]]
    allowed = wide[:, ::2]
    wanted = np.where(allowed, x, -np.inf).argmax(1), allowed.sum(1, "int32"), allowed.any(1), x.max(1)
    kernel = autotune.build(task_for(define, x, allowed), target)
    out = [send(np.ones(5, want.dtype))[1:4] for want in wanted]
    returned = kernel(send(x), send(wide)[:, ::2])
    kernel(send(x), send(wide)[:, ::2], out=out)
    for got, want in zip([*returned, *out], 2 * wanted, strict=True):
        np.testing.assert_array_equal(fetch(got), want, strict=True)


def test_an_empty_sum_clears_an_out_of_halves(library):
    target, send, fetch = library
    empty, out = send(np.ones((2, 0), "float16")), send(np.ones((2, 2), "float16"))
    assert not fetch(autotune.ops.einsum("ik,jk->ij", empty, empty, out=out, target=target)).any()


def test_a_lookup_and_an_argmax_are_tuned_applied_and_exported(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    in_numpy = {
        "embedding:tokens=45,vocabulary=300,width=72": lambda ids, rows: rows[ids],
        "masked_argmax:rows=9,columns=999,dtype=float16": lambda x, allowed: np.where(allowed, x, -np.inf).argmax(1),
    }
    autotune.tune(list(in_numpy), target=target, trials=1 if target == CPU else 16, log="best.log")
    for workload, function in in_numpy.items():
        with autotune.apply_best("best.log"):
            kernel = autotune.build(workload, target)
        inputs = kernel.task.definition.random_inputs(1).values()
        assert kernel.choice.origin == "log"
        np.testing.assert_array_equal(kernel(*inputs), function(*inputs), strict=True)

        assert main(["export", workload, "--target", target, "--log", "best.log", "--name", "k", "-o", "out"]) == 0
        description = json.loads(Path("out/k.json").read_text())
        types = [buffer["dtype"] for buffer in description["buffers"] if "dtype" in buffer]
        assert types == [array.dtype.name for array in (*inputs, function(*inputs))]
        problem = exports.problem_of(description)
        if target == CPU:
            assert exports.run_with_pyopencl(description, problem.inputs) == bytes(problem.expected)
        elif shutil.which("nvcc"):
            exports.build_and_run({"k": (description, None)}, [("k", {})])
            assert Path("k.result").read_bytes() == bytes(problem.expected)


def test_pytorchs_eight_bit_floats():
    torch = pytest.importorskip("torch")
    x = np.zeros(3, numpy_dtype("float8_e4m3fn"))
    kernel = autotune.build(task_for(lambda x: compute(3, lambda i: x[i] * 2), x), CPU)
    got = kernel(torch.tensor([0.5, -3, 448]).to(torch.float8_e4m3fn))
    assert (got.dtype, got.float().tolist()) == (torch.float8_e4m3fn, [1, -6, 448])


def test_every_sketch_of_typed_definitions_is_right():
    tasks = list(map(drawn_typed, range(len(TYPED_STEPS))))
    candidates = every_sketch(tasks[::2], cpu_info()) + every_sketch(tasks[1::2], as_gpu(cpu_info()))
    assert failures(candidates, CPU) == []


@pytest.mark.parametrize("capability", [80, 90])
def test_typed_sketches_compile_for_cuda(capability):
    from test_kernels_cuda import compile_logs

    for seed in range(capability // 90, len(TYPED_STEPS), 2):
        assert "Used" in compile_logs(space_of(drawn_typed(seed), replace(H100, capability=capability)).default)


def test_a_long_argmax_is_shared_among_blocks_and_threads():
    stages = space_of("masked_argmax:rows=2,columns=150000", H100).default.plan.stages
    assert (type(stages[0]).__name__, len(stages)) == ("Rows", 2)


@pytest.mark.gpu
def test_every_typed_sketch_is_right_on_cuda():
    workloads = ["masked_argmax:rows=2,columns=150001,dtype=float16", *map(drawn_typed, range(80))]
    assert failures(every_sketch(workloads, describe(resolve("cuda"))), "cuda") == []
