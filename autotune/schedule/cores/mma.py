"""Knobs of the two mma.sync cores."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from autotune.codegen.kernels.gemm.mma import DecodingMma, Mma, SplitMma
from autotune.codegen.plan import Stage
from autotune.codegen.tiles.codes import Coded
from autotune.schedule.cores import common
from autotune.schedule.cores.common import Core, Setting
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import highest

_TILES = (16, 32, 64, 96, 128, 256)
_NARROW = 256


def _stages(stage: type[Mma], setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, steps = setting.problem, (64, 128, 256)  # in bytes of a
    if not isinstance(problem.b, Coded):
        problem = common.choose_k_layout(problem, knobs, lambda _: True) if problem.a.is_stored else problem
    elif problem.b.suits_tensor_cores and (problem.a.run >= 8 or not problem.a.is_padded):
        # Otherwise the steps would be too long for a's narrow loads, and b is decoded on its way to shared memory.
        stage, steps = DecodingMma, (128, 256, 512)
    tile_m = knobs.choice("tile_m", covering(_TILES, problem.m))
    tile_n = knobs.choice("tile_n", covering(_TILES, problem.n))
    tile_k = knobs.choice("tile_k", covering([nbytes // problem.a.size for nbytes in steps], problem.k))
    warp_m = knobs.choice("warp_m", [m for m in (16, 32, 48, 64) if tile_m % m == 0 and tile_m // m <= 8])
    widths = [n for n in (16, 32, 48, 64) if tile_n % n == 0 and tile_m // warp_m * tile_n // n <= 16]
    warp_n = knobs.choice("warp_n", widths)
    run = min(side.run for side in (problem.a, problem.b) if side.is_stored)
    is_async = stage is DecodingMma or run * problem.a.size >= 4
    stages = knobs.choice("stages", (2, 3, 4, 5, 6) if is_async else (2,))
    splits = common.choose_splits(setting, knobs, setting.tiles(tile_m, tile_n), ceil_div(problem.k, tile_k))
    shape = (tile_m, tile_n, tile_k, stages, is_async, splits, common.choose_band(setting, knobs, tile_m, tile_n))
    return common.with_splits(problem, splits, setting.device, lambda part: stage(part, *shape, warp_m, warp_n))


_SMALL_SHAPES = ((128, 64, 64, 32), (64, 64, 32, 32), (32, 64, 16, 32), (16, 64, 16, 16))
_SHAPES = ((128, 128, 64, 64), (128, 128, 64, 32), *_SMALL_SHAPES)
_DECODING_SHAPES = ((64, 128, 64, 32), (64, 64, 64, 16), (32, 64, 32, 16), (16, 128, 16, 32), (16, 32, 16, 16))
_SPLIT_SHAPES = ((128, 128, 64, 32), (64, 128, 32, 64), *_SMALL_SHAPES)  # each sum takes two registers


def _suggest(shapes: Sequence[tuple[int, ...]], setting: Setting) -> Iterator[Config]:
    # OpenCL allows 48 KB of shared memory, which the deeper pipelines do not fit.
    pipelines: Sequence[tuple[int, int]]
    pipelines = ((128, 3),) if setting.device.kind == "cuda" else ((128, 3), (64, 3), (64, 2))
    layouts = common.k_layouts(setting.problem)
    if isinstance(setting.problem.b, Coded):  # a warp takes all the rows, so that no code is decoded twice
        shapes, pipelines = (*_DECODING_SHAPES, *shapes), ((256, 4), (512, 3), (128, 4), (128, 2))
    for shape, (nbytes, stages), split, layout in itertools.product(shapes, pipelines, (1, 4), layouts):
        config = dict(zip(("tile_m", "tile_n", "warp_m", "warp_n"), shape, strict=True))
        config |= {"tile_k": nbytes // setting.problem.a.size, "stages": stages, "split_k": split}
        yield {**config, "depth_layout": layout}


def _applies(setting: Setting) -> bool:
    """A row's sums meet by shuffles, which OpenCL lacks."""
    can_sum = setting.device.kind == "cuda" or not setting.problem.row_sums
    return setting.device.has_mma and setting.suits_tensor_cores and can_sum


def _split_applies(setting: Setting) -> bool:
    """Beside wgmma it serves narrow products, where `split_tf32` takes longer to store the parts than to use them."""
    is_narrow = min(highest(setting.problem.m), highest(setting.problem.n)) <= _NARROW
    return setting.suits_split_operands(8) and (is_narrow or not setting.device.has_wgmma)


MMA = Core("mma", _applies, partial(_stages, Mma), partial(_suggest, _SHAPES), sums_rows=True)
SPLIT_MMA = Core("split_mma", _split_applies, partial(_stages, SplitMma), partial(_suggest, _SPLIT_SHAPES))
