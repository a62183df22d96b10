"""net.conv_pair with one group and few hidden channels, as in a bottleneck: two chained products on wgmma.

`tile_co` is how many of the output's channels are finished at a time. The knobs before it are the wgmma core's.
"""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.gemm.chained import ChainedWgmma
from autotune.codegen.kernels.gemm.patches import extents_of, patches_of
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.plan import Stage
from autotune.codegen.tiles import tma
from autotune.operators.network.conv_pair import suits_chained_products
from autotune.operators.task import Task
from autotune.schedule.cores import wgmma
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, round_up

_SWIZZLES = (32, 64, 128)


def _products(task: Task) -> tuple[Contraction, Contraction]:
    second = Contraction.of(task.definition.output)
    return Contraction.of(second.a.tensor), second


def _applies(task: Task, device: DeviceInfo) -> bool:
    if not (device.has_wgmma and suits_chained_products(task.values)):
        return False
    first, second = _products(task)
    return wgmma.has_views(first) and bool(tma.operand_view(second.b))


def _stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    first, second = _products(task)
    patches = patches_of(first) if knobs.choice("patches", (False, True) if patches_of(first) else (False,)) else None
    swizzle, second_swizzle = (covering(_SWIZZLES, 2 * each.channels)[-1] for each in (first, second))
    total_boxes, width = first.boxes(swizzle), round_up(first.n, 16)
    divided, most = (first.taps, 9) if patches else (total_boxes, 4)
    boxes = knobs.choice("boxes", [count for count in range(1, most + 1) if divided % count == 0])
    steps = total_boxes // boxes
    tile_m = knobs.choice("tile_m", covering((64, 128, 192, 256), extents_of(first, patches).m))
    used_rows = knobs.choice("used_rows", (64,) if patches else (64, 56, 48, 40))
    stages = knobs.choice("stages", [count for count in wgmma.STAGES if min(2, steps) <= count <= steps])
    fitting = boxes * width * swizzle // round_up(2 * width, second_swizzle)
    tile_co = knobs.choice("tile_co", covering([n for n in (32, 64, 96, 128, 192, 256) if n <= fitting], second.n))
    by_tma = knobs.choice("store", wgmma.stores(second)) == "tma"
    buffers = knobs.choice("buffers", range(1, 1 + min(8, ceil_div(second.n, tile_co))) if by_tma else (1,))
    stage = ChainedWgmma(
        first,
        tile_m=tile_m,
        tile_n=width,
        swizzle=swizzle,
        boxes=boxes,
        groups=tile_m // 64,
        used_rows=used_rows,
        stages=stages,
        splits=1,
        pair_m=1,
        pair_n=1,
        persistent=False,
        tma_store=False,
        prefetch=knobs.choice("prefetch", covering((0, 2, 4, 8, 16), steps)),
        band=1,
        patched=bool(patches),
        preload=wgmma.choose_preload(first, knobs, stages),
        second=second,
        second_n=tile_co,
        second_swizzle=second_swizzle,
        stores_by_tma=by_tma,
        buffers=buffers,
    )
    return [stage]


def _suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
    pipelines = ((1, 4), (1, 8), (3, 2), (3, 3))
    for patches, tile_m, (boxes, stages), tile_co, buffers in itertools.product(
        (True, False), (64, 128, 192), pipelines, (64, 128), (2, 8)
    ):
        config: Config = {"patches": patches, "tile_m": tile_m, "boxes": boxes, "stages": stages, "tile_co": tile_co}
        yield {**config, "buffers": buffers, "prefetch": 2, "overlap": "start"}


SCHEDULES = [Schedule("conv2d_bottleneck.wgmma", "net.conv_pair", _applies, _stages, _suggest)]
