"""Knobs of the wgmma core."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from autotune.codegen.kernels.gemm.patches import SQUARE, extents_of, patches_of
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.gemm.wgmma import Wgmma, widest_tile
from autotune.codegen.kernels.gemm.wgmma_shape import output_view
from autotune.codegen.plan import Stage
from autotune.codegen.tiles import tma
from autotune.codegen.tiles.codes import Coded
from autotune.schedule.cores import common
from autotune.schedule.cores.common import Core, Setting
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.dtypes import FLOAT8S, SIZES
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.sizes import highest, lowest, varies

WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
STAGES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
# Tensor cores keep about 14 bits of a sum of fp8 products. This many terms of one sign hold the output's tolerance.
_FLOAT8_CHAINS = {"bfloat16": 512, "float16": 128}
_SMALL_ARRAYS_BYTES = 3072  # of shared memory, for barriers and a bias


def has_views(problem: Contraction) -> bool:
    return bool(tma.operand_view(problem.a) and tma.operand_view(problem.b))


def can_load(problem: Contraction) -> bool:
    """A copy keeps the order of an operand's rows, which TMA may not be able to follow."""
    return has_views(problem) or bool(common.usable_k_layouts(problem, has_views))


def stores(problem: Contraction) -> tuple[str, ...]:
    if output_view(problem):
        return "tma", "direct"
    is_aligned = problem.places and problem.output.shape[-1] * SIZES[problem.output.dtype] % 16 == 0
    return ("wide", "direct") if is_aligned else ("direct",)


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


def _widths(problem: Contraction, groups: int, group_rows: int, has_chains: bool, lends: bool) -> list[int]:
    every = range(8, 257, 8) if problem.is_swapped and problem.a.size == 2 else WIDTHS
    widest = widest_tile(groups, group_rows, has_chains, lends)
    return [width for width in every if width <= widest]


def _may_swap(problem: Contraction) -> bool:
    """A tile's rows come in sixty-fours and its columns in eights, so swapped it fits more numbers of rows."""
    a, b = problem.a, problem.b
    is_plain = not (problem.pair or problem.row_sums or problem.places) and a.dtype == b.dtype and a.size <= 2
    return is_plain and len(a.axes) == len(b.axes) == len(a.k_axes) == 1 and len(problem.outputs) == 1


def choose_preload(problem: Contraction, knobs: Knobs, stages: int) -> int:
    """Two stages next to never lose, so older records get them too. Behind more, a late block's other loads wait."""
    weights = problem.a if problem.is_swapped else problem.b
    return knobs.choice("preload", [2, 0, *covering((2, 4, 8), stages)[1:]]) if weights.tensor.is_constant else 0


