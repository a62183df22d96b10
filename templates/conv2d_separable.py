"""net.conv_pair with narrow groups, as a depthwise and its pointwise: a product that computes its left operand.

`window_vector` channels of `window_w` neighbouring pixels are computed at once. The other knobs are the core's.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from autotune.codegen.kernels.gemm.packing import computed_by, with_turned_weights
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.map import Map
from autotune.codegen.plan import Stage
from autotune.language.expr import Tensor
from autotune.operators.conv2d import has_narrow_groups, output_size
from autotune.operators.task import Task
from autotune.schedule.cores import CPU, MMA, SIMT, Core
from autotune.schedule.cores.common import VECTORS, Setting
from autotune.schedule.knobs import Config, Knobs
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.sizes import factor_of


@lru_cache(maxsize=64)
def _layers(task: Task, is_cpu: bool) -> tuple[Contraction, Tensor]:
    """The second as a product, and the first as a tensor that reads turned weights."""
    second = Contraction.of(task.definition.output)
    weights, hidden = with_turned_weights(Contraction.of(second.a.tensor), "float32" if is_cpu else task.dtype)
    return replace(second, packed=((weights, None),)), hidden


def _widths(task: Task, device: DeviceInfo) -> list[int]:
    """A piece lies within one line of the image."""
    widths = (1, 2, 3, 4, 5, 6, 7, 8) if device.is_cpu else (1, 2, 4)
    return [width for width in widths if factor_of(output_size(task.values)[1]) % width == 0]


def _schedule(core: Core) -> Schedule:
    def plain(task: Task, device: DeviceInfo) -> Setting:
        return Setting(_layers(task, device.is_cpu)[0], device, None)

    def stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
        (problem, hidden), per_group = _layers(task, device.is_cpu), task.hidden // task.groups
        run = per_group if per_group > 1 else task.groups
        if device.is_cpu:
            vectors = [n for n in VECTORS if run % n == 0 or (per_group == 1 and n < run)]
        else:
            vectors = [n for n in VECTORS if run % n == 0 and n * SIZES[task.dtype] <= 16]
        vector, width = knobs.choice("window_vector", vectors), knobs.choice("window_w", _widths(task, device))
        tile = (1, 1, width, *((1, vector) if per_group > 1 else (vector, 1)))
        window = Map(hidden, tile, 1, rolled_axes=knobs.choice("rolled_axes", (0, 1, 2, 3))).bounded(device)
        return core.stages(Setting(computed_by(window, problem, device), device, None), knobs)

    def suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
        widths = _widths(task, device)[-2:]
        for config, width, rolled in itertools.product(core.suggest(plain(task, device)), widths, (0, 1)):
            own = {"window_vector": device.vector_lanes if device.is_cpu else 8, "window_w": width}
            yield {**config, **own, "rolled_axes": rolled, "column_tiles": task.co}

    def applies(task: Task, device: DeviceInfo) -> bool:
        return has_narrow_groups(task.values) and core.applies(plain(task, device))

    return Schedule(f"conv2d_separable.{core.name}", "net.conv_pair", applies, stages, suggest)


SCHEDULES = [_schedule(core) for core in (MMA, SIMT, CPU)]
