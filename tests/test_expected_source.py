"""A few short kernels as files, so that a change to what is generated shows in review.

After an intended change, run `python tests/test_expected_source.py`.
"""

from dataclasses import replace
from pathlib import Path

import pytest
from helpers import H100, NVIDIA_OPENCL, space_of

FOLDER = Path(__file__).parent / "expected"
GPU = replace(NVIDIA_OPENCL, capability=0)
CPU = replace(GPU, is_cpu=True, vector_lanes=8, compute_units=2)
HALF = "dense:m=128,n=64,k=256,dtype=float16,bias=true,act=relu"
TILES = {"tile_m": 64, "tile_n": 32, "stages": 3}
KERNELS = {
    "wgmma.cu": (HALF, H100, "dense.wgmma", TILES),
    "mma.cu": (HALF, H100, "dense.mma", TILES | {"warp_m": 32, "warp_n": 32}),
    "small_batch.cu": ("dense:m=1,n=64,k=256", H100, "dense.small_batch", {"vector": 4, "tile_k": 64}),
    "rows.cu": ("net.reduce:shape=8x256,axes=1,kind=softmax", H100, "sketch.rows", {"vector": 4, "team": 64}),
    "simt.cl": ("dense:m=30,n=32,k=16", GPU, "dense.simt", {"vector": 2, "tile_m": 16, "tile_n": 16, "thread_n": 2}),
    "cpu.cl": ("dense:m=8,n=16,k=32,weight=constant", CPU, "dense.cpu", {"vector": 8, "vectors": 2, "rows": 4}),
}


def generated(name):
    workload, device, schedule, knobs = KERNELS[name]
    return "\n".join(each.source for each in space_of(workload, device).restore(schedule, knobs).plan.program().run)


@pytest.mark.parametrize("name", KERNELS)
def test_the_source_is_as_expected(name):
    assert generated(name) == (FOLDER / name).read_text()


if __name__ == "__main__":
    for each in KERNELS:
        (FOLDER / each).write_text(generated(each))
