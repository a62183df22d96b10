"""conv2d as an implicit matrix product: pixels are rows, output channels columns, and groups the batch.

On the `cpu`, `simt` and `small_batch` cores the `vector` knob (1, 2, 4, 8, 16) is the vectorization
factor of loads, arithmetic and stores; 1 is the scalar kernel. Tensor cores fix their own widths.
"""

from autotune.schedule.cores import CORES, schedule_for

SCHEDULES = [schedule_for("conv2d_nhwc", "conv2d", core) for core in CORES]
