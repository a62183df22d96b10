"""Knobs of attention on mma.sync."""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.attention.mma import MmaAttention
from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.plan import Stage
from autotune.schedule.attention.common import Core, choose_heads, has_fixed_widths
from autotune.schedule.attention.cooperative import pipelined, pipelines
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.device import DeviceInfo
from autotune.spec.sizes import highest


def _applies(problem: Attention, device: DeviceInfo) -> bool:
    dtypes = {each.tensor.dtype for each in (problem.q, problem.k, problem.v)}
    return device.has_mma and dtypes in ({"float16"}, {"bfloat16"}) and has_fixed_widths(problem)


def _stages(problem: Attention, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    """Warps with no queries still help to load."""
    heads = choose_heads(problem, knobs, 16)
    rows = highest(problem.query.extent) * heads
    warp_rows = knobs.choice("warp_rows", covering((16, 32), rows))
    warps = knobs.choice("warps", covering((1, 2, 4, 8), max(4, rows // warp_rows)))
    tile_kv = knobs.choice("tile_kv", covering((16, 32, 48, 64, 80, 96, 112, 128), problem.key.extent))
    shape = (32 * warps, warps * warp_rows, tile_kv, heads)
    return pipelined(MmaAttention, problem, device, knobs, problem.dtype, shape)


def _suggest(problem: Attention, device: DeviceInfo) -> Iterator[Config]:
    blocks = ((4, 32), (8, 16), (4, 16), (2, 16)) if problem.query.extent * problem.group > 16 else ((1, 16), (4, 16))
    for (warps, warp_rows), tile_kv in itertools.product(blocks, (16, 32, 64, 80, 128)):
        for rest in pipelines(problem, device, warps * warp_rows):
            yield {**rest, "warps": warps, "warp_rows": warp_rows, "tile_kv": tile_kv}


MMA = Core("mma", _applies, _stages, _suggest)
