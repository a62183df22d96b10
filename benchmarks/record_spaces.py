"""Measures every config of a few spaces, for search_quality.py to replay.

Usage: python benchmarks/record_spaces.py TARGET FOLDER [NAME...]
"""

import math
import random
import sys
from contextlib import closing
from pathlib import Path

from replay import RecordedSpace

from autotune import Task
from autotune.measure.local import LocalMeasurer
from autotune.runtime.targets import resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem

# Real templates on shapes that no suite lists, with fewer values of some knobs so that all configs can be run.
WGMMA = {
    "boxes": [1, 2],
    "tile_n": [32, 48, 64, 96, 128, 192, 256],
    "split_k": [1, 2, 4],
    "stages": [2, 4, 7],
    "store": ["tma"],
    "prefetch": [0, 4],
    "band": [1],
    "overlap": ["end"],
}
# The other way round: few tiles, and the knobs that set how a kernel starts and ends.
WGMMA_ENDS = {"tile_m": [64, 128], "tile_n": [64, 128], "boxes": [1], "split_k": [1], "stages": [2, 4], "band": [1]}
SIMT = {
    "vector": [2, 4],
    "tile_m": [32, 64, 128],
    "tile_n": [32, 64, 128],
    "thread_n": [4, 8],
    "thread_m": [4, 8],
    "tile_k": [8, 16],
    "split_k": [1, 3],
    "stages": [1, 3],
    "band": [1],
    "pack_a": [False],
    "pack_b": [True],
    "overlap": ["end"],
}
WINDOW = {"vector": [2, 4, 8], "threads": [64, 256], "rolled_axes": [0, 1, 2], "overlap": ["start", "end"]}
CPU = {
    "vector": [8, 16],
    "vectors": [1, 2, 3, 4],
    "rows": [2, 4, 6, 8, 12],
    "row_tiles": [1, 4, 32],
    "column_tiles": [1],
}
CPU |= {"unroll": [2], "order": ["down"], "pack_a": [False]}
HALF = "dtype=float16,weight=constant,bias=true"
SPACES = {
    "cuda": {
        "h100-dense": (f"dense:m=768,n=1536,k=1024,{HALF}", "dense.wgmma", WGMMA),
        "h100-conv3x3": (
            f"conv2d:n=4,h=40,w=40,ci=128,co=192,kernel=3,pad=1,{HALF},act=relu",
            "conv2d_nhwc.wgmma",
            WGMMA | {"boxes": [1, 3], "tile_n": [32, 64, 96, 192], "keep_weights": [False]},
        ),
        "h100-conv1x1": (
            f"conv2d:n=8,h=20,w=20,ci=768,co=384,kernel=1,{HALF},residual=add",
            "conv2d_nhwc.wgmma",
            WGMMA,
        ),
        "h100-shallow": (
            f"conv2d:n=8,h=48,w=48,ci=192,co=256,kernel=1,{HALF},act=silu",
            "conv2d_nhwc.wgmma",
            WGMMA_ENDS,
        ),
        "h100-float32": ("dense:m=640,n=768,k=512,weight=constant", "dense.simt", SIMT),
        "h100-depthwise": (
            f"conv2d:n=8,h=24,w=24,ci=384,co=384,kernel=5,pad=2,groups=384,{HALF},act=hardswish",
            "conv2d_depthwise.window",
            WINDOW,
        ),
        # Shapes so small that every value of every knob can be run.
        "h100-whole-conv1x1": (f"conv2d:n=8,h=40,w=40,ci=64,co=48,kernel=1,{HALF},act=relu", "conv2d_nhwc.wgmma", {}),
        "h100-whole-depthwise": (
            f"conv2d:n=8,h=20,w=20,ci=288,co=288,kernel=3,pad=1,groups=288,{HALF},act=relu6",
            "conv2d_depthwise.window",
            {},
        ),
    },
    "opencl": {"cpu-dense": ("dense:m=192,n=384,k=320", "dense.cpu", CPU)},
}
BATCH = 32


def record(measurer: LocalMeasurer, workload: str, schedule: str, allowed: dict) -> RecordedSpace:
    task = Task.parse(workload)
    candidates = list(Space(task, measurer.device, [schedule], allowed).grid())
    problem, fastest = random_problem(task.definition, 0), {}
    # A CPU shares its cores with other work, so there each config keeps its fastest of several passes.
    for _ in range(4 if measurer.shares_host else 1):
        order = random.sample(candidates, len(candidates))  # so that drift favours no knob
        futures = []
        for first in range(0, len(order), BATCH):
            futures += measurer.submit(problem, [each.plan.program() for each in order[first : first + BATCH]])
            futures[-1 if measurer.shares_host else max(0, first - 2 * BATCH)].result()
        for candidate, result in zip(order, (future.result() for future in futures), strict=True):
            if result.status == "ok":
                fastest[candidate] = min(result.median, fastest.get(candidate, math.inf))
            else:
                print(candidate.knobs, result, file=sys.stderr)
    measurer.forget(problem)
    knobs = list(dict.fromkeys(name for candidate in candidates for name in candidate.knobs))
    rows = [[*map(each.knobs.get, knobs), round(fastest.get(each, 0) * 1e9)] for each in candidates]
    return RecordedSpace(str(task), measurer.device, schedule, allowed, knobs, rows)


if __name__ == "__main__":
    target = resolve(sys.argv[1])
    with closing(LocalMeasurer(target, timeout=10)) as opened:
        for name in sys.argv[3:] or SPACES[target.kind]:
            recorded = record(opened, *SPACES[target.kind][name])
            recorded.save(Path(sys.argv[2], f"{name}.json.gz"))
            print(f"{name}: {len(recorded.rows)} configs, {len(recorded.seconds)} right")
