"""The origins after `log`: shipped records, the nearest record, the default rule."""

import random
import warnings
from dataclasses import replace

import pytest
from helpers import (
    CPU,
    H100,
    NVIDIA_OPENCL,
    as_gpu,
    assert_right,
    cpu_info,
    normal,
    numpy_dense,
    random_configs,
    record_of,
    space_of,
)

import autotune
from autotune import AutotuneWarning, Task, ops
from autotune.dispatch.choice import choose
from autotune.logs.files import write_log
from autotune.logs.hub import hub_file

pytestmark = pytest.mark.filterwarnings("ignore:.*(is not tuned|untuned workloads):autotune.AutotuneWarning")

HALF = "dense:m=1024,n=1024,k=1024,dtype=float16"
CLOSE = "dense:m=1000,n=1024,k=1280,dtype=float16"
CONV = "conv2d:n=8,h=28,w=28,ci=128,co=128,kernel=3,pad=1"
A100 = replace(H100, name="A100", compute_units=108, shared_bytes=163 << 10, capability=80)


def tuned(workload, device=H100, pattern=None, **knobs):
    """The best estimate among the configs with these knobs, as a record."""
    candidate = space_of(workload, device, pattern, **knobs).suggestions[0]
    return record_of(workload, candidate, candidate.plan.estimated_seconds)