def stages(setting: Setting, knobs: Knobs, chain_bytes: int = 0) -> list[Stage]:
    """With `chain_bytes`, tensor cores sum about that much of k at a time, which takes twice the registers."""
    problem, device = common.choose_k_layout(setting.problem, knobs, has_views), setting.device
    if _may_swap(problem) and knobs.choice("swap", (False, True)):
        setting = replace(setting, problem=(problem := problem.swapped))
    if (patches := patches_of(problem)) and not knobs.choice("patches", (False, True)):
        patches = None
    extents, taps = extents_of(problem, patches), problem.taps
    inner_bytes = problem.channels * problem.a.size
    swizzle = knobs.choice("swizzle", covering((32, 64, 128), inner_bytes) if inner_bytes % 128 else (128,))
    total_boxes = problem.boxes(swizzle)
    divided, most = (taps, 9) if patches else (total_boxes, 4)
    if problem.a.dtype in FLOAT8S:
        chain_bytes = _FLOAT8_CHAINS.get(problem.output.dtype, _FLOAT8_CHAINS["float16"])
        most = min(most, chain_bytes // swizzle)
    boxes = knobs.choice("boxes", [count for count in range(1, most + 1) if divided % count == 0])
    steps = total_boxes // boxes

    tile_m = knobs.choice("tile_m", covering((64, 128, 192, 256), extents.m))
    # A chain ends in a wait, in which the tensor cores would idle if one group had them to itself.
    may_take_turns = tile_m <= 128 and not chain_bytes and extents.tiles(tile_m, 64) > device.compute_units
    turns = may_take_turns and knobs.choice("turns", (False, True))
    groups = 1 if turns else tile_m // knobs.choice("group_rows", (64, 128) if tile_m % 128 == 0 else (64,))
    consumers = 2 if turns else groups
    plain, lent = (_widths(problem, consumers, tile_m // groups, bool(chain_bytes), lends) for lends in (False, True))
    is_cramped = (
        consumers > 1 and problem.n >= plain[-1] and 2 * extents.tiles(tile_m, plain[-1]) > device.compute_units
    )
    # Lent registers are for wider tiles, and for the epilogue of the widest that fits without them.
    lends = is_cramped and knobs.choice("lend_registers", (False, True))
    tile_n = knobs.choice("tile_n", covering(lent[len(plain) - 1 :] if lends else plain, problem.n))
    tiles = extents.tiles(tile_m, tile_n)

    most = 1 if varies(steps) or turns or problem.row_sums else min(steps, 3 * device.compute_units // lowest(tiles))
    counts = [n for n in (2, 3, 4, 6, 8) if tile_n % (8 * n) == 0 and n <= most]
    splits = knobs.choice("split_k", [1, *(n for n in counts if not patches or total_boxes // taps % n == 0)])
    shareable = {"none": True, "a": problem.n > tile_n and not patches, "b": extents.m > tile_m and tile_n % 16 == 0}
    multicast = knobs.choice("multicast", [name for name, ok in shareable.items() if ok] if splits == 1 else ["none"])
    grids = (False, True) if splits == 1 and tiles > device.compute_units else (False,)
    persistent = knobs.choice("persistent", grids[turns:])
    may_keep_b = patches and persistent and multicast == "none" and problem.batch == 1
    b_bytes = total_boxes * swizzle * tile_n
    keeps_b = bool(may_keep_b) and b_bytes < device.shared_bytes and knobs.choice("keep_weights", (False, True))

    pair_m, pair_n = 1 + (multicast == "b"), 1 + (multicast == "a")
    used_rows = tile_m // groups
    may_spread = not patches and not problem.is_swapped
    if varies(tiles) and may_spread:  # what fills the device best differs from size to size
        heights = (rows for rows in range(used_rows, 0, -8) if rows * groups % (8 * pair_n) == 0)
        used_rows = knobs.choice("used_rows", [n for n in heights if groups == 1 or 2 * n > used_rows])
    elif may_spread:
        fewest = _fewest_rows(setting, used_rows, groups, tile_n * pair_n, pair_m, pair_n, splits)
        used_rows = fewest if fewest < used_rows and knobs.choice("spread_rows", (False, True)) else used_rows
        knobs.implied["used_rows"] = min(used_rows, round_up(problem.m, 8))

    steps = ceil_div(steps, splits)
    a_rows = patches.pixels * tile_m / SQUARE / taps if patches else min(groups * used_rows, highest(problem.m))
    fitting = (device.shared_bytes - b_bytes * keeps_b) // (boxes * swizzle * (a_rows + tile_n * (not keeps_b)))
    ring = knobs.choice(
        "stages", [n for n in STAGES if min(2, steps) <= n <= min(fitting, steps * (1 + 3 * persistent))]
    )
    store = knobs.choice("store", stores(problem))
    prefetch = knobs.choice("prefetch", covering((0, 2, 4, 8, 16, 64), steps))
    core = Wgmma(
        problem,
        tile_m=tile_m,
        tile_n=tile_n,
        swizzle=swizzle,
        boxes=boxes,
        groups=consumers,
        used_rows=used_rows,
        stages=ring,
        splits=splits,
        pair_m=pair_m,
        pair_n=pair_n,
        persistent=persistent,
        tma_store=store == "tma",
        wide_store=store == "wide",
        prefetch=prefetch,
        band=1 if keeps_b else common.choose_band(setting, knobs, groups * used_rows, tile_n),
        chain=ceil_div(chain_bytes, boxes * swizzle),
        patched=bool(patches),
        keeps_b=keeps_b,
        takes_turns=turns,
        lends_registers=lends,
        preload=choose_preload(problem, knobs, ring),
    )
    return [*common.packing_stages(problem, device), core]


def _may_have_patches(problem: Contraction, layout: str) -> bool:
    return bool(patches_of(problem)) if layout == "direct" else len(problem.a.k_axes) > 1 and layout != "im2col"


def _swizzles(problem: Contraction) -> tuple[int, ...]:
    """Also a narrower box, where the widest would be filled up with a sixth of zeros or more."""
    nbytes = highest(problem.channels) * problem.a.size
    is_direct = nbytes > 128 and problem.a.run * problem.a.size >= 16  # a copy has other lengths
    narrow = [n for n in (64, 32) if is_direct and 6 * round_up(nbytes, n) <= 5 * round_up(nbytes, 128)]
    return 128, *narrow[:1]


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
    ways = itertools.product(tiles, common.k_layouts(setting.problem), _swizzles(setting.problem))
    for (tile_m, tile_n), layout, swizzle in ways:
        boxes = (2 if tile_m + tile_n <= 128 else 1) * 128 // swizzle
        base: Config = {"tile_m": tile_m, "tile_n": tile_n, "swizzle": swizzle, "boxes": boxes, "depth_layout": layout}
        base = {**base, "group_rows": 128 if tile_n <= 64 else 64, "band": 8, "prefetch": 2, "overlap": "start"}
        base = {**base, "spread_rows": True}
        stage_kib = boxes * swizzle * (min(tile_m, highest(setting.problem.m)) + tile_n) / 1024
        for multicast in ("none", "a", "b"):
            for kib in (80, 200):  # room for two blocks on a compute unit, or one
                yield {**base, "multicast": multicast, "stages": int(kib / stage_kib)}
            yield {**base, "multicast": multicast, "stages": int(160 / stage_kib), "persistent": True}
        yield from ({**base, "split_k": split, "stages": int(200 / stage_kib)} for split in (2, 4, 8))
        if _may_have_patches(setting.problem, layout):
            patched = {**base, "patches": True, "boxes": 3, "prefetch": 0}
            yield from ({**patched, "stages": int(kib * 1024 / swizzle / 3 / tile_n)} for kib in (56, 144))
            yield {**patched, "persistent": True, "stages": 4}
            yield {**patched, "persistent": True, "stages": 4, "keep_weights": True}


def _swapped(setting: Setting) -> Iterator[Config]:
    """As narrow as they can be for a number of tiles on each compute unit."""
    problem, units = setting.problem, setting.device.compute_units
    for lines in (64, 128, 192, 256) if _may_swap(problem) else ():
        across, widest = highest(problem.batch * ceil_div(problem.n, lines)), 256 if lines <= 128 else 200
        rows = highest(problem.m)
        least = ceil_div(across * ceil_div(rows, widest), units)
        for rounds, multicast in itertools.product((least, least + 1), ("none", "a", "b")):
            width = round_up(ceil_div(rows, rounds * units // across), 8)
            staging = 2 * lines * width * (rounds > 1)
            stages = (setting.device.shared_bytes - _SMALL_ARRAYS_BYTES - staging) // (128 * (lines + width))
            config: Config = {"swap": True, "tile_m": lines, "tile_n": width, "group_rows": max(64, lines // 256 * 128)}
            config = {**config, "lend_registers": lines * width > 128 * 232, "swizzle": 128, "multicast": multicast}
            yield {**config, "persistent": rounds > 1, "stages": stages, "band": 8, "overlap": "start"}


def experiments(setting: Setting) -> Iterator[Config]:
    """Swapped, with turns or with lent registers. Their estimates are too rough to choose a default by."""
    problem, device = setting.problem, setting.device
    yield from _swapped(setting)
    if 2 * setting.tiles(128, 128) <= device.compute_units:
        return
    in_turns = ((64, 128), (64, 256), (128, 64), (128, 96), (128, 128), (128, 160), (128, 192))
    together = ((128, 256), (192, 192), (256, 160), (256, 192))
    for (tile_m, tile_n), multicast in itertools.product(in_turns + together, ("none", "a", "b")):
        turns = (tile_m, tile_n) in in_turns
        base: Config = {"tile_m": tile_m, "tile_n": tile_n, "group_rows": tile_m // 2, "swizzle": 128, "band": 8}
        base = {**base, "turns": turns, "lend_registers": tile_m * tile_n >= 128 * 128, "multicast": multicast}
        base = {**base, "prefetch": 2, "overlap": "end"}
        staging = (1 + turns) * tile_m * tile_n // problem.fold * SIZES[problem.output.dtype]
        room, stage = device.shared_bytes - _SMALL_ARRAYS_BYTES, 128 * (tile_m + tile_n)
        yield {**base, "persistent": True, "stages": (room - staging) // stage}
        if not turns:  # the staging may then reuse the stages
            yield from ({**base, "stages": (room - apart) // stage} for apart in (0, staging))


def _applies(setting: Setting) -> bool:
    suits = setting.device.has_wgmma and setting.suits_tensor_cores and not isinstance(setting.problem.b, Coded)
    return suits and not setting.problem.targets and can_load(setting.problem)


WGMMA = Core("wgmma", _applies, stages, suggest, sums_rows=True, experiments=experiments)
