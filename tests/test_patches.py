"""The geometry of patches, which needs no GPU to check."""

import itertools

import pytest
from helpers import H100, PRODUCTS, random_configs, space_of

from autotune.codegen.kernels.gemm.patches import SIDE, SQUARE, patches_of, pixel_of
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.lowering import lower_index, spread
from autotune.spec.index import as_index


def problem_of(workload):
    return Contraction.of(space_of(f"{workload},dtype=float16", H100).task.definition.output)


@pytest.mark.parametrize("workload", [PRODUCTS[i] for i in (6, 7, 8, 9, 10, 12)])
def test_squares_cover_each_pixel_once_and_taps_find_their_input(workload):
    problem = problem_of(workload)
    patches, axes, taps = patches_of(problem), problem.a.axes, problem.a.k_axes[:-1]
    pixels = [pixel_of(as_index(row), axes) for row in range(patches.rows)]
    inside = [own for own in pixels if all(own[axis].constant < axis.extent for axis in axes)]
    assert len({tuple(own.values()) for own in inside}) == len(inside) == problem.m

    def read_at(row, tap):
        point = pixels[row] | spread(as_index(tap), taps)
        return [lower_index(index, point).constant for index in problem.a.access.indices[1:3]]

    last, (top, left) = patches.rows - SQUARE, read_at(patches.rows - SQUARE, 0)
    for row, tap in itertools.product(range(SQUARE), range(problem.taps)):
        place = patches.first_pixel(as_index(tap)).constant + row // SIDE * patches.line_step + row % SIDE
        assert place < patches.pixels
        assert [top + place // patches.width, left + place % patches.width] == read_at(last + row, tap)


@pytest.mark.parametrize("window", ["kernel=1", "kernel=3,stride=2", "kernel=3,dilation=12,pad=12"])
def test_no_patches_where_they_save_nothing_or_skip_pixels(window):
    assert patches_of(problem_of(f"conv2d:n=2,h=32,w=32,ci=64,co=64,{window}")) is None


def test_a_patch_is_replaced_only_after_its_last_step_is_released():
    layer = "conv2d:n=8,h=56,w=56,ci=256,co=64,kernel=3,pad=1,dtype=float16"
    stages = [c.plan.stages[-1] for c in random_configs(layer, H100, "wgmma", 40, patches=True, persistent=True)]
    assert stages
    for s in stages:
        replaced_at, last_use = s.patch_stages * s.steps_per_patch, s.steps_per_patch - 1
        assert last_use <= replaced_at - s.stages
