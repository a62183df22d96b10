"""Depthwise convolution, and groups too narrow for a matrix product: an unrolled window over channel vectors."""

import itertools
from collections.abc import Iterator
from functools import lru_cache

from autotune.codegen.kernels.gemm.packing import with_turned_weights
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.gemm.quantized import as_stored, with_float_input
from autotune.codegen.kernels.map import Map, plain_map
from autotune.codegen.plan import Stage
from autotune.language.expr import Tensor
from autotune.operators.conv2d import has_narrow_groups
from autotune.operators.quantization import EIGHT_BITS
from autotune.operators.task import Task
from autotune.schedule.cores.common import VECTORS, Setting, block_sizes
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import power_of_two_in


@lru_cache(maxsize=64)
def _with_channels_last(task: Task, is_cpu: bool) -> tuple[list[Tensor], Tensor]:
    """What comes first, ending in the weights with output channels innermost, and the output that reads them so.

    These few weights are kept decoded.
    """
    problem = Contraction.of(task.definition.output)
    if (dtype := problem.b.dtype) in EIGHT_BITS:
        problem = as_stored(task)
    else:
        problem, dtype = with_float_input(problem, dtype), "float32" if is_cpu or task.weight_dtype else dtype
    permuted, output = with_turned_weights(problem, dtype)
    return [*(each for each, _ in problem.packed), permuted], output


def _stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    first, output = _with_channels_last(task, device.is_cpu)
    _, height, width, groups, per_group = output.shape
    vector = knobs.choice("vector", covering(VECTORS, per_group if per_group > 1 else groups))
    channels = (knobs.choice("tile_groups", covering((1, 2, 4), groups)), vector) if per_group > 1 else (vector, 1)
    tile_h = knobs.choice("tile_h", covering((1, 2, 4), height))
    tile_w = knobs.choice("tile_w", covering((1, 2, 3, 4, 7, 8), width))
    knobs.require(
        tile_h * tile_w * channels[0] * channels[1] <= (256 if device.is_cpu else 96), "too many accumulators a thread"
    )
    may_halve = vector > 1 and Setting(Contraction.of(output), device, task.precision).half_sums
    window = Map(
        output,
        tile=(1, tile_h, tile_w, *channels),
        threads=knobs.choice("threads", block_sizes(device, 256)),
        widen=1 if device.is_cpu else power_of_two_in(channels[0] * task.ci // groups, 16 // SIZES[task.dtype]),
        rolled_axes=knobs.choice("rolled_axes", (0, 1, 2, 3)),
        half_sums=knobs.choice("half_sums", (False, True) if may_halve else (False,)),
    )
    return [*(plain_map(each, device) for each in first), window.bounded(device)]


def _suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
    vectors = (device.vector_lanes,) if device.is_cpu else (4, 16 // SIZES[task.dtype])
    for vector, (tile_h, tile_w), rolled in itertools.product(
        vectors, ((1, 1), (1, 2), (1, 4), (2, 2), (2, 4)), (0, 1, 3)
    ):
        shape = {"vector": vector, "tile_h": tile_h, "tile_w": tile_w, "tile_groups": 2, "rolled_axes": rolled}
        yield {**shape, "threads": 128, "half_sums": True}


def _applies(task: Task, device: DeviceInfo) -> bool:
    return has_narrow_groups(task.values)


SCHEDULES = [Schedule("conv2d_depthwise.window", "conv2d", _applies, _stages, _suggest)]
