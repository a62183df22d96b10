"""Knobs of the wgmma core."""

import itertools
from collections.abc import Iterator

from autotune.codegen.contraction import tma
from autotune.codegen.contraction.problem import Contraction
from autotune.codegen.contraction.wgmma import Wgmma
from autotune.codegen.plan import Stage
from autotune.codegen.profile import register_limit
from autotune.schedule.cores import common
from autotune.schedule.cores.common import Core, Setting
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.integers import ceil_div

_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_STAGES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)


def _has_views(problem: Contraction) -> bool:
    return bool(tma.operand_view(problem, problem.a) and tma.operand_view(problem, problem.b))


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    problem, device = common.choose_depth_layout(setting.problem, knobs, _has_views), setting.device
    inner_bytes = problem.a.depth[-1].extent * problem.a.size
    swizzle = knobs.choice("swizzle", covering((32, 64, 128), inner_bytes) if inner_bytes % 128 else (128,))
    total_boxes = ceil_div(inner_bytes, swizzle) * problem.k // problem.a.depth[-1].extent
    boxes = knobs.choice("boxes", [count for count in (1, 2, 3, 4) if total_boxes % count == 0])
    steps = total_boxes // boxes

    tile_m = knobs.choice("tile_m", covering((64, 128, 192, 256), problem.m))
    groups = tile_m // knobs.choice("group_rows", (64, 128) if tile_m % 128 == 0 else (64,))
    room = (register_limit(groups * 128 + 32) - 34) * 128 * groups // tile_m
    tile_n = knobs.choice("tile_n", covering([width for width in _WIDTHS if width <= room], problem.n))
    tiles = setting.tiles(tile_m, tile_n)

    counts = [
        n for n in (2, 3, 4, 6, 8) if tile_n % (8 * n) == 0 and n <= steps and tiles * n <= 3 * device.compute_units
    ]
    splits = knobs.choice("split_k", [1, *counts])
    shareable = {"none": True, "a": problem.n > tile_n, "b": problem.m > tile_m and tile_n % 16 == 0}
    multicast = knobs.choice("multicast", [name for name, ok in shareable.items() if ok] if splits == 1 else ["none"])
    persistent = knobs.choice("persistent", (False, True) if splits == 1 and tiles > device.compute_units else (False,))

    steps = ceil_div(steps, splits)
    fitting = device.shared_bytes // (boxes * swizzle * (min(tile_m, problem.m) + tile_n))
    stages = knobs.choice(
        "stages", [n for n in _STAGES if min(2, steps) <= n <= min(fitting, steps * (1 + 3 * persistent))]
    )
    tma_store = knobs.choice("store", ("tma", "direct") if tma.output_view(problem) else ("direct",)) == "tma"
    prefetch = knobs.choice("prefetch", covering((0, 2, 4, 8, 16, 64), steps))
    core = Wgmma(
        problem,
        tile_m=tile_m,
        tile_n=tile_n,
        swizzle=swizzle,
        boxes=boxes,
        groups=groups,
        stages=stages,
        splits=splits,
        pair_m=2 if multicast == "b" else 1,
        pair_n=2 if multicast == "a" else 1,
        persistent=persistent,
        tma_store=tma_store,
        prefetch=prefetch,
        band=common.choose_band(setting, knobs, tile_m, tile_n),
    )
    return [*common.packing_stages(problem, device), core]


def _suggest(setting: Setting) -> Iterator[Config]:
    tiles = ((64, 32), (64, 64), (64, 128), (128, 32), (128, 64), (192, 64), (128, 128), (128, 192), (128, 256))
    for (tile_m, tile_n), layout in itertools.product(tiles, common.depth_layouts(setting.problem)):
        boxes = 2 if tile_m + tile_n <= 128 else 1
        base: Config = {"tile_m": tile_m, "tile_n": tile_n, "swizzle": 128, "boxes": boxes, "depth_layout": layout}
        base = {**base, "group_rows": 128 if tile_n <= 64 else 64, "band": 8, "prefetch": 2, "overlap": "end"}
        stage_kib = boxes * (min(tile_m, setting.problem.m) + tile_n) / 8
        for multicast in ("none", "a", "b"):
            for kib in (80, 200):  # room for two blocks on a compute unit, or one
                yield {**base, "multicast": multicast, "stages": int(kib / stage_kib)}
            yield {**base, "multicast": multicast, "stages": int(160 / stage_kib), "persistent": True}
        yield from ({**base, "split_k": split, "stages": int(200 / stage_kib)} for split in (2, 4, 8))


WGMMA = Core("wgmma", lambda setting: setting.device.has_wgmma and setting.suits_tensor_cores, _stages, _suggest)
