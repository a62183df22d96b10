"""Knobs of the wgmma core for a quantized weight. `tile_n` counts its lines, and `tile_m` the rows of x."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from autotune.codegen.kernels.gemm.wgmma_decoding import DecodingWgmma
from autotune.codegen.plan import Stage
from autotune.codegen.tiles import tma
from autotune.codegen.tiles.codes import Coded
from autotune.operators.quantization import bits_of
from autotune.schedule.cores import common
from autotune.schedule.cores.common import Core, Setting
from autotune.schedule.cores.wgmma import STAGES, WIDTHS, choose_preload, stores
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import lowest

_BOX_K = 64
_MOST_ROWS_BY_WARPS = 32


def _applies(setting: Setting) -> bool:
    a, b = setting.problem.a, setting.problem.b
    is_dense = len(a.k_axes) == len(a.axes) == 1 and bool(tma.operand_view(a))
    return setting.device.has_wgmma and isinstance(b, Coded) and b.suits_tensor_cores and is_dense


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, device = setting.problem, setting.device
    assert isinstance(problem.b, Coded)
    bits = bits_of(problem.b.code_type)
    lines = knobs.choice("tile_n", covering((64, 128), problem.n))
    groups = lines // knobs.choice("group_lines", covering((64, 128), lines))
    rows = knobs.choice("tile_m", covering([n for n in WIDTHS if n * lines // groups <= 64 * 256], problem.m))
    instruction = knobs.choice("instruction", ("wgmma", "mma") if rows <= _MOST_ROWS_BY_WARPS else ("wgmma",))
    # A step's words fill a line of 64 or 128 bytes.
    boxes = knobs.choice("tile_k", covering((512 // bits, 1024 // bits), problem.k)) // _BOX_K
    tiles, steps = setting.tiles(rows, lines), ceil_div(problem.k, boxes * _BOX_K)
    most = min(steps, 4 * device.compute_units // lowest(tiles))
    splits = knobs.choice("split_k", [1, *(n for n in (2, 3, 4, 6, 8) if rows % (8 * n) == 0 and n <= most)])
    may_share_x = splits == 1 and problem.n > lines and rows % 16 == 0
    multicast = knobs.choice("multicast", ("none", "a") if may_share_x else ("none",))
    persistent = knobs.choice("persistent", (False, True) if splits == 1 and tiles > device.compute_units else (False,))
    steps, fitting = ceil_div(steps, splits), device.shared_bytes // (boxes * (128 * rows + 8 * bits * lines))
    ring = knobs.choice("stages", [n for n in STAGES if min(2, steps) <= n <= min(fitting, steps * (1 + persistent))])
    core = DecodingWgmma(
        problem.swapped,
        tile_m=lines,
        tile_n=rows,
        swizzle=2 * _BOX_K,
        boxes=boxes,
        groups=groups,
        used_rows=lines // groups,
        stages=ring,
        splits=splits,
        pair_m=1 + (multicast == "a"),
        pair_n=1,
        persistent=persistent,
        tma_store=knobs.choice("store", stores(problem.swapped)) == "tma",
        prefetch=knobs.choice("prefetch", covering((0, 2, 4, 8, 16, 64), steps)),
        band=common.choose_band(replace(setting, problem=problem.swapped), knobs, lines, rows),
        preload=choose_preload(problem.swapped, knobs, ring),
        by_warps=instruction == "mma",
    )
    return [*common.packing_stages(problem, device), core]


def _suggest(setting: Setting) -> Iterator[Config]:
    for rows, lines, splits in itertools.product((16, 32, 64, 128, 256), (64, 128), (1, 2, 4)):
        for tile_k, kib in ((128, 200), (256, 80)):  # room for one block on a compute unit, or two
            config = {"tile_m": rows, "tile_n": lines, "tile_k": tile_k, "split_k": splits, "prefetch": 4, "band": 8}
            stages = int(kib * 1024 / tile_k / (2 * rows + lines))
            yield {**config, "instruction": "mma", "stages": stages, "overlap": "start"}


DECODING_WGMMA = Core("decoding_wgmma", _applies, _stages, _suggest)
