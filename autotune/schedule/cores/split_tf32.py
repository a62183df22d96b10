"""Knobs of the split_tf32 core: float32 accuracy on wgmma, as three TF32 products."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.codegen.kernels.gemm.packing import with_split_operands
from autotune.codegen.plan import Stage
from autotune.schedule.cores import wgmma
from autotune.schedule.cores.common import Core, Setting
from autotune.schedule.knobs import Config, Knobs

_MOST_OPERAND_BYTES = 1 << 29  # the parts take three times as much
# Tensor cores cut a sum short rather than round it, so its error would grow with k, not with its root.
_CHAIN_BYTES = 512


def _applies(setting: Setting) -> bool:
    problem = setting.problem
    fits = problem.a.tensor.nbytes + problem.b.tensor.nbytes <= _MOST_OPERAND_BYTES
    is_worth_it = setting.device.has_wgmma and setting.suits_split_operands(16) and fits
    return is_worth_it and not problem.targets and wgmma.has_views(with_split_operands(problem))


def _stages(setting: Setting, knobs: Knobs) -> list[Stage]:
    return wgmma.stages(replace(setting, problem=with_split_operands(setting.problem)), knobs, _CHAIN_BYTES)


def _suggest(setting: Setting) -> Iterator[Config]:
    configs = wgmma.suggest(replace(setting, problem=with_split_operands(setting.problem)))
    return ({**config, "group_rows": 64} for config in configs if int(config["tile_n"]) <= 128)


SPLIT_TF32 = Core("split_tf32", _applies, _stages, _suggest)
