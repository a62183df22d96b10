"""Knobs of the wgmma core."""

import itertools
from collections.abc import Iterator

from autotune.codegen.contraction import tma
from autotune.codegen.contraction.patches import SQUARE, extents_of, patches_of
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


def has_views(problem: Contraction) -> bool:
    return bool(tma.operand_view(problem, problem.a) and tma.operand_view(problem, problem.b))


def _fewest_rows(setting: Setting, rows: int, groups: int, width: int, pair_m: int, pair_n: int, splits: int) -> int:
    """For a group, such that no compute unit gets more tiles than it would with all `rows`."""

    def tiles_per_unit(used: int) -> int:
        blocks = setting.tiles(used * groups * pair_m, width) * pair_m * pair_n * splits
        return ceil_div(blocks, setting.device.compute_units)

    fewer = (used for used in range(rows // 2 + 8, rows, 8) if used * groups % (8 * pair_n) == 0)
    useful = (
        used for used in fewer if used * groups < setting.problem.m and tiles_per_unit(used) == tiles_per_unit(rows)
    )
    return next(useful, rows)


def stages(setting: Setting, knobs: Knobs, chain_bytes: int = 0) -> list[Stage]:
    """With `chain_bytes`, tensor cores sum about that much depth at a time, which takes twice the registers."""
    problem, device = common.choose_depth_layout(setting.problem, knobs, has_views), setting.device
    if (patches := patches_of(problem)) and not knobs.choice("patches", (False, True)):
        patches = None
    extents, taps = extents_of(problem, patches), problem.taps
    inner_bytes = problem.channels * problem.a.size
    swizzle = knobs.choice("swizzle", covering((32, 64, 128), inner_bytes) if inner_bytes % 128 else (128,))
    total_boxes = ceil_div(inner_bytes, swizzle) * taps
    divided, most = (taps, 9) if patches else (total_boxes, 4)
    boxes = knobs.choice("boxes", [count for count in range(1, most + 1) if divided % count == 0])
    steps = total_boxes // boxes

    tile_m = knobs.choice("tile_m", covering((64, 128, 192, 256), extents.m))
    groups = tile_m // knobs.choice("group_rows", (64, 128) if tile_m % 128 == 0 else (64,))
    room = (register_limit(groups * 128 + 32) - 34) * 128 * groups // tile_m // (2 if chain_bytes else 1)
    tile_n = knobs.choice("tile_n", covering([width for width in _WIDTHS if width <= room], problem.n))
    tiles = extents.tiles(tile_m, tile_n)

    counts = [
        n for n in (2, 3, 4, 6, 8) if tile_n % (8 * n) == 0 and n <= steps and tiles * n <= 3 * device.compute_units
    ]
    splits = knobs.choice("split_k", [1, *(n for n in counts if not patches or total_boxes // taps % n == 0)])
    shareable = {"none": True, "a": problem.n > tile_n and not patches, "b": extents.m > tile_m and tile_n % 16 == 0}
    multicast = knobs.choice("multicast", [name for name, ok in shareable.items() if ok] if splits == 1 else ["none"])
    persistent = knobs.choice("persistent", (False, True) if splits == 1 and tiles > device.compute_units else (False,))
    may_keep_b = patches and persistent and multicast == "none" and problem.batch == 1
    b_bytes = total_boxes * swizzle * tile_n
    keeps_b = bool(may_keep_b) and b_bytes < device.shared_bytes and knobs.choice("keep_weights", (False, True))

    pair_m, pair_n = 1 + (multicast == "b"), 1 + (multicast == "a")
    used_rows = tile_m // groups
    fewest = used_rows if patches else _fewest_rows(setting, used_rows, groups, tile_n * pair_n, pair_m, pair_n, splits)
    if fewest < used_rows:
        used_rows = fewest if knobs.choice("spread_rows", (False, True)) else used_rows

    steps = ceil_div(steps, splits)
    a_rows = patches.pixels * tile_m / SQUARE / taps if patches else min(groups * used_rows, problem.m)
    fitting = (device.shared_bytes - b_bytes * keeps_b) // (boxes * swizzle * (a_rows + tile_n * (not keeps_b)))
    ring = knobs.choice(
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
        used_rows=used_rows,
        stages=ring,
        splits=splits,
        pair_m=pair_m,
        pair_n=pair_n,
        persistent=persistent,
        tma_store=tma_store,
        prefetch=prefetch,
        band=1 if keeps_b else common.choose_band(setting, knobs, groups * used_rows, tile_n),
        chain=ceil_div(chain_bytes, boxes * swizzle),
        patched=bool(patches),
        keeps_b=keeps_b,
    )
    return [*common.packing_stages(problem, device), core]


def _may_have_patches(problem: Contraction, layout: str) -> bool:
    return bool(patches_of(problem)) if layout == "direct" else len(problem.a.depth) > 1 and layout != "im2col"


def suggest(setting: Setting) -> Iterator[Config]:
    tiles = (
        (64, 32),
        (64, 64),
        (64, 96),
        (64, 128),
        (128, 32),
        (128, 64),
        (192, 64),
        (128, 128),
        (128, 192),
        (128, 256),
        (256, 64),
    )
    for (tile_m, tile_n), layout in itertools.product(tiles, common.depth_layouts(setting.problem)):
        boxes = 2 if tile_m + tile_n <= 128 else 1
        base: Config = {"tile_m": tile_m, "tile_n": tile_n, "swizzle": 128, "boxes": boxes, "depth_layout": layout}
        base = {**base, "group_rows": 128 if tile_n <= 64 else 64, "band": 8, "prefetch": 2, "overlap": "start"}
        base = {**base, "spread_rows": True}
        stage_kib = boxes * (min(tile_m, setting.problem.m) + tile_n) / 8
        for multicast in ("none", "a", "b"):
            for kib in (80, 200):  # room for two blocks on a compute unit, or one
                yield {**base, "multicast": multicast, "stages": int(kib / stage_kib)}
            yield {**base, "multicast": multicast, "stages": int(160 / stage_kib), "persistent": True}
        yield from ({**base, "split_k": split, "stages": int(200 / stage_kib)} for split in (2, 4, 8))
        if _may_have_patches(setting.problem, layout):
            patched = {**base, "patches": True, "boxes": 3, "prefetch": 0}
            yield from ({**patched, "stages": int(kib * 8 / 3 / tile_n)} for kib in (56, 144))
            yield {**patched, "persistent": True, "stages": 4}
            yield {**patched, "persistent": True, "stages": 4, "keep_weights": True}


WGMMA = Core("wgmma", lambda setting: setting.device.has_wgmma and setting.suits_tensor_cores, stages, suggest)
