"""The knobs of each attention core, shared by the templates and the sketch rule."""

from collections.abc import Callable

from autotune.codegen.kernels.attention.problem import Attention
from autotune.operators.task import Task
from autotune.schedule.attention.common import Core
from autotune.schedule.attention.cpu import CPU
from autotune.schedule.attention.mma import MMA
from autotune.schedule.attention.simt import SIMT
from autotune.schedule.attention.wgmma import WGMMA
from autotune.schedule.registry import Schedule

CORES = (WGMMA, MMA, SIMT, CPU)


def schedules_for(template: str, op: str, problem_of: Callable[[Task], Attention]) -> list[Schedule]:
    """One for each core."""

    def schedule(core: Core) -> Schedule:
        return Schedule(
            f"{template}.{core.name}",
            op,
            applies=lambda task, device: core.applies(problem_of(task), device),
            stages=lambda task, device, knobs: core.stages(problem_of(task), device, knobs),
            suggest=lambda task, device: core.suggest(problem_of(task), device),
        )

    return list(map(schedule, CORES))
