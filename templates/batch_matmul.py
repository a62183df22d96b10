"""batch_matmul: dense with a batch axis, which the tile order walks."""

from autotune.schedule.cores import CORES, schedule_for

SCHEDULES = [schedule_for("batch_matmul", "batch_matmul", core) for core in CORES]
