"""conv2d_transpose as products whose rows are the input's pixels, and whose columns are phases and output channels."""

from collections.abc import Callable, Sequence

from autotune.codegen.kernels.gemm.phases import exact_products, filled_products
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.plan import Stage
from autotune.operators.task import Task
from autotune.schedule.cores import CORES, MMA, WGMMA, Core
from autotune.schedule.cores.common import Setting
from autotune.schedule.knobs import Knobs, closest_to
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo


def _schedule(template: str, products: Callable[[Task], Sequence[Contraction]], core: Core, is_sound: bool) -> Schedule:
    def settings(task: Task, device: DeviceInfo) -> list[Setting]:
        return [Setting(problem, device, task.precision) for problem in products(task)]

    def stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
        """The knobs are the first product's, and the others take the closest values that fit them."""
        first, *others = settings(task, device)
        found = core.stages(first, knobs)
        return found + [stage for each in others for stage in core.stages(each, Knobs(closest_to(knobs.values), {}))]

    return Schedule(
        f"{template}.{core.name}",
        "conv2d_transpose",
        applies=lambda task, device: any(map(core.applies, settings(task, device)[:1])),
        stages=stages,
        suggest=lambda task, device: core.suggest(settings(task, device)[0]),
        may_be_default=is_sound,
    )


SCHEDULES = [
    *(_schedule("conv2d_transpose_phases", exact_products, core, is_sound=True) for core in CORES),
    # For cores so quick that launches count. Its zero weights spread a NaN, so only a checked trial may choose it.
    *(_schedule("conv2d_transpose_filled", filled_products, core, is_sound=False) for core in (WGMMA, MMA)),
]
