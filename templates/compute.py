"""net.compute with several tensors: one launch for all. Its sketches give each a kernel of its own."""

from autotune.codegen.kernels.maps import Maps
from autotune.codegen.plan import Stage
from autotune.language.expr import reductions
from autotune.operators.task import Task
from autotune.schedule.cores.common import VECTORS, block_sizes
from autotune.schedule.knobs import Config, Knobs
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES


def _applies(task: Task, _: DeviceInfo) -> bool:
    outputs = task.definition.outputs
    return len(outputs) > 1 and not task.ranges and not any(reductions(each.body) for each in outputs)


def _stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    vector, threads = knobs.choice("vector", VECTORS), knobs.choice("threads", block_sizes(device, 256))
    return [Maps(task.definition.outputs, vector, threads)]


def _suggest(task: Task, device: DeviceInfo) -> list[Config]:
    largest = max(task.definition.outputs, key=lambda each: each.size)
    vector = device.vector_lanes if device.is_cpu else 16 // SIZES[largest.dtype]
    return [{"vector": vector, "threads": 128, "overlap": "start"}]


SCHEDULES = [Schedule("compute.together", "net.compute", _applies, _stages, _suggest)]
