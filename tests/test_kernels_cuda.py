"""Every kind of CUDA kernel compiles anywhere; on a GPU, seeded random configs are checked too."""

import itertools
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    COPIES,
    DEPTHWISE,
    H100,
    PRODUCTS,
    TRANSPOSED,
    WINOGRAD,
    failures,
    normal,
    numpy_dense,
    random_configs,
    record_of,
    space_of,
)
from joins import BOTTLENECK, SEPARABLE, SHORTCUT, STEM

import autotune
from autotune.logs.files import write_log
from autotune.runtime.targets import describe, resolve
from autotune.spec.errors import DeviceError

nvrtc = pytest.importorskip("autotune.runtime.nvrtc")

TENSOR_CORE_TYPES = ("dtype=float16", "dtype=bfloat16", "precision=tf32")
ALL_TYPES = ("dtype=float32", "dtype=float16", "dtype=bfloat16")
HALF = "dtype=float16,precision=half"
CONV = "conv2d:n=8,h=30,w=27,ci=96,co=320,kernel=3,pad=1,bias=true,residual=add,post=relu"
DENSE = "dense:m=1500,n=2056,k=520,bias=true,act=silu"

# Each is (workload, schedule, fixed knobs, an instruction or a call that shows the part is there).
KINDS = [
    (f"{DENSE},dtype=float16", "wgmma", {"persistent": True, "store": "tma"}, "bulk_group"),
    (f"{DENSE},dtype=bfloat16", "wgmma", {"multicast": "b"}, "multicast::cluster"),
    (f"{DENSE},precision=tf32", "wgmma", {"store": "direct"}, "f32.tf32.tf32"),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"multicast": "a", "persistent": True}, "im2col"),
    (f"{PRODUCTS[6]},precision=tf32", "conv2d_nhwc.wgmma", {"multicast": "a", "tile_m": 64}, "im2col"),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"split_k": 2}, "ld.shared::cluster"),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"split_k": 2, "store": "direct"}, "await_value(&"),
    (f"{PRODUCTS[11]},dtype=float16", "conv2d_nhwc.wgmma", {"depth_layout": "folded"}, "map_out_a_aligned"),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"spread_rows": True, "store": "tma"}, "im2col"),
    (f"{DENSE},dtype=float16", "wgmma", {"spread_rows": True, "store": "direct"}, "wgmma"),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"patches": True, "persistent": True}, "tma_load_4d(&x_map"),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"patches": True, "split_k": 3}, "tma_load_4d(&x_map"),
    (f"{CONV},dtype=float16", "conv2d_nhwc.wgmma", {"keep_weights": True}, "tma_load_4d(&x_map"),
    (f"{TRANSPOSED[1]},dtype=float16", "conv2d_transpose_phases.wgmma", {"store": "wide", "patches": False}, "im2col"),
    (DENSE, "split_tf32", {"persistent": True, "tile_m": 128, "tile_n": 128}, "nearest_tf32"),
    (CONV, "split_tf32", {"split_k": 2}, "totals"),
    (f"{DENSE},dtype=float16", "mma", {}, "m16n8k16"),
    (f"{CONV},dtype=bfloat16", "conv2d_nhwc.mma", {}, "cp.async.cg"),
    (f"{PRODUCTS[0]},precision=tf32", "mma", {"split_k": 2}, "m16n8k8"),
    (DENSE, "simt", {"loader": "async"}, "cp.async"),
    (f"{CONV},dtype=bfloat16", "conv2d_nhwc.simt", {"loader": "registers"}, "contraction_simt"),
    (f"{DENSE},{HALF}", "simt", {"half_sums": True}, "fma.rn.f16x2"),
    (f"{PRODUCTS[2]},dtype=float16", "small_batch", {}, "__shfl_xor_sync"),
    (CONV, "conv2d_winograd.simt", {"tile": 4}, "map_x_transformed"),
    (f"{CONV},dtype=float16", "conv2d_winograd.wgmma", {}, "wgmma.mma_async"),
    (f"{DEPTHWISE[0]},{HALF}", "conv2d_depthwise", {"half_sums": True}, "fma.rn.f16x2"),
    (f"{DEPTHWISE[3]},dtype=float16", "conv2d_depthwise", {}, "map_w_turned"),
    (f"{SEPARABLE},dtype=float16", "conv2d_separable.mma", {}, "w_turned"),
    (BOTTLENECK, "conv2d_bottleneck", {"store": "tma"}, "contraction_chained_wgmma"),
    (SHORTCUT, "conv2d_sum", {"preload": 2}, "side_w_map"),
    (f"net.stem:{STEM}", "stem_gathered.wgmma", {}, "contraction_gathering_wgmma"),
    *((workload, "contiguous", {}, "map_out") for workload in COPIES),
]
OLDER = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10}


