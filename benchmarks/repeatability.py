"""Tunes one workload five times from scratch, then times the five winners afresh, side by side.

Usage: python benchmarks/repeatability.py [WORKLOAD] [--target T]
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import autotune
from autotune.measure.local import LocalMeasurer
from autotune.runtime.targets import resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem

LAYER = "conv2d:n=8,h=28,w=28,ci=128,co=128,kernel=3,pad=1,dtype=float16,weight=constant,bias=true,act=relu"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", nargs="?", default=LAYER)
parser.add_argument("--target")
options = parser.parse_args()
task = autotune.Task.parse(options.workload)
with tempfile.TemporaryDirectory() as folder:
    logs = [Path(folder, f"{seed}.log") for seed in range(5)]
    winners = [
        autotune.tune(task, options.target, log=log, seed=seed, progress=False)[0] for seed, log in enumerate(logs)
    ]
with closing(LocalMeasurer(resolve(options.target), timeout=10)) as measurer:
    programs = [Space(task, measurer.device).restore(each.schedule, each.knobs).plan.program() for each in winners]
    fresh = [each.median for each in measurer.compare(random_problem(task.definition, 9), programs).result()]
for winner, seconds in zip(winners, fresh, strict=True):
    print(f"logged {winner.seconds * 1e6:.2f} us, now {seconds * 1e6:.2f} us: {winner.schedule} {winner.knobs}")
drift = max(abs(seconds / winner.seconds - 1) for winner, seconds in zip(winners, fresh, strict=True))
print(f"The slowest is {max(fresh) / min(fresh) - 1:.1%} over the fastest; at most {drift:.1%} from the logged times")
