"""Times the `nearest` fallback and the default config against the tuned one, on workloads that no donor log holds.

Usage: python benchmarks/nearest.py TUNED.log [--target T] [--donors LOG...]
The donors are the shipped records unless named. Those of a workload in TUNED.log, or of its twin, are left out.
Ranges are not timed.
"""

import argparse
import statistics
import time
from collections import deque
from contextlib import closing

from autotune.dispatch.nearest import nearest, twins_of
from autotune.dispatch.records import from_logs
from autotune.logs.best import LogIndex
from autotune.logs.files import read_logs
from autotune.logs.hub import shipped_logs
from autotune.measure.local import LocalMeasurer
from autotune.runtime.targets import describe, resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem


def choices(tuned: LogIndex, donors: LogIndex, device):
    """For each task: its tuned, nearest and default candidates, whether a record was adapted, and in what time."""
    tasks = [task for task in tuned.tasks() if not task.ranges and tuned.entries(task, device)]
    held_out = {str(each) for task in tasks for each in (task, *twins_of(task))}
    others = LogIndex(entry for entry in donors.best() if entry.record.input.workload not in held_out)
    for task in tasks:
        start = time.perf_counter()
        space = Space(task, device)
        adapted = nearest(space, [others])
        fallback = adapted.candidate if adapted else space.default
        seconds = time.perf_counter() - start
        yield task, (from_logs(space, (tuned,)), fallback, space.default), bool(adapted), seconds


def timings(measurer, chosen):
    """On a GPU, the next few tasks' references and kernels are made during a timing."""
    pending = deque()
    for number, (task, candidates, *_) in enumerate(chosen, 1):
        problem = random_problem(task.definition, seed=1)
        pending.append((problem, measurer.compare(problem, [candidate.plan.program() for candidate in candidates])))
        while len(pending) > (0 if measurer.shares_host or number == len(chosen) else 3):
            problem, future = pending.popleft()
            yield future.result()
            measurer.forget(problem)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("--target")
    parser.add_argument("--donors", nargs="+")
    options = parser.parse_args()
    target = resolve(options.target)
    device = describe(target)
    start = time.perf_counter()
    donors = LogIndex(read_logs(options.donors)) if options.donors else shipped_logs(device)
    reading = time.perf_counter() - start
    tuned = LogIndex(
        LogIndex(read_logs([options.log])).best()
    )  # its other trials would only slow the garbage collector
    chosen = list(choices(tuned, donors, device))  # before a compiler takes any core
    if not chosen:
        parser.error(f"{options.log} has no record of a fixed size for {device.name}")

    speeds = []
    print("tuned (us)  nearest  default  choice (ms)")
    with closing(LocalMeasurer(target, timeout=30, compile_timeout=120)) as measurer:
        for (task, _, is_adapted, seconds), results in zip(chosen, timings(measurer, chosen), strict=True):
            if failed := [result for result in results if result.status != "ok"]:
                raise SystemExit(f"{task}: {failed[0].status}: {failed[0].message}")
            tuned, fallback, default = (result.median for result in results)
            speeds.append((tuned / fallback, tuned / default))
            row = f"{tuned * 1e6:10.2f} {tuned / fallback:8.2f} {tuned / default:8.2f} {seconds * 1e3:12.1f}"
            print(f"{row}  {task}{'' if is_adapted else '  (no record adapted)'}", flush=True)
    for name, own in zip(("nearest", "default"), zip(*speeds, strict=True), strict=True):
        print(f"{name}: geometric mean {statistics.geometric_mean(own):.3f} of tuned speed, lowest {min(own):.2f}")
    times = [seconds * 1e3 for *_, seconds in chosen]
    print(f"choice: median {statistics.median(times):.1f} ms, longest {max(times):.1f} ms", end="; ")
    print(f"the first, which also indexes the donors, {times[0]:.1f} ms, after {reading * 1e3:.1f} ms to read them")


if __name__ == "__main__":
    main()
