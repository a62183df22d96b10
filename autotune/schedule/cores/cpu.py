"""Knobs of the CPU core."""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.gemm.cpu import CpuVectors
from autotune.codegen.kernels.gemm.packing import in_panels, with_border
from autotune.codegen.kernels.gemm.quantized import in_code_panels
from autotune.codegen.plan import Stage
from autotune.codegen.tiles.codes import per_word
from autotune.schedule.cores.common import VECTORS, Core, Setting, packing_stages
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, stored = setting.problem, setting.stored
    vector = knobs.choice("vector", VECTORS)
    vectors = knobs.choice("vectors", covering((1, 2, 3, 4, 5, 6), ceil_div(problem.n, vector)))
    heights = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16)
    rows = knobs.choice("rows", [rows for rows in heights if rows <= problem.m and (rows + 1) * vectors < 32])
    row_tiles = knobs.choice("row_tiles", covering((1, 2, 4, 8, 16, 32, 64, 128, 256), ceil_div(problem.m, rows)))
    is_free = rows * row_tiles > 2 if stored else not problem.b.tensor.is_constant
    pack_b = knobs.choice("pack_b", (True, False) if is_free else (True,))  # else each work-item does, or decodes
    panels = ceil_div(problem.n, vector * vectors)
    # Each share of the columns computes such an operand anew.
    shares = covering((1, 2, 4, 8), panels if pack_b else 1)
    widths = shares if problem.a.is_stored else list(dict.fromkeys(ceil_div(panels, share) for share in shares))
    column_tiles = knobs.choice("column_tiles", widths)
    unroll = per_word(stored.dtype) if stored else knobs.choice("unroll", (1, 2, 4))
    band = ceil_div(problem.m, rows * row_tiles) if knobs.choice("order", ("across", "down")) == "down" else 1

    problem = in_code_panels(problem, stored, vector) if stored else problem
    is_matrix = problem.a.is_stored and len(problem.a.k_axes) == 1
    if knobs.choice("pack_a", (False, True) if is_matrix and rows > 1 else (False,)):
        problem = in_panels(problem, "a", rows, "float32")
    elif problem.a.is_stored and (problem.a.is_padded or problem.a.tensor.dtype != "float32"):
        problem = with_border(problem, "float32")
    if pack_b and not stored:
        problem = in_panels(problem, "b", vector * vectors, "float32")
    core = CpuVectors(
        problem, rows, vectors, vector, row_tiles, column_tiles, unroll, band, bool(stored) and not pack_b
    )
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