@pytest.fixture
def ship(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SHIPPED_LOGS", str(tmp_path / "shipped"))

    def write(*records):
        for target in {record.input.target for record in records}:
            write_log(hub_file(tmp_path / "shipped", target), [r for r in records if r.input.target == target])

    return write


def chosen(workload, device=H100):
    return choose(Task.parse(workload), device, device.kind)[0]


def test_shipped_records_come_after_all_logs_with_no_warning(ship, tmp_path, monkeypatch):
    ship(tuned(HALF, prefetch=4))
    with warnings.catch_warnings(action="error"):
        assert (chosen(HALF).origin, chosen(HALF).knobs["prefetch"]) == ("shipped", 4)
    write_log(tmp_path / "own.log", [tuned(HALF, prefetch=8)])
    monkeypatch.setenv("AUTOTUNE_LOGS", str(tmp_path / "own.log"))
    assert (chosen(HALF).origin, chosen(HALF).knobs["prefetch"]) == ("log", 8)


def test_a_shipped_record_that_needs_a_newer_driver_gives_only_the_untuned_warning(ship):
    workload = "dense:m=2048,n=2048,k=2040"
    ship(tuned(workload, NVIDIA_OPENCL, "dense.split_mma"))
    assert chosen(workload, NVIDIA_OPENCL).origin == "shipped"
    with pytest.warns(AutotuneWarning, match="is not tuned") as caught:
        assert chosen(workload, replace(NVIDIA_OPENCL, capability=0)).schedule == "dense.simt"
    assert len(caught) == 1


@pytest.mark.parametrize("workload", [HALF, CLOSE])
def test_strict_takes_no_fallback(ship, tmp_path, workload):
    ship(tuned(HALF))
    (tmp_path / "empty.log").touch()
    with autotune.apply_best(tmp_path / "empty.log", strict=True), pytest.raises(autotune.NotTunedError):
        chosen(workload)


def test_a_missing_shipped_folder_is_an_error(ship):
    with pytest.raises(autotune.LogError, match="shipped does not exist"):
        chosen(HALF)


def test_a_device_with_a_file_still_borrows_what_that_lacks(ship):
    sibling = replace(H100, name="H200")
    ship(tuned(HALF, prefetch=4), tuned("contiguous:shape=64x64,perm=1x0", sibling, None))
    with pytest.warns(AutotuneWarning, match="on H100 with 132 compute units"):
        assert chosen(HALF, sibling).knobs["prefetch"] == 4


def test_the_closest_record_is_adapted_and_named(ship):
    ship(tuned(HALF, prefetch=4), tuned("dense:m=64,n=4096,k=16384,dtype=float16", prefetch=8))
    with pytest.warns(AutotuneWarning, match=f"adapted from {HALF}. To tune it: autotune tune {CLOSE} --target cuda"):
        choice = chosen(CLOSE)
    assert (choice.origin, choice.donor, choice.knobs["prefetch"]) == ("nearest", HALF, 4)


@pytest.mark.parametrize(
    ("workload", "schedule"),
    [
        ("conv2d:n=1,h=32,w=32,ci=1024,co=1024,kernel=1,dtype=float16", "conv2d_nhwc.wgmma"),
        ("batch_matmul:b=2,m=512,n=1024,k=1024,dtype=bfloat16", "batch_matmul.wgmma"),
    ],
)
def test_products_lend_to_each_other(ship, workload, schedule):
    ship(tuned(HALF, pattern="sketch", prefetch=4))
    choice = chosen(workload)
    assert (choice.origin, choice.schedule, choice.knobs["prefetch"]) == ("nearest", schedule, 4)


@pytest.mark.parametrize("has_constant", [False, True])
def test_the_twin_comes_first_however_slow_and_the_warning_names_it(ship, has_constant):
    workload, twin = (f"{HALF},weight=constant", HALF)[:: 1 if has_constant else -1]
    ship(tuned(twin, pattern="dense.simt"), tuned(CLOSE))
    with pytest.warns(AutotuneWarning, match=f"adapted from {twin}, which differs only in weight=constant"):
        choice = chosen(workload)
    assert (choice.origin, choice.schedule) == ("nearest", "dense.simt")


def test_the_default_beats_a_poor_record(ship):
    ship(tuned(HALF, pattern="dense.simt"))
    assert chosen(CLOSE).origin == "default"


def test_winograd_is_lent_only_to_the_shape_that_was_checked(ship):
    ship(tuned(f"{CONV},weight=constant", pattern="conv2d_winograd"))
    assert chosen(CONV).schedule.startswith("conv2d_winograd")
    assert chosen(CONV.replace("n=8", "n=9")).origin == "default"


@pytest.mark.parametrize("changes", [{"name": "H200"}, {"compute_units": 60}])
def test_an_unknown_device_or_a_slice_takes_a_hint(ship, changes):
    ship(tuned(HALF, prefetch=4))
    with pytest.warns(AutotuneWarning, match="on H100 with 132 compute units"):
        choice = chosen(HALF, replace(H100, **changes))
    assert (choice.origin, choice.knobs["prefetch"]) == ("nearest", 4)


def test_a_sibling_card_takes_the_same_workloads_record_first(ship):
    sibling, slow = replace(H100, name="H200"), tuned(CONV, pattern="conv2d_winograd")
    ship(slow, tuned(f"{CONV},weight=constant", sibling, "conv2d_nhwc"))
    choice = chosen(CONV, sibling)
    assert (choice.origin, choice.schedule, choice.knobs) == ("nearest", slow.config.schedule, slow.config.knobs)
    assert chosen(CONV, replace(sibling, name="A slice", compute_units=60)).schedule != slow.config.schedule


def test_a_hint_that_is_illegal_here_is_not_used(ship):
    single = "dense:m=2048,n=2048,k=2048"
    ship(tuned(HALF), tuned(single, pattern="dense.simt", tile_m=128, tile_n=128, tile_k=32))
    assert (chosen(HALF, A100).origin, chosen(HALF, A100).schedule) == ("default", "dense.mma")
    a10 = replace(A100, name="A10", capability=86)
    assert chosen(single, a10).origin == "nearest"
    assert chosen(single, A100).schedule == "dense.split_mma"  # a legal hint, but far behind
    assert chosen(single, replace(a10, name="Tiny", shared_bytes=8 << 10)).origin == "default"


def test_no_record_crosses_types_kinds_or_from_a_gpu_to_a_cpu(ship):
    row = "dense:m=1,n=1024,k=1024"
    ship(tuned(HALF), tuned(row, replace(as_gpu(cpu_info()), name="A GPU"), "dense.small_batch"))
    asked = [("dense:m=1024,n=1024,k=1024", H100), (HALF, cpu_info()), (row, cpu_info()), (row, H100)]
    assert [chosen(*each).origin for each in asked] == ["default"] * 4


def test_other_operators_borrow_where_only_sizes_differ(ship):
    einsum, copy = "einsum:a=ij,b=kj,out=ik,i={},j=512,k=512", "contiguous:shape={}x512,perm={}"
    ship(tuned(einsum.format(512)), *(tuned(copy.format(512, "1x0"), device) for device in (H100, cpu_info())))
    einsums = [einsum.format(480), einsum.format(512).replace("kj", "jk")]
    copies = [copy.format(480, "1x0"), copy.format(9, "0x1")]
    assert [chosen(each).origin for each in einsums] == ["nearest", "default"]
    assert [chosen(each, cpu_info()).origin for each in copies] == ["nearest", "default"]
    assert chosen(copies[0]).origin == "default"  # a GPU's rule is better than another shape's config


@pytest.mark.parametrize(("shape", "vector"), [("2048x1536", 8), ("2049x1536", 2)])
def test_a_transposes_default_stores_no_vector_that_cannot_be_aligned(shape, vector):
    assert chosen(f"contiguous:shape={shape},perm=1x0,dtype=float16").knobs["vector"] == vector


def test_a_default_does_not_fill_its_boxes_with_zeros():
    assert chosen("conv2d:n=16,h=40,w=40,ci=80,co=640,kernel=3,pad=1,dtype=float16").knobs["swizzle"] < 128


def test_a_formula_is_no_size(ship):
    workload = "net.elementwise:shape={},formula=a/2/mul/{},a=1"
    ship(tuned(workload.format(4096, "relu")))
    assert [chosen(workload.format(5000, last)).origin for last in ("relu", "exp")] == ["nearest", "default"]


def test_a_config_borrowed_for_an_awkward_shape_is_right(tmp_path):
    donor, x, w = "dense:m=256,n=256,k=256", normal(7, 129), normal(65, 129)
    write_log(tmp_path / "a.log", [tuned(donor, cpu_info(), unroll=4), tuned("dense:m=8,n=64,k=127", cpu_info())])
    with autotune.apply_best(tmp_path / "a.log"):
        assert autotune.explain("dense:m=7,n=65,k=129", CPU).origin == "nearest"
        assert_right(ops.dense(x, w, target=CPU), numpy_dense(x, w))


def test_whatever_is_borrowed_is_a_config_of_the_task(ship):
    rng = random.Random(0)

    def layer():
        n, side, ci, co = rng.choice((1, 8)), rng.randint(3, 60), rng.randint(1, 300), rng.randint(1, 300)
        conv = f"conv2d:n={n},h={side},w={side},ci={ci},co={co},kernel={rng.choice((1, 3))}"
        return str(Task.parse(f"{rng.choice((conv, f'dense:m={n * side},n={co},k={ci * 4}'))},dtype=float16"))

    ship(*(record_of(each, random_configs(each, H100, "wgmma", 1)[0], 5e-6) for each in (layer() for _ in range(20))))
    choices = [chosen(layer()) for _ in range(15)]
    assert sum(choice.origin == "nearest" for choice in choices) >= 5
    for choice in choices:
        assert space_of(choice.task, H100).restore(choice.schedule, choice.knobs).knobs == choice.knobs
