"""Knobs of the cross-thread reduction, for outputs with few rows."""

import itertools
from collections.abc import Iterator

from autotune.codegen.contraction.reduction import Reduction
from autotune.codegen.plan import Stage
from autotune.schedule.cores.common import VECTORS, Core, Setting, block_sizes, choose_splits, with_splits
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div

_MOST_ROWS = 64


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, device = setting.problem, setting.device
    vector = knobs.choice("vector", VECTORS)
    rows = knobs.choice("rows", covering((1, 2, 4, 8, 16), problem.m))
    columns = knobs.choice("columns", covering([n for n in (1, 2, 4, 8, 16) if n * rows <= 64], problem.n))
    tile_k, teams = 1, 1
    if not device.is_cpu:
        sizes = block_sizes(device, 512)
        shares = [count for count in (8, 16, 32, 64, 128, 256, 512) if count <= sizes[-1]]
        tile_k = knobs.choice("tile_k", covering(shares, ceil_div(problem.k, vector)))
        teams = knobs.choice("threads", [count for count in sizes if count >= tile_k]) // tile_k
    steps = ceil_div(problem.k, tile_k * vector)
    unroll = knobs.choice(
        "unroll", covering([n for n in (1, 2, 4, 8) if n == 1 or n * rows * columns * vector <= 1024], steps)
    )
    splits = choose_splits(setting, knobs, setting.tiles(rows, columns * teams), steps)
    shape = (rows, columns, tile_k, teams, vector, unroll, splits)
    return with_splits(problem, splits, device, lambda part: Reduction(part, *shape))


def _suggest(setting: Setting) -> Iterator[Config]:
    problem, device = setting.problem, setting.device
    vector = device.vector_lanes if device.is_cpu else min(problem.b.run, 16 // problem.b.size)
    for rows, columns, tile_k in itertools.product((4, 8), (1, 2, 4, 8), (32, 128, 256)):
        shape = {"rows": rows, "columns": columns, "tile_k": tile_k, "threads": max(128, tile_k)}
        yield {**shape, "vector": vector, "unroll": 8 // columns, "overlap": "start"}


SMALL_BATCH = Core("small_batch", lambda setting: setting.problem.m <= _MOST_ROWS, _stages, _suggest)
