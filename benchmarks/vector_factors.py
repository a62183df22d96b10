"""The best time of conv2d_nhwc at each vectorization factor, and with the factor left to the search.

Usage: python benchmarks/vector_factors.py TARGET [TRIALS FOR A FACTOR] [TRIALS WITH THE FACTOR FREE]
"""

import statistics
import sys
import tempfile
from pathlib import Path

import autotune
from autotune.measure.harness import Harness
from autotune.measure.local import exclusive_use
from autotune.runtime.targets import open_device, resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem

target = resolve(sys.argv[1])
fixed_trials, free_trials = map(int, (sys.argv[2:] + ["32", "96"][len(sys.argv) - 2 :]))
device = open_device(target)
batch, schedule = (1, "conv2d_nhwc.cpu") if device.info.is_cpu else (8, "conv2d_nhwc.simt")
task = autotune.Task.parse(f"conv2d:n={batch},h=56,w=56,ci=64,co=64,kernel=3,pad=1,weight=constant,bias=true,act=relu")

winners = {}
with tempfile.TemporaryDirectory() as folder:
    for factor in (1, 2, 4, 8, 16, "free"):  # a log each, so that no search learns from another
        knobs, trials = (None, free_trials) if factor == "free" else ({"vector": factor}, fixed_trials)
        log = Path(folder, f"{factor}.log")
        [winners[factor]] = autotune.tune(
            task, str(target), trials, log, schedule=schedule, knobs=knobs, progress=False
        )

programs = [Space(task, device.info).restore(schedule, winner.knobs).plan.program() for winner in winners.values()]
with exclusive_use(target), device.current():
    binaries = [[device.compile(launch.source) for launch in program.launches] for program in programs]
    results = Harness(device, random_problem(task.definition, 0)).measure(programs, binaries, rounds=25)
print(f"{task} on {target} ({device.info.name})")
for (factor, winner), result in zip(winners.items(), results, strict=True):
    gain = statistics.median(results[0].seconds) / result.median
    print(f"factor {factor:>4}: {result.median * 1e6:9.1f} us, {gain:5.2f}x scalar (vector={winner.knobs['vector']})")
