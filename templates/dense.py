"""dense: `x[m, k] @ w[n, k].T` is a contraction as it stands, so each core's knobs apply unchanged."""

from autotune.schedule.cores import CORES, DECODING_WGMMA, SMALL_BATCH_MMA, schedule_for

SCHEDULES = [schedule_for("dense", "dense", core) for core in (*CORES, DECODING_WGMMA, SMALL_BATCH_MMA)]
