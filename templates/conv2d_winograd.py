"""3x3 convolution by Winograd's F(2x2, 3x3) and F(4x4, 3x3): three maps around a batched contraction."""

import math
from collections.abc import Iterator
from functools import lru_cache

from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.map import Map
from autotune.codegen.plan import Stage
from autotune.language.expr import Tensor
from autotune.operators import winograd
from autotune.operators.quantization import is_quantized
from autotune.operators.task import Task
from autotune.schedule.cores import CPU, MMA, SIMT, WGMMA, Core
from autotune.schedule.cores.common import Setting, block_sizes
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo

_SIGNIFICAND_BITS = {"float32": 24, "tf32": 10, "float16": 11, "bfloat16": 8}  # TF32 may be cut short, not rounded


def _operand_dtype(task: Task, core: Core) -> str:
    return task.dtype if core in (WGMMA, MMA) else "float32"


@lru_cache(maxsize=256)
def _accurate_tiles(task: Task, core: Core) -> list[int]:
    """Those whose expected error is at most half the bound."""
    dtype = "tf32" if core in (WGMMA, MMA) and task.precision == "tf32" else _operand_dtype(task, core)
    rounding = math.hypot(0.6 * 2.0 ** -_SIGNIFICAND_BITS[dtype], 0.3 * 2.0**-24 * math.sqrt(task.ci))
    return [tile for tile in (2, 4) if winograd.error_growth(tile) * rounding <= task.definition.tolerance / 2]


def _setting(task: Task, device: DeviceInfo, core: Core, tile: int) -> Setting:
    products = winograd.stages(task, tile, _operand_dtype(task, core)).products
    return Setting(Contraction.of(products), device, "tf32" if task.precision == "tf32" else None)


def _transform(tensor: Tensor, unrolled: dict[int, int], vector: int, threads: int) -> Map:
    """A thread takes a whole patch, so the table's entries are known, and a vector of channels."""
    tile = [unrolled.get(axis, 1) for axis in range(len(tensor.shape) - 1)]
    return Map(tensor, (*tile, vector), threads, vector_along=len(tile))


def _schedule(core: Core) -> Schedule:
    def applies(task: Task, device: DeviceInfo) -> bool:
        is_plain = (task.kernel, task.stride, task.dilation, task.groups) == ((3, 3), (1, 1), (1, 1), 1)
        is_plain = is_plain and not is_quantized(task.values)
        return is_plain and bool(_accurate_tiles(task, core)) and core.applies(_setting(task, device, core, 2))

    def stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
        tile = knobs.choice("tile", _accurate_tiles(task, core))
        parts = winograd.stages(task, tile, _operand_dtype(task, core))
        vectors = (1, 4, 8, 16) if device.is_cpu else (1, 2, 4) if tile == 4 else (1, 2, 4, 8)
        input_vector = knobs.choice("input_vector", covering(vectors, task.ci))
        output_vector = knobs.choice("output_vector", covering(vectors, task.co))
        threads = knobs.choice("transform_threads", block_sizes(device, 256))
        patch = {0: tile + 2, 1: tile + 2}
        weight_vector = input_vector if device.is_cpu and not parts.weights.is_constant else 1
        return [
            _transform(parts.weights, patch, weight_vector, min(threads, 32)),
            _transform(parts.patches, patch, input_vector, threads),
            *core.stages(_setting(task, device, core, tile), knobs),
            _transform(parts.output, {1: tile, 2: tile}, output_vector, threads),
        ]

    def suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
        vector = device.vector_lanes if device.is_cpu else 2
        maps = {"input_vector": vector, "output_vector": vector, "transform_threads": 64}
        for tile in _accurate_tiles(task, core):
            yield from ({**config, **maps, "tile": tile} for config in core.suggest(_setting(task, device, core, tile)))

    # It rounds differently and spreads a NaN over a tile, so only a checked trial may choose it.
    return Schedule(f"conv2d_winograd.{core.name}", "conv2d", applies, stages, suggest, may_be_default=False)


SCHEDULES = [_schedule(core) for core in (WGMMA, MMA, SIMT, CPU)]
