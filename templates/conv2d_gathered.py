"""A convolution of few channels on tensor cores, with no copy of the image: threads gather its windows as it lies.

A line of a window is filled up to a multiple of `gather` elements. The other knobs are the core's.
"""

import itertools
from collections.abc import Iterator

from autotune.codegen.kernels.gemm.packing import with_gathered_a
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.gemm.wgmma_gathering import GatheringWgmma
from autotune.codegen.plan import Stage
from autotune.operators.quantization import is_quantized
from autotune.operators.task import Task
from autotune.schedule.cores import MMA, wgmma
from autotune.schedule.cores.common import Setting, packing_stages
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div

_LONGEST_HELD = 256  # of k, that a thread has the registers for


def _mma_applies(task: Task, device: DeviceInfo) -> bool:
    if task.ci * SIZES[task.dtype] >= 16 or task.values.get("groups", 1) > 1 or is_quantized(task.values):
        return False
    return MMA.applies(Setting(Contraction.of(task.definition.output), device, task.precision))


def _units(task: Task) -> tuple[int, int]:
    return 8 // SIZES[task.dtype], 16 // SIZES[task.dtype]


def _mma_stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    unit = knobs.choice("gather", _units(task))
    problem = with_gathered_a(Contraction.of(task.definition.output), device, unit, unit)
    return MMA.stages(Setting(problem, device, task.precision), knobs)


def _mma_suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
    """With a thread for each pixel, a window's bounds are worked out once."""
    for unit, tile_m, nbytes in itertools.product(_units(task), (128, 256), (64, 128)):
        tile = {"tile_m": tile_m, "tile_n": task.co, "tile_k": nbytes // SIZES[task.dtype], "warp_m": 32, "warp_n": 64}
        yield {**tile, "gather": unit, "stages": 2}


def _in_pairs(task: Task, device: DeviceInfo) -> dict[int, Contraction]:
    """For each unit whose windows a thread can hold. Of two that make k equally long, the larger stays."""
    problems = {unit: with_gathered_a(Contraction.of(task.definition.output), device, unit, 2) for unit in _units(task)}
    return dict({each.k: (unit, each) for unit, each in problems.items() if each.k <= _LONGEST_HELD}.values())


def _wgmma_applies(task: Task, device: DeviceInfo) -> bool:
    return device.has_wgmma and SIZES[task.dtype] == 2 and _mma_applies(task, device) and bool(_in_pairs(task, device))


def _wgmma_stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    problems = _in_pairs(task, device)
    problem = problems[knobs.choice("gather", list(problems))]
    swizzle = covering((32, 64, 128), 2 * problem.k)[-1]
    tile_m = knobs.choice("tile_m", covering((64, 128, 192, 256), problem.m))
    tile_n = knobs.choice("tile_n", covering([width for width in wgmma.WIDTHS if width <= 128], problem.n))
    is_many = problem.extents.tiles(tile_m, tile_n) > device.compute_units
    persistent = knobs.choice("persistent", (False, True) if is_many else (False,))
    core = GatheringWgmma(
        problem,
        tile_m=tile_m,
        tile_n=tile_n,
        swizzle=swizzle,
        boxes=ceil_div(2 * problem.k, swizzle),
        groups=tile_m // 64,
        used_rows=64,
        stages=4 if persistent else 1,  # they hold nothing, and let one group run ahead of another
        splits=1,
        pair_m=1,
        pair_n=1,
        persistent=persistent,
        tma_store=knobs.choice("store", wgmma.stores(problem)) == "tma",
        prefetch=1,
        band=1,
        keeps_b=persistent,
    )
    return [*packing_stages(problem, device), core]


def _wgmma_suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
    for unit, tile_m, persistent in itertools.product(_units(task), (64, 128, 192, 256), (False, True)):
        yield {"gather": unit, "tile_m": tile_m, "tile_n": task.co, "persistent": persistent, "overlap": "start"}


_CORES = {"mma": (_mma_applies, _mma_stages, _mma_suggest), "wgmma": (_wgmma_applies, _wgmma_stages, _wgmma_suggest)}
# They can lose to a copy of the image, so only a trial may choose them.
SCHEDULES = [
    Schedule(f"{template}_gathered.{core}", op, *functions, may_be_default=False)
    for template, op in (("conv2d", "conv2d"), ("stem", "net.stem"))
    for core, functions in _CORES.items()
]
