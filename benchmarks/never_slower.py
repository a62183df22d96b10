"""Tunes workloads that have no shipped record, then times each winner afresh beside what runs untuned.

Usage: python benchmarks/never_slower.py [SOURCE...] [--target T] [--count N] [--seconds S] [--trials N] [--seed N]
With no SOURCE it draws random layers.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from random_layers import layers

import autotune
from autotune.cli.sources import read_tasks
from autotune.dispatch.choice import fallback
from autotune.measure.local import LocalMeasurer
from autotune.runtime.targets import describe, resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem
from autotune.search.task_search import TuneResult

AT_ONCE = 3  # as many as a search overlaps


def slowdown(measurer: LocalMeasurer, result: TuneResult) -> float:
    space = Space(result.task, measurer.device)
    pair = [each.plan.program() for each in (space.restore(result.schedule, result.knobs), fallback(space).candidate)]
    problem, ratios = random_problem(result.task.definition, seed=9), []
    for order in (1, -1):  # a place in the turns, or in memory, must not decide it
        tuned, untuned = measurer.compare(problem, pair[::order]).result()[::order]
        ratios.append(tuned.median / untuned.median)
    measurer.forget(problem)
    return statistics.geometric_mean(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help="workloads, or files of them")
    parser.add_argument("--target")
    parser.add_argument("--count", type=int, default=76, help="the most workloads")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no further tuning after this long")
    parser.add_argument("--trials", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    end, target = time.monotonic() + options.seconds, resolve(options.target)
    device = describe(target)
    given = read_tasks(options.sources) if options.sources else layers(options.seed, 2 * options.count)
    results = []
    unshipped = (task for task in given if fallback(Space(task, device)).origin != "shipped")
    tasks = itertools.islice(unshipped, options.count)
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end and (batch := list(itertools.islice(tasks, AT_ONCE))):
            log = Path(folder, f"{len(results)}.log")
            results += autotune.tune(batch, options.target, options.trials, log, options.seed, progress=False)
    if not results:
        parser.error("every workload has a shipped record")
    ratios = []
    print("tuned time over untuned")
    with closing(LocalMeasurer(target, timeout=30)) as measurer:
        for result in results:
            ratios.append(slowdown(measurer, result))
            print(f"{ratios[-1]:6.3f}  {result.task}", flush=True)
    print(f"{sum(ratio > 1.03 for ratio in ratios)} of {len(ratios)} are over 3% slower than untuned", end="; ")
    print(f"the worst takes {max(ratios):.3f} of the time, the geometric mean {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
