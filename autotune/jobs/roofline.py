"""The least time for a workload's arithmetic and for its traffic, at a device's nominal rates, whatever the config."""

from collections import Counter
from typing import NamedTuple

from autotune.language.definition import Definition
from autotune.language.expr import Tensor, accesses, in_order, volume
from autotune.operators.task import Task
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES

# Operations in a cycle of one compute unit. The tensor cores' are for 16-bit factors, by the card's capability.
_SCALAR_RATE, _SCALAR_RATES = 256, {70: 128, 75: 128, 80: 128}
_TENSOR_RATE, _TENSOR_RATES = 1024, {80: 2048, 90: 4096, 100: 8192, 103: 8192}
_SPLIT_PRODUCTS = 3  # of TF32, for one as accurate as float32


class Roofline(NamedTuple):
    flops: int
    nbytes: int
    seconds: float
    limit: str  # "arithmetic" or "memory"


def roofline(task: Task, device: DeviceInfo) -> Roofline:
    """Of a fixed task."""
    flops, nbytes = _flops(task), _bytes(task.definition)
    arithmetic = flops / (_per_cycle(task, device) * device.compute_units * device.clock_hz)
    return Roofline(flops, nbytes, *max((arithmetic, "arithmetic"), (nbytes / device.bytes_per_second, "memory")))


def _flops(task: Task) -> int:
    if task.op != "attention" or not task.causal:
        return task.definition.flops
    rows = min(task.q, task.kv)
    return int(task.definition.flops * (rows * task.kv - rows * (rows - 1) // 2) // (task.q * task.kv))


def _bytes(definition: Definition) -> int:
    """Each element once. Of a table or a slice, no more than is read."""
    read = Counter[Tensor]()
    for tensor in in_order(definition.outputs):
        for access in accesses(tensor.body) if tensor.body is not None else ():
            read[access.tensor] += volume(access.free_axes) * SIZES[access.tensor.dtype]
    inputs = sum(min(each.nbytes, read.get(each, each.nbytes)) for each in definition.inputs)
    return inputs + sum(each.nbytes for each in definition.outputs)


def _per_cycle(task: Task, device: DeviceInfo) -> float:
    if device.is_cpu:
        return 4 * device.vector_lanes  # two multiply-adds
    scalar = _SCALAR_RATES.get(device.capability, _SCALAR_RATE)
    if not device.has_mma:
        return scalar
    itemsize = SIZES[task.values.get("input_dtype") or task.values.get("dtype") or "float32"]
    tensor = _TENSOR_RATES.get(device.capability, _TENSOR_RATE) * 2 / itemsize
    return max(scalar, tensor / _SPLIT_PRODUCTS if itemsize == 4 and not task.definition.precision else tensor)
