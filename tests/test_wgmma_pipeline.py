"""The wgmma cores' main loop: its ring, groups that take turns, lent registers, and what ptxas makes of them."""

import re
from dataclasses import replace

import pytest
from cuda_emulator import COMPILER, complaint, emulated_failures
from helpers import H100, space_of

from autotune import Task
from autotune.schedule.cores import wgmma
from autotune.schedule.cores.common import Setting
from autotune.search.problems import random_problem

emulated = pytest.mark.skipif(not COMPILER, reason="g++ is not installed")
HOPPER = replace(H100, compute_units=2)
TURNS = {"turns": True, "tile_m": 64, "tile_n": 48, "stages": 3}
LENT = {"lend_registers": True, "stages": 3}
INT8 = "dense:m=24,n=72,k=1024,dtype=float16,weight_dtype=int8"


def config(workload, device, core="wgmma", **knobs):
    """With these knobs exactly, and the first option of the others."""
    template = {"conv2d": "conv2d_nhwc"}.get(op := Task.parse(workload).op, op)
    return space_of(workload, device).restore(
        f"{template}.{core}", {"swizzle": 128} | knobs if core == "wgmma" else knobs
    )


def kernel_of(candidate):
    return candidate.plan.program().run[-1].source


@emulated
@pytest.mark.parametrize(
    ("workload", "knobs"),
    [
        ("dense:m=150,n=232,k=264,bias=true,act=gelu,residual=add", TURNS | {"multicast": "a"}),  # three tiles a block
        ("dense:m=300,n=136,k=136,gate=silu", TURNS | LENT | {"tile_m": 128, "tile_n": 144, "store": "direct"}),
        ("conv2d:n=1,h=20,w=19,ci=64,co=40,kernel=3,pad=1", TURNS | {"patches": True, "keep_weights": True}),
        ("dense:m=200,n=200,k=200,residual=add", LENT | {"tile_m": 192, "tile_n": 192}),
    ],
)
def test_turns_and_lent_registers_are_right(workload, knobs):
    assert emulated_failures([config(f"{workload},dtype=float16", HOPPER, **knobs)]) == []


@emulated
def test_a_group_may_get_no_turn_in_a_range():
    task = Task.parse("dense:m=1..400,n=48,k=264,dtype=bfloat16,bias=true")
    program = config(str(task), HOPPER, **TURNS).plan.unbound()
    for point in ({"m": 1}, {"m": 300}):
        assert complaint(program.at(point), random_problem(task.at(point).definition, 0)) is None


@emulated
def test_a_lone_box_is_decoded_in_two_pieces():
    """The emulator would not notice a step that writes the registers which the last step's product still reads."""
    candidate = config(INT8, HOPPER, "decoding_wgmma", tile_m=24, tile_k=64, stages=3)
    assert re.search(r"piece < 2;[^}]*wgmma_await_previous", kernel_of(candidate))
    assert emulated_failures([candidate]) == []


@pytest.mark.parametrize("stages", [3, 5, 6])
def test_no_step_divides_by_the_stages(stages):
    source = kernel_of(config("dense:m=512,n=512,k=4096,dtype=float16", H100, tile_n=64, stages=stages))
    assert "step" in source and not re.search(rf"[%/] {stages}\b", source)


@pytest.mark.parametrize(
    ("workload", "core", "knobs"),
    [
        (INT8, "decoding_wgmma", {"tile_m": 24, "tile_k": 128, "split_k": 3}),  # whose last split is shorter
        ("batch_matmul:b=4,m=256,n=256,k=64..1024/8,dtype=float16", "wgmma", {"tile_n": 64}),
        ("dense:m=1576,n=3072,k=768,dtype=float16,bias=true", "wgmma", TURNS | LENT | {"tile_m": 128, "tile_n": 192}),
    ],
)
def test_ptxas_neither_waits_for_each_product_nor_spills(workload, core, knobs):
    nvrtc = pytest.importorskip("autotune.runtime.nvrtc")
    source = kernel_of(config(workload, H100, core, **{"stages": 2} | knobs))
    log = nvrtc.compile_with_log(source, H100.architecture, "--ptxas-options=-v")[1]
    assert " 0 bytes spill stores" in log and not re.search(r"C75\d\d", log)


def test_an_experiment_may_be_rated_above_the_default():
    space = space_of("dense:m=1576,n=3072,k=768,dtype=float16,bias=true,act=gelu", H100, "dense.wgmma")
    default = space.default
    configs = wgmma.experiments(Setting(default.plan.stages[-1].problem, H100, None))
    best = min(
        filter(None, (space.adapt("dense.wgmma", each) for each in configs)), key=lambda c: c.plan.estimated_seconds
    )
    assert best.knobs["turns"] and best.plan.estimated_seconds < default.plan.estimated_seconds
    assert space.suggestions[0].key == best.key
    assert not default.knobs.get("turns") and not default.knobs.get("lend_registers")
