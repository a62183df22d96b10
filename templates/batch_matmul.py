"""batch_matmul: dense with a batch axis, which the tile order walks."""

from autotune.schedule.cores import CPU, MMA, SIMT, SMALL_BATCH, WGMMA, schedule_for

SCHEDULES = [schedule_for("batch_matmul", "batch_matmul", core) for core in (WGMMA, MMA, SIMT, CPU, SMALL_BATCH)]
