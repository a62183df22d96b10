"""Runs a sample of every kind of CUDA kernel in one process, on buffers of their exact size.

compute-sanitizer --tool memcheck --padding 256 python tests/run_under_sanitizer.py
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from attention_cases import AWKWARD
from helpers import COPIES, DEPTHWISE, PRODUCTS, WINOGRAD, random_configs
from spelled_attention import spelled
from test_kernels_cuda import KINDS

from autotune.execute.arrays import kind_of
from autotune.execute.executor import Executor
from autotune.language.reference import evaluate
from autotune.runtime.targets import open_device, resolve
from autotune.schedule.attention import CORES

device = open_device(resolve("cuda"))
device._pool = None  # a pool's neighbouring allocations would hide an overrun
awkward = [
    *(
        (f"{workload},dtype=float16", core)
        for workload in PRODUCTS[::2]
        for core in ("wgmma", "mma", "simt", "small_batch")
    ),
    *((workload, "conv2d_winograd") for workload in WINOGRAD),
    *((workload, "conv2d_depthwise") for workload in DEPTHWISE),
    *((workload, "contiguous") for workload in COPIES),
]
wanted = [(workload, pattern, {}) for workload, pattern in awkward] + [kind[:3] for kind in KINDS]
for core in CORES:
    for keys in AWKWARD:
        wanted.append((f"attention:{keys},dtype=float16", f"attention.{core.name}", {}))
    wanted.append((f"attention:{AWKWARD[2]},dtype=bfloat16", f"attention.{core.name}", {"split_kv": 3}))
    window = spelled(sees="window", score="relative", layout="packed", group=2, kv=150, dtype="float16")
    wanted.append((window, f"sketch.attention.{core.name}", {}))
wanted.append(("attention:b=9,heads=16,q=70,kv=83,d=40,causal=true,dtype=float16", "wgmma", {"persistent": True}))
plans = [
    c.plan for workload, pattern, fixed in wanted for c in random_configs(workload, device.info, pattern, 1, **fixed)
]
programs = [plan.program() for plan in plans]
with ThreadPoolExecutor() as threads:
    list(threads.map(device.compile, (launch.source for program in programs for launch in program.launches)))
for plan, program in zip(plans, programs, strict=True):
    definition = plan.definition
    inputs = definition.random_inputs(0)
    x, want = next(iter(inputs.values())), evaluate(definition.output, inputs)
    got = Executor(device, program).run(kind_of(x), x, list(inputs.values()), want.shape, None)
    assert np.abs(got.astype(np.float64) - want).max() <= definition.tolerance * np.abs(want).max()
print(len(plans), "right")
