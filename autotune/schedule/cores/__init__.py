"""The knobs of each contraction core, shared by every template whose work is a sum of products."""

from autotune.schedule.cores.common import Core, schedule_for
from autotune.schedule.cores.cpu import CPU
from autotune.schedule.cores.decoding_wgmma import DECODING_WGMMA
from autotune.schedule.cores.mma import MMA, SPLIT_MMA
from autotune.schedule.cores.simt import SIMT
from autotune.schedule.cores.small_batch import SMALL_BATCH, SMALL_BATCH_MMA
from autotune.schedule.cores.split_tf32 import SPLIT_TF32
from autotune.schedule.cores.wgmma import WGMMA

CORES = (WGMMA, SPLIT_TF32, MMA, SPLIT_MMA, SIMT, CPU, SMALL_BATCH)

__all__ = ["CORES", "CPU", "DECODING_WGMMA", "MMA", "SIMT", "SMALL_BATCH_MMA", "WGMMA", "Core", "schedule_for"]
