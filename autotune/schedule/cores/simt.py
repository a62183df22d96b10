"""Knobs of the SIMT core. `vector` is the width of its global loads, its accumulators and its stores."""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.gemm.packing import in_panels
from autotune.codegen.kernels.gemm.simt import Simt
from autotune.codegen.plan import Stage
from autotune.schedule.cores.common import VECTORS, Core, Setting, choose_band, choose_splits, with_splits
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, device = setting.problem, setting.device
    vector = knobs.choice("vector", VECTORS)
    tile_m = knobs.choice("tile_m", covering((8, 16, 32, 64, 96, 128, 256), problem.m))
    tile_n = knobs.choice("tile_n", covering([n for n in (8, 16, 32, 64, 96, 128, 256) if n >= vector], problem.n))
    thread_n = knobs.choice("thread_n", [n for n in (1, 2, 4, 8, 12, 16) if n % vector == 0 and tile_n % n == 0])
    across, least = tile_n // thread_n, min(32, device.max_threads, tile_m * tile_n // thread_n)
    heights = [m for m in (1, 2, 4, 8, 12, 16) if tile_m % m == 0 and m * thread_n <= 128]
    most = min(512, device.max_threads)
    thread_m = knobs.choice("thread_m", [m for m in heights if least <= tile_m // m * across <= most])
    tile_k = knobs.choice("tile_k", covering([k for k in (4, 8, 16, 32) if k * thread_m * thread_n <= 2048], problem.k))
    half_sums = knobs.choice("half_sums", (False, True) if setting.half_sums and vector > 1 else (False,))
    dtype = "float16" if half_sums else problem.accumulator
    splits = choose_splits(setting, knobs, setting.tiles(tile_m, tile_n), ceil_div(problem.k, tile_k))
    band = choose_band(setting, knobs, tile_m, tile_n)

    is_matrix = problem.a.is_stored and len(problem.a.k_axes) == 1
    if knobs.choice("pack_a", (False, True) if is_matrix and problem.n > 4 * tile_n else (False,)):
        problem = in_panels(problem, "a", tile_m, dtype)
    may_pack = not setting.stored and (problem.b.tensor.is_constant or problem.m > 4 * tile_m)
    if knobs.choice("pack_b", (False, True) if may_pack else (False,)):
        problem = in_panels(problem, "b", tile_n, dtype)
    could_copy = device.has_mma and dtype in (problem.a.tensor.dtype, problem.b.tensor.dtype)
    is_async = knobs.choice("loader", ("registers", "async") if could_copy else ("registers",)) == "async"
    stages = knobs.choice("stages", (2, 3, 4) if is_async else (1, 2) if problem.a.is_stored else (2,))
    shape = (tile_m, tile_n, tile_k, stages, is_async, splits, band, thread_m, thread_n, vector, half_sums)
    return with_splits(problem, splits, device, lambda part: Simt(part, *shape))


_TILES = ((128, 128, 16, 8), (128, 128, 8, 8), (128, 64, 8, 8), (64, 64, 8, 8), (64, 64, 8, 4), (32, 128, 8, 8))
_SMALL_TILES = ((32, 64, 4, 4), (32, 32, 4, 4), (16, 64, 4, 4), (16, 32, 2, 4), (16, 16, 2, 2))


def _suggest(setting: Setting) -> Iterator[Config]:
    for tile, split in itertools.product(_TILES + _SMALL_TILES, (1, 3, 8)):
        config: Config = dict(zip(("tile_m", "tile_n", "thread_m", "thread_n"), tile, strict=True))
        config = {**config, "vector": min(4, tile[3]), "split_k": split, "band": 4}
        is_large, b = tile[2] * tile[3] > 64, setting.problem.b
        yield {
            **config,
            "tile_k": 8 if is_large else 16,
            "stages": 1 if is_large else 2,
            "pack_b": b.tensor.is_constant,
        }
        yield {**config, "tile_k": 16, "loader": "async", "stages": 3, "pack_b": b.tensor.is_constant or b.run == 1}


SIMT = Core("simt", lambda setting: not setting.device.is_cpu, _stages, _suggest)
