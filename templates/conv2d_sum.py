"""net.conv_sum as one product on wgmma, whose k runs through both images. The knobs are the core's."""

from dataclasses import replace
from functools import lru_cache

from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.language.expr import Access, Call, substitute
from autotune.operators.network.conv_sum import suits_one_product
from autotune.operators.task import Task
from autotune.schedule.cores import wgmma
from autotune.schedule.cores.common import Setting
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo


@lru_cache(maxsize=64)
def _setting(task: Task, device: DeviceInfo) -> Setting:
    """The accumulators hold both sums, so the first takes the second's place in the side's own result."""
    main, output = Contraction.of(task.definition.output), task.definition.output
    assert output.body is not None
    both = next(node for node in output.body.walk() if isinstance(node, Call) and node.args[0] is main.sum)
    read = both.args[1]
    assert isinstance(read, Access) and read.tensor.body is not None
    addend = Contraction.of(read.tensor)
    whole = substitute(read.tensor.body, {addend.sum: main.sum, read.tensor.axes[-1]: output.axes[-1]})
    outputs = (replace(output, body=substitute(output.body, {both: whole})),)
    return Setting(replace(main, outputs=outputs, addend=addend), device, None)


def _applies(task: Task, device: DeviceInfo) -> bool:
    suits = device.has_wgmma and suits_one_product(task.values)
    return suits and all(map(wgmma.has_views, _setting(task, device).problem.terms))


SCHEDULES = [
    Schedule(
        "conv2d_sum.wgmma",
        "net.conv_sum",
        _applies,
        lambda task, device, knobs: wgmma.stages(_setting(task, device), knobs),
        lambda task, device: wgmma.suggest(_setting(task, device)),
        experiments=lambda task, device: wgmma.experiments(_setting(task, device)),
    )
]
