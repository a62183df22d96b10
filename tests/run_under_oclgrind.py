"""Runs GPU-style kernels on the simulator, which reports overruns and races on stderr."""

import sys
from dataclasses import replace

from helpers import as_gpu, random_configs, space_of

from autotune.execute.arrays import kind_of
from autotune.execute.executor import Executor
from autotune.language.reference import evaluate
from autotune.runtime import opencl

WORKLOADS = {
    "dense:m=19,n=21,k=70,bias=true,residual=add": ("simt", "small_batch"),
    "dense:m=24,n=32,k=64,weight=constant": ("simt", "small_batch"),
    "conv2d:n=1,h=5,w=6,ci=8,co=12,kernel=3,stride=2x1,pad=1": ("conv2d_nhwc.simt", "small_batch"),
    "conv2d:n=1,h=5,w=6,ci=8,co=8,kernel=3,pad=1,groups=4": ("conv2d_nhwc.simt", "conv2d_depthwise"),
    "attention:b=1,heads=2,kv_heads=1,q=9,kv=40,d=6,causal=true": ("attention.simt",),
}

device = opencl.OpenCLDevice(next(filter(opencl.is_simulator, opencl.all_devices())))
info = replace(as_gpu(device.info), shared_bytes=device.info.shared_bytes, max_threads=64)
candidates = [
    c for workload, names in WORKLOADS.items() for name in names for c in random_configs(workload, info, name, 2)
]
if "--drop-barriers" in sys.argv:
    candidates = [space_of("dense:m=8,n=8,k=16", info, "simt").default]
right = 0
for candidate in candidates:
    program, definition = candidate.plan.program(), candidate.plan.definition
    if "--drop-barriers" in sys.argv:
        launches = (
            replace(each, source=each.source.replace("barrier(CLK_LOCAL_MEM_FENCE);", "")) for each in program.run
        )
        program = replace(program, run=tuple(launches))
    inputs = definition.random_inputs(0)
    x, want = next(iter(inputs.values())), evaluate(definition.output, inputs)
    got = Executor(device, program).run(
        kind_of(x), x, [inputs[each.name] for each in program.with_role("input", "constant")], want.shape, None
    )
    right += abs(got - want).max() <= definition.tolerance * abs(want).max()
print(right, "right")
