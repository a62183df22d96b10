"""The knobs of each contraction core, shared by every template whose work is a sum of products."""

from autotune.schedule.cores.common import Core, schedule_for
from autotune.schedule.cores.cpu import CPU
from autotune.schedule.cores.mma import MMA
from autotune.schedule.cores.simt import SIMT
from autotune.schedule.cores.small_batch import SMALL_BATCH
from autotune.schedule.cores.wgmma import WGMMA

__all__ = ["CPU", "MMA", "SIMT", "SMALL_BATCH", "WGMMA", "Core", "schedule_for"]
