"""Knobs of the CPU core."""

import itertools
from collections.abc import Iterator

from autotune.codegen.contraction.cpu import CpuVectors
from autotune.codegen.contraction.packing import in_panels, with_border
from autotune.codegen.plan import Stage
from autotune.schedule.cores.common import VECTORS, Core, Setting, packing_stages
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem = setting.problem
    vector = knobs.choice("vector", VECTORS)
    vectors = knobs.choice("vectors", covering((1, 2, 3, 4, 5, 6), ceil_div(problem.n, vector)))
    heights = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16)
    rows = knobs.choice("rows", [rows for rows in heights if rows <= problem.m and (rows + 1) * vectors < 32])
    row_tiles = knobs.choice("row_tiles", covering((1, 2, 4, 8, 16, 32, 64, 128, 256), ceil_div(problem.m, rows)))
    pack_b = knobs.choice(
        "pack_b", (True,) if problem.b.tensor.is_constant else (True, False)
    )  # else each work-item does
    panels = ceil_div(problem.n, vector * vectors)
    column_tiles = knobs.choice("column_tiles", covering((1, 2, 4, 8), panels if pack_b else 1))
    unroll = knobs.choice("unroll", (1, 2, 4))
    band = ceil_div(problem.m, rows * row_tiles) if knobs.choice("order", ("across", "down")) == "down" else 1

    if knobs.choice("pack_a", (False, True) if len(problem.a.depth) == 1 and rows > 1 else (False,)):
        problem = in_panels(problem, "a", rows, "float32")
    elif problem.a.is_padded or problem.a.tensor.dtype != "float32":
        problem = with_border(problem, "float32")
    if pack_b:
        problem = in_panels(problem, "b", vector * vectors, "float32")
    core = CpuVectors(problem, rows, vectors, vector, row_tiles, column_tiles, unroll, band)
    return [*packing_stages(problem, setting.device), core]


def _suggest(setting: Setting) -> Iterator[Config]:
    lanes = setting.device.vector_lanes
    tiles = (
        ((6, 4), (4, 4), (7, 3), (8, 3), (7, 2), (8, 2), (8, 1)) if lanes >= 16 else ((6, 2), (4, 2), (4, 3), (8, 1))
    )
    for (rows, vectors), (row_tiles, pack_b) in itertools.product(
        tiles, ((2, True), (16, True), (16, False), (256, False))
    ):
        yield {
            "vector": lanes,
            "rows": rows,
            "vectors": vectors,
            "row_tiles": row_tiles,
            "unroll": 2,
            "order": "down",
            "pack_b": pack_b,
        }


CPU = Core("cpu", lambda setting: setting.device.is_cpu, _stages, _suggest)