def device_or_skip(target):
    try:
        return describe(resolve(target))
    except DeviceError as error:
        pytest.skip(str(error))


def compile_logs(candidate):
    try:
        nvrtc.version()
    except DeviceError as error:
        pytest.skip(str(error))
    architecture = candidate.plan.device.architecture
    launches = candidate.plan.program().launches
    return "".join(nvrtc.compile_with_log(each.source, architecture, "--ptxas-options=-v")[1] for each in launches)


@pytest.mark.parametrize(("workload", "pattern", "fixed", "mark"), KINDS)
def test_each_kind_compiles_for_hopper(workload, pattern, fixed, mark):
    [candidate] = random_configs(workload, H100, pattern, 1, **fixed)
    assert mark in "".join(launch.source for launch in candidate.plan.program().launches)
    assert "serialized" not in compile_logs(candidate)  # ptxas's word for wgmma that it could not pipeline


@pytest.mark.parametrize("capability", OLDER)
@pytest.mark.parametrize("workload", [f"{DENSE},dtype=float16", f"{CONV},dtype=bfloat16", f"{CONV},precision=tf32"])
def test_older_cards_get_a_default_that_compiles(capability, workload):
    default = space_of(workload, replace(H100, capability=capability, shared_bytes=OLDER[capability])).default
    assert default.schedule.name.endswith("mma" if capability >= 80 else "simt")
    assert not any(launch.dependent for launch in default.plan.program().launches)
    assert "Used" in compile_logs(default)


@pytest.mark.parametrize(("capability", "core"), [(75, "simt"), (80, "split_mma"), (86, "simt"), (89, "simt")])
def test_float32_is_split_only_where_tf32_is_fast_enough(capability, core):
    default = space_of(DENSE, replace(H100, capability=capability, shared_bytes=OLDER[capability])).default
    assert default.schedule.name == f"dense.{core}"
    assert "Used" in compile_logs(default)


@pytest.mark.parametrize("workload", ["dense:m=4096,n=4096,k=4096,dtype=float16", "dense:m=2048,n=2048,k=2048"])
def test_large_defaults_do_not_spill(workload):
    assert re.findall(r"(\d+) bytes spill stores", compile_logs(space_of(workload, H100).default))[-1] == "0"


@autotune.workload
def flipped(c: int):
    x, w = autotune.tensor("x", (2, 18, 18, c), "float16"), autotune.tensor("w", (c, 3, 3, c), "float16")
    r, s, k = autotune.axis(3), autotune.axis(3), autotune.axis(c)
    return autotune.compute(
        (2, 16, 16, c), lambda b, i, j, o: autotune.sum(x[b, i + 2 - r, j + 2 - s, k] * w[o, r, s, k], r, s, k)
    )


def test_flipped_taps_are_not_left_to_tma():
    """It takes a tap's offset as an unsigned number."""
    candidates = random_configs(flipped(64), H100, "wgmma", 8)
    assert candidates
    assert not any("im2col" in each.plan.program().run[-1].source for each in candidates)


