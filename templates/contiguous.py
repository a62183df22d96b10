"""contiguous: vector copies and, where the view's fastest axis is not its last, transposes in register tiles."""

import itertools
from collections.abc import Iterator
from functools import lru_cache

from autotune.codegen.kernels.map import Map
from autotune.codegen.plan import Stage
from autotune.language.expr import Access, Axis, Tensor, substitute
from autotune.language.linear import linear
from autotune.operators.task import Task
from autotune.schedule.cores.common import block_sizes
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import factor_of, highest, varies

_POWERS = (1, 2, 4, 8, 16, 32, 64)
_BYTES_FOR_A_UNIT = 8 << 10  # two blocks of single vectors


def _source_axis(output: Tensor) -> tuple[int, bool]:
    """The outer axis whose neighbours lie closest in the source, and whether they lie closer than the last's."""
    assert isinstance(output.body, Access)
    form = linear(output.body.indices[0])
    assert form is not None
    *outer, last = (abs(form.steps[axis]) for axis in output.axes)
    axis = min(range(len(outer)), key=lambda axis: outer[axis] or float("inf"))
    return axis, 0 < outer[axis] < last


def _interleaves(output: Tensor, device: DeviceInfo) -> bool:
    """Whether it turns a few planes into pixels that are narrower than a vector, as of an RGB image."""
    is_narrow = not device.is_cpu and len(output.shape) > 1 and not varies(output.shape[-1])
    is_narrow = is_narrow and output.shape[-1] * SIZES[output.dtype] < 16
    return is_narrow and _source_axis(output) == (len(output.shape) - 2, True)


@lru_cache(maxsize=64)
def _flat(output: Tensor) -> Tensor:
    """With its last two axes as one, so that stores fill whole sectors."""
    *outer, pixel, channel = output.axes
    both = Axis(pixel.extent * channel.extent, pixel.name)
    assert output.body is not None
    body = substitute(output.body, {pixel: both // channel.extent, channel: both % channel.extent})
    return Tensor(output.name, (*output.shape[:-2], both.extent), output.dtype, (*outer, both), body)


def _stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    output = task.definition.output
    is_flat = _interleaves(output, device) and knobs.choice("flat", (False, True))
    output = _flat(output) if is_flat else output
    shape, widest = output.shape, 16 // SIZES[output.dtype]
    tile, patch = [1] * len(shape), [1] * len(shape)
    tile[-1] = knobs.choice(
        "vector", covering([n for n in _POWERS if n <= (16 if device.is_cpu else widest)], shape[-1])
    )
    widen = tile[-1]
    if len(shape) > 1 and not is_flat:
        axis, is_transpose = _source_axis(output)
        tile[axis] = knobs.choice("lines", covering([n for n in _POWERS[:5] if n * tile[-1] <= 128], shape[axis]))
        if is_transpose:
            widen = tile[axis]
            patch[-1] = knobs.choice("patch_across", covering(_POWERS, ceil_div(shape[-1], tile[-1])))
            patch[axis] = knobs.choice("patch_down", covering(_POWERS, ceil_div(shape[axis], tile[axis])))
    threads = knobs.choice("threads", block_sizes(device, 512))
    return [Map(output, tuple(tile), threads, tuple(patch), min(widen, widest))]


def _suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
    """A GPU's estimate knows nothing of sectors or of the cost of many small blocks, so it gets a rule."""
    output = task.definition.output
    if device.is_cpu:
        yield from _experiments(task, device)
        return
    widest, is_large = 16 // SIZES[output.dtype], highest(output.nbytes) > device.compute_units * _BYTES_FOR_A_UNIT
    config: Config = {"flat": True, "vector": widest, "lines": 1 + is_large, "threads": 256, "overlap": "end"}
    if _interleaves(output, device):
        yield config
    elif factor_of(output.shape[-1]) % min(4, widest):  # no wide store is aligned, so neighbours take neighbours
        yield {**config, "vector": 2, "lines": 4, "patch_across": 8, "patch_down": 2}
    elif len(output.shape) > 1 and _source_axis(output)[1]:
        yield {**config, "vector": min(8, widest), "lines": 4, "patch_across": 8, "patch_down": 16, "threads": 128}
    else:
        yield config


def _experiments(task: Task, device: DeviceInfo) -> Iterator[Config]:
    output = task.definition.output
    widest = 16 // SIZES[output.dtype]
    is_transpose = len(output.shape) > 1 and _source_axis(output)[1]
    vector = min(8, widest) if is_transpose else widest
    for across, threads in itertools.product((8, 16), (256, 128, 64)):
        lines = vector if is_transpose else 1
        config = {"vector": vector, "lines": lines, "patch_across": across, "patch_down": 16, "threads": threads}
        yield {**config, "flat": True}


SCHEDULES = [Schedule("contiguous.tiled", "contiguous", lambda *_: True, _stages, _suggest, experiments=_experiments)]
