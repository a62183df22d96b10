"""Knobs of the cross-thread reduction, for outputs with few rows."""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.gemm.small_batch import SmallBatch, run_of
from autotune.codegen.plan import Stage
from autotune.codegen.tiles.codes import Coded
from autotune.schedule.cores.common import VECTORS, Core, Setting, block_sizes, choose_splits, with_splits
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import lowest

_MOST_ROWS = 64


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, device = setting.problem, setting.device
    vector = knobs.choice("vector", (problem.b.run,) if isinstance(problem.b, Coded) else VECTORS)
    run = run_of(problem.b, vector)
    rows = knobs.choice("rows", covering((1, 2, 4, 8, 16), problem.m))
    columns = knobs.choice(
        "columns", covering([n for n in (1, 2, 4, 8, 16) if n * rows <= 64 and n >= problem.fold], problem.n)
    )
    tile_k, teams = 1, 1
    if not device.is_cpu:
        sizes = block_sizes(device, 512)
        shares = [count for count in (8, 16, 32, 64, 128, 256, 512) if count <= sizes[-1]]
        tile_k = knobs.choice("tile_k", covering(shares, ceil_div(problem.k, run)))
        teams = knobs.choice("threads", [count for count in sizes if count >= tile_k]) // tile_k
    steps = ceil_div(problem.k, tile_k * run)
    unroll = knobs.choice(
        "unroll", covering([n for n in (1, 2, 4, 8) if n == 1 or n * rows * columns * run <= 1024], steps)
    )
    splits = choose_splits(setting, knobs, setting.tiles(rows, columns * teams), steps)
    may_prefetch = device.has_dependent_launch and problem.b.tensor.is_constant
    prefetch = knobs.choice("prefetch", covering((0, 1, 2, 4, 8), ceil_div(steps, splits))) if may_prefetch else 0
    shape = (rows, columns, tile_k, teams, vector, unroll, splits, prefetch)
    return with_splits(problem, splits, device, lambda part: SmallBatch(part, *shape))


def _suggest(setting: Setting) -> Iterator[Config]:
    problem, device = setting.problem, setting.device
    vector = device.vector_lanes if device.is_cpu else min(problem.b.run, 16 // problem.b.size)
    for rows, columns, tile_k in itertools.product((4, 8), (1, 2, 4, 8), (32, 128, 256)):
        shape = {"rows": rows, "columns": columns, "tile_k": tile_k, "threads": max(128, tile_k)}
        yield {**shape, "vector": vector, "unroll": 8 // columns, "overlap": "start"}


def _applies(setting: Setting) -> bool:
    """On a CPU, a quantized weight has the one layout of the `cpu` core."""
    return lowest(setting.problem.m) <= _MOST_ROWS and not (setting.stored and setting.device.is_cpu)


SMALL_BATCH = Core("small_batch", _applies, _stages, _suggest, sums_rows=True, reads_elements=True)
