"""Weights that fill shared memory while the kernel ahead still runs, and what keeps that one from writing them."""

from dataclasses import replace

import pytest
from cuda_emulator import COMPILER, emulated_failures
from helpers import H100, random_configs, record_of
from joins import BOTTLENECK

import autotune
from autotune.execute.link import Step, Steps, link
from autotune.jobs.export.bundle import fenced
from autotune.logs.files import write_log
from autotune.runtime.targets import describe, resolve

HOPPER = replace(H100, compute_units=2)
DENSE = "dense:m=200,n=200,k=584,dtype=float16,weight=constant"
CODES = "dense:m=24,n=72,k=1024,dtype=float16,weight_dtype=uint4,group=128"


def preloading(workload, pattern="dense.wgmma", device=HOPPER, **knobs):
    return random_configs(workload, device, pattern, 1, **{"preload": 2} | knobs)[0]


@pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
@pytest.mark.parametrize(
    ("workload", "pattern", "knobs"),
    [
        (DENSE, "dense.wgmma", {"swap": True, "persistent": True, "multicast": "a", "stages": 3, "prefetch": 4}),
        (
            DENSE,
            "dense.wgmma",
            {"swizzle": 128, "boxes": 1, "split_k": 3, "stages": 4, "preload": 4},
        ),  # the last split has 2 steps
        (CODES, "decoding_wgmma", {}),
        (BOTTLENECK, "conv2d_bottleneck", {}),
    ],
)
def test_it_is_right(workload, pattern, knobs):
    device = replace(HOPPER, compute_units=32) if "split_k" in knobs else HOPPER
    assert emulated_failures([preloading(workload, pattern, device, **knobs)]) == []


@pytest.mark.parametrize("swap", [False, True])
def test_only_the_weights_are_read_before_the_wait(swap):
    [launch] = preloading(DENSE, swap=swap).plan.program().run
    early = launch.source.rpartition("await_kernel_ahead();")[0].rpartition("await_kernel_ahead();")[2]
    assert [launch.buffers[at] for at in launch.preloaded] == ["w"]
    assert "tma_load_2d(&w_map" in early.replace("multicast", "load") and "load_2d(&x_map" not in early


def test_weights_that_may_change_have_no_such_knob():
    assert not random_configs(DENSE.replace(",weight=constant", ""), HOPPER, "dense.wgmma", 1, preload=2)


def test_a_network_holds_it_back_where_the_kernel_ahead_may_write_them():
    """Its weights are in turn an input with no step ahead, an input, a constant, a result, and an output."""
    program = preloading("dense:m=64,n=64,k=64,dtype=float16,weight=constant").plan.program()
    layers = [Step("layer", (0, w), (result,)) for w, result in ((1, 3), (1, 4), (2, 5), (5, 6), (6, 7))]
    linked = link(Steps([0, 1], [6, 7], {2: None}, layers), {"layer": program})
    assert [launch.dependent for launch in linked.run] == [False, True, True, False, False]
    assert [launch.buffers for launch in fenced(linked).prepare] == [("constant0",)]  # all that `prepare` is given


def test_an_export_ends_its_preparation_with_a_fence():
    program = preloading(DENSE).plan.program()
    [fence] = fenced(program).prepare
    assert not fence.dependent and fenced(program).run == program.run


@pytest.mark.gpu
def test_a_plain_array_may_have_just_been_written(tmp_path):
    torch = pytest.importorskip("torch")
    if not (device := describe(resolve("cuda"))).has_wgmma:
        pytest.skip("the card has no wgmma")
    workload = "dense:m=512,n=512,k=512,dtype=float16,weight=constant"
    config = preloading(workload, device=device, overlap="start", tile_m=64, tile_n=64, stages=4)
    write_log(tmp_path / "own.log", [record_of(workload, config)])
    with autotune.apply_best(tmp_path / "own.log"):
        kernel = autotune.build(workload, "cuda")
    identity, start = torch.eye(512, device="cuda").half(), torch.randn(512, 512, device="cuda").half()
    y = kernel(identity, start)
    torch.cuda._sleep(20_000_000)  # lets the calls queue up, so that they could overlap
    for _ in range(101):
        y = kernel(identity, y)  # each transposes its weights
    assert torch.equal(y, start)
