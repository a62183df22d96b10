"""Knobs of the mma.sync core."""

import itertools
from collections.abc import Iterator

from autotune.codegen.contraction.mma import Mma
from autotune.codegen.plan import Stage
from autotune.schedule.cores import common
from autotune.schedule.cores.common import Core, Setting
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div

_TILES = (16, 32, 64, 96, 128, 256)


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem = common.choose_depth_layout(setting.problem, knobs, lambda _: True)
    tile_m = knobs.choice("tile_m", covering(_TILES, problem.m))
    tile_n = knobs.choice("tile_n", covering(_TILES, problem.n))
    tile_k = knobs.choice("tile_k", covering([nbytes // problem.a.size for nbytes in (64, 128, 256)], problem.k))
    warp_m = knobs.choice("warp_m", [m for m in (16, 32, 48, 64) if tile_m % m == 0 and tile_m // m <= 8])
    widths = [n for n in (16, 32, 48, 64) if tile_n % n == 0 and tile_m // warp_m * tile_n // n <= 16]
    warp_n = knobs.choice("warp_n", widths)
    is_async = min(problem.a.run, problem.b.run) * problem.a.size >= 4
    stages = knobs.choice("stages", (2, 3, 4, 5, 6) if is_async else (2,))
    splits = common.choose_splits(setting, knobs, setting.tiles(tile_m, tile_n), ceil_div(problem.k, tile_k))
    shape = (tile_m, tile_n, tile_k, stages, is_async, splits, common.choose_band(setting, knobs, tile_m, tile_n))
    return common.with_splits(problem, splits, setting.device, lambda part: Mma(part, *shape, warp_m, warp_n))


def _suggest(setting: Setting) -> Iterator[Config]:
    tiles = (
        (128, 128, 64, 64),
        (128, 128, 64, 32),
        (128, 64, 64, 32),
        (64, 64, 32, 32),
        (32, 64, 16, 32),
        (16, 64, 16, 16),
    )
    for tile, split, layout in itertools.product(tiles, (1, 4), common.depth_layouts(setting.problem)):
        config = dict(zip(("tile_m", "tile_n", "warp_m", "warp_n"), tile, strict=True))
        yield {**config, "tile_k": 128 // setting.problem.a.size, "stages": 3, "split_k": split, "depth_layout": layout}


MMA = Core("mma", lambda setting: setting.device.has_mma and setting.suits_tensor_cores, _stages, _suggest)
