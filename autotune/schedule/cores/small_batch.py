"""Knobs of the cross-thread reduction, for outputs with few rows."""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.gemm.small_batch import SmallBatch, run_of
from autotune.codegen.kernels.gemm.small_batch_mma import SmallBatchMma
from autotune.codegen.plan import Stage
from autotune.codegen.tiles.atoms import ROW_TEAM
from autotune.codegen.tiles.codes import Coded
from autotune.schedule.cores.common import VECTORS, Core, Setting, block_sizes, choose_splits, with_splits
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import lowest

_MOST_ROWS = 64


def _choose_prefetch(setting: Setting, knobs: Knobs, steps: int, splits: int) -> int:
    may_prefetch = setting.device.has_dependent_launch and setting.problem.b.tensor.is_constant
    return knobs.choice("prefetch", covering((0, 1, 2, 4, 8), ceil_div(steps, splits))) if may_prefetch else 0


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
    shape = (rows, columns, tile_k, teams, vector, unroll, splits, _choose_prefetch(setting, knobs, steps, splits))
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


def _mma_applies(setting: Setting) -> bool:
    """A thread's run of codes must have one pair of factors."""
    a, b = setting.problem.a, setting.problem.b
    if not (setting.device.has_mma and isinstance(b, Coded) and _applies(setting)):
        return False
    return b.suits_tensor_cores and a.dtype == b.dtype and (not b.factors or b.group % run_of(b, 0) == 0)


def _mma_stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, device, run = setting.problem, setting.device, run_of(setting.problem.b, 0)
    rows = knobs.choice("rows", covering((1, 2, 4, 8, 16, 32), problem.m))
    columns = knobs.choice("columns", covering([n for n in range(16, 129, 16) if n * rows <= 2048], problem.n))
    warps = [threads // 32 for threads in block_sizes(device, 1024)]
    along = knobs.choice("warps_k", covering(warps, ceil_div(problem.k, ROW_TEAM * run)))
    teams = knobs.choice("warps_n", covering([n for n in warps if n * along in warps], ceil_div(problem.n, columns)))
    steps = ceil_div(problem.k, ROW_TEAM * along * run)
    unroll = knobs.choice("unroll", covering([n for n in (1, 2, 4, 8) if n * columns <= 256], steps))
    splits = choose_splits(setting, knobs, setting.tiles(rows, columns * teams), steps)
    shape = (rows, columns, ROW_TEAM * along, teams, 8, unroll, splits, _choose_prefetch(setting, knobs, steps, splits))
    return with_splits(problem, splits, device, lambda part: SmallBatchMma(part, *shape))


def _mma_suggest(setting: Setting) -> Iterator[Config]:
    for rows, columns, warps in itertools.product((8, 16), (16, 32, 64), (4, 8, 16)):
        yield {"rows": rows, "columns": columns, "warps_k": warps, "unroll": 64 // columns, "overlap": "start"}


SMALL_BATCH_MMA = Core("small_batch_mma", _mma_applies, _mma_stages, _mma_suggest, reads_elements=True)