def test_offsets_past_two_billion_are_64_bit():
    for workload in ("dense:m=70000,n=8,k=40000", "contiguous:shape=50000x50000,perm=1x0,dtype=uint8"):
        default = space_of(workload, H100).default
        assert "(long long)" in default.plan.program().run[-1].source
        assert "Used" in compile_logs(default)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "pattern", "workloads", "types", "count"),
    [
        ("cuda", "wgmma", PRODUCTS, TENSOR_CORE_TYPES, 3),
        ("cuda", "split_tf32", PRODUCTS, ("dtype=float32",), 3),
        ("cuda", "mma", PRODUCTS, TENSOR_CORE_TYPES, 1),
        ("cuda", "simt", PRODUCTS, (*ALL_TYPES, HALF), 1),
        ("cuda", "small_batch", PRODUCTS, ALL_TYPES, 1),
        ("cuda", "conv2d_winograd", WINOGRAD, (*ALL_TYPES, "precision=tf32"), 1),
        ("cuda", "conv2d_depthwise", DEPTHWISE, (*ALL_TYPES, HALF), 2),
        ("cuda", "contiguous", COPIES, ("",), 4),
        ("opencl:gpu", "mma", PRODUCTS, TENSOR_CORE_TYPES, 1),
        ("opencl:gpu", "split_mma", PRODUCTS, ("dtype=float32",), 3),
        ("opencl:gpu", None, PRODUCTS + WINOGRAD[:2] + DEPTHWISE, ALL_TYPES, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_random_configs_are_right(target, pattern, workloads, types, count):
    device = device_or_skip(target)
    combinations = itertools.product(workloads, types)
    candidates = [each for w, kind in combinations for each in random_configs(f"{w},{kind}", device, pattern, count)]
    if not candidates:
        pytest.skip(f"{device.name} has no {pattern} core")
    assert failures(candidates, target) == []


@pytest.mark.gpu
def test_each_kind_is_right():
    device = describe(resolve("cuda"))
    candidates = [c for workload, name, fixed, _ in KINDS for c in random_configs(workload, device, name, 4, **fixed)]
    assert failures(candidates, "cuda") == []


@pytest.mark.gpu
def test_split_mma_is_right_through_cuda():
    """Hopper has another core for it, but can run an A100's kernels."""
    device = describe(resolve("cuda"))
    if not device.has_mma:
        pytest.skip("needs sm_80")
    candidates = [c for w in PRODUCTS for c in random_configs(w, replace(device, capability=80), "split_mma", 4)]
    assert failures(candidates, "cuda") == []


@pytest.mark.gpu
def test_patches_are_right_for_every_window():
    device = describe(resolve("cuda"))
    if not device.has_wgmma:
        pytest.skip("needs Hopper")
    cases = itertools.product(PRODUCTS[6:], ("dtype=float16", "precision=tf32"))
    candidates = [c for w, kind in cases for c in random_configs(f"{w},{kind}", device, "wgmma", 4, patches=True)]
    assert failures(candidates, "cuda") == []


@pytest.mark.gpu
def test_flipped_taps_are_right():
    assert failures(random_configs(flipped(64), describe(resolve("cuda")), None, 24), "cuda") == []


@pytest.mark.gpu
def test_multicast_pairs_survive_crowded_compute_units():
    """Many small blocks come and go, so a message to a partner that has exited would fault."""
    device = describe(resolve("cuda"))
    stem = "conv2d:n=8,h=224,w=224,ci=3,co=64,kernel=7,stride=2,pad=3,dtype=float16,weight=constant,bias=true"
    fixed = {"depth_layout": "folded", "swizzle": 64, "boxes": 1, "tile_m": 64, "tile_n": 64, "multicast": "b"}
    if not device.has_wgmma:
        pytest.skip("needs Hopper")
    assert failures(random_configs(stem, device, "wgmma", 12, **fixed) * 5, "cuda") == []


@pytest.mark.gpu
def test_a_split_waits_for_its_reads_where_it_stores_nothing():
    """Two blocks of the last tiles lie wholly beyond the output, and must not let their partners exit early."""
    device = describe(resolve("cuda"))
    layer = "conv2d:n=8,h=32,w=32,ci=80,co=200,kernel=1,dtype=float16,weight=constant,bias=true,act=hardswish"
    fixed = {"swizzle": 32, "tile_m": 256, "group_rows": 128, "tile_n": 96, "split_k": 3, "store": "direct"}
    if not device.has_wgmma:
        pytest.skip("needs Hopper")
    assert failures(random_configs(layer, device, "wgmma", 6, **fixed) * 10, "cuda") == []


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not installed")
def test_memcheck_is_clean():
    script = Path(__file__).with_name("run_under_sanitizer.py")
    command = [
        "compute-sanitizer",
        "--tool",
        "memcheck",
        "--padding",
        "256",
        "--report-api-errors",
        "no",
        sys.executable,
        script,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"^\d+ right\n=+ ERROR SUMMARY: 0 errors$", done.stdout, re.MULTILINE), (
        done.stdout[:3000] + done.stderr[-2000:]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "split"), [("cuda", "split_tf32"), ("opencl:gpu", "split_mma")])
def test_a_split_is_as_accurate_as_float32_and_keeps_infinities(tmp_path, target, split):
    """Terms of one sign are the hard case: there a sum that is cut short drifts."""
    workload, device = "dense:m=64,n=64,k=16384", device_or_skip(target)
    if not space_of(workload, device, split).schedules:
        pytest.skip(f"{device.name} has no {split} core")
    x, w = np.abs(normal(64, 16384)), np.abs(normal(64, 16384, seed=1))
    write_log(tmp_path / "a.log", [record_of(workload, space_of(workload, device, split, split_k=1).default)])
    with autotune.apply_best(tmp_path / "a.log", strict=True):
        kernel = autotune.build(workload, target)
    one_by_one = np.zeros((64, 64), np.float32)
    for left, right in zip(x.T, w.T, strict=True):
        one_by_one += np.outer(left, right)
    ours, plain = (np.abs(y / numpy_dense(x, w) - 1).max() for y in (kernel(x, w), one_by_one))
    print(f"{split}: {ours:.2g}, float32 one by one: {plain:.2g}")
    assert ours <= plain
    x[0, 5], x[1, 6], x[2, 7], w[3, 5] = np.inf, -np.inf, np.nan, 1
    got, want = kernel(x, w), numpy_dense(x, w)
    np.testing.assert_allclose(got, want, rtol=5e-5)
