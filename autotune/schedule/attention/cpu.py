"""Knobs of attention on a CPU."""

import itertools
import math
from collections.abc import Iterator

from autotune.codegen.kernels.attention.cpu import CpuPanel, CpuRows
from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.plan import Stage
from autotune.schedule.attention.common import (
    Core,
    choose_heads,
    choose_tiling,
    filling_splits,
    has_fixed_widths,
    with_merge,
)
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import highest, lowest

_FEW_QUERIES = 16


def _stages(problem: Attention, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    dividing = math.gcd(problem.depth.extent, problem.column.extent, device.vector_lanes)
    has_choice = dividing >= 4 and lowest(problem.query.extent) <= _FEW_QUERIES
    if knobs.choice("lanes", ("queries", "depth") if has_choice else ("queries",)) == "depth":
        return _rows(problem, device, knobs, dividing)
    vector = knobs.choice("vector", [lanes for lanes in (4, 8, 16) if lanes <= device.vector_lanes][-2:])
    heads = choose_heads(problem, knobs, vector)
    vectors = knobs.choice(
        "vectors", covering((1, 2, 3, 4, 5), ceil_div(highest(problem.query.extent) * heads, vector))
    )
    lines = knobs.choice("lines", [n for n in (2, 3, 4, 5, 6, 7, 8, 10, 12) if (n + 1) * vectors < 32])
    sizes = sorted({keys // lines * lines for keys in (24, 48, 64, 96, 128, 192, 256)})
    tile_kv, rows = knobs.choice("tile_kv", covering(sizes, problem.key.extent)), vectors * vector
    tiling = choose_tiling(problem, device, knobs, rows // heads, tile_kv, heads)
    shape = (rows, tile_kv, heads, tiling.splits, tiling.longest_first, vector, vectors)
    return with_merge(tiling, device, CpuPanel(problem, *shape, lines, knobs.choice("unroll", (1, 2, 4))))


def _rows(problem: Attention, device: DeviceInfo, knobs: Knobs, vector: int) -> list[Stage]:
    heads = choose_heads(problem, knobs, 8)
    queries = knobs.choice("queries", covering([n for n in (1, 2, 3, 4, 6, 8) if n * heads <= 8], problem.query.extent))
    vectors = knobs.choice("vectors", covering((1, 2, 4, 8), problem.column.extent // vector))
    tile_kv = knobs.choice("tile_kv", covering((16, 32, 64, 128), problem.key.extent))
    tiling = choose_tiling(problem, device, knobs, queries, tile_kv, heads)
    shape = (queries * heads, tile_kv, heads, tiling.splits, tiling.longest_first, vector, vectors)
    return with_merge(tiling, device, CpuRows(problem, *shape))


def _suggest(problem: Attention, device: DeviceInfo) -> Iterator[Config]:
    lanes = device.vector_lanes
    tiles = ((6, 4), (4, 4), (8, 3), (8, 2), (8, 1)) if lanes >= 16 else ((6, 2), (4, 3), (8, 1))
    for splits, heads in itertools.product(filling_splits(problem, device, 8), sorted({1, problem.group})):
        base: Config = {"split_kv": splits, "heads": heads}
        for (lines, vectors), tile_kv in itertools.product(tiles, (64, 96)):
            yield {**base, "vector": lanes, "lines": lines, "vectors": vectors, "tile_kv": tile_kv, "unroll": 2}
        for queries, vectors in itertools.product((1, 2, 4, 8), (2, 4, 8)):
            yield {**base, "lanes": "depth", "queries": queries, "vectors": vectors, "tile_kv": 64}


CPU = Core("cpu", lambda problem, device: device.is_cpu and has_fixed_widths(problem), _stages, _suggest)
