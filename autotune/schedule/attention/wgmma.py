"""Knobs of attention on wgmma."""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.kernels.attention.wgmma import WgmmaAttention
from autotune.codegen.plan import Stage
from autotune.schedule.attention.common import SPLITS, Core, choose_heads, choose_tiling, with_merge
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.sizes import highest, varies

_WIDTHS = tuple(range(16, 257, 16))


def _applies(problem: Attention, device: DeviceInfo) -> bool:
    widths = (problem.depth.extent, problem.column.extent)
    fits = all(not varies(width) and width % 8 == 0 and width <= 256 for width in widths)
    return device.has_wgmma and problem.size == 2 and fits


def _stages(problem: Attention, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    heads = choose_heads(problem, knobs, 64)
    queries = highest(problem.query.extent)
    group_rows = knobs.choice("group_rows", covering((64, 128), queries * heads))
    groups = knobs.choice("groups", covering((1, 2, 3, 4), ceil_div(queries, group_rows // heads)))
    tile_kv = knobs.choice("tile_kv", covering(_WIDTHS, problem.key.extent))
    tiling = choose_tiling(problem, device, knobs, groups * (group_rows // heads), tile_kv, heads)
    steps, waves = tiling.most_steps, ceil_div(highest(tiling.tiles), device.compute_units)
    resident = knobs.choice("resident", covering([n for n in (1, 2, 3, 4, 5, 6) if n * groups <= 6], waves))
    persistent = knobs.choice("persistent", (False, True) if waves > resident else (False,))
    core = WgmmaAttention(
        problem,
        groups=groups,
        group_rows=group_rows,
        tile_kv=tile_kv,
        heads=heads,
        splits=tiling.splits,
        longest_first=tiling.longest_first,
        stages=knobs.choice("stages", covering((1, 2, 3, 4, 5, 6), steps * (1 + 2 * persistent))),
        query_stages=knobs.choice("query_stages", (1, 2) if persistent else (1,)),
        resident=resident,
        persistent=persistent,
        pipelined=knobs.choice("pipelined", (False, True) if steps > 1 else (False,)),
        takes_turns=knobs.choice("turns", (False, True) if steps > 1 and groups > 1 else (False,)),
        lazy=knobs.choice("lazy", (False, True) if steps > 1 and problem.has_softmax else (False,)),
        tma_store=knobs.choice("store", ("direct", "tma") if tiling.splits == 1 else ("direct",)) == "tma",
    )
    return with_merge(tiling, device, core)


def _suggest(problem: Attention, device: DeviceInfo) -> Iterator[Config]:
    keys = highest(problem.key.extent)
    widths = {round_up(ceil_div(keys, ceil_div(keys, most)), 16) for most in (64, 80, 128, 176, 208, 256)}
    base: Config = {"heads": problem.group, "order": "longest", "turns": True, "overlap": "end"}
    base = {**base, "lazy": problem.column.extent > 64}  # below that, the vote costs more than it saves
    shapes = ((1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (3, 1), (4, 1))
    for tile_kv, (groups, resident) in itertools.product(sorted(widths), shapes):
        config = {**base, "tile_kv": tile_kv, "groups": groups, "resident": resident, "store": "tma", "stages": 2}
        for pipelined, stages in ((True, 4), (True, 2), (False, 2)):
            yield {**config, "pipelined": pipelined, "stages": stages}
            yield {**config, "pipelined": pipelined, "stages": stages, "persistent": True, "query_stages": 2}
        yield {**config, "pipelined": True, "persistent": True}
    if highest(problem.query.extent) * problem.group <= 256:
        for splits, tile_kv, resident in itertools.product((1, *SPLITS), (64, 80), (1, 2)):
            shape = {"split_kv": splits, "tile_kv": tile_kv, "resident": resident, "pipelined": True}
            yield {**base, **shape, "stages": 3, "lazy": False, "overlap": "start" if splits > 1 else "end"}


WGMMA = Core("wgmma", _applies, _stages, _suggest)
