"""Tunes m=1..4096 for transformer layers, and times the result against kernels tuned for one size, and the vendor's.

Usage: python benchmarks/ranges.py FOLDER [LAYER...] [--trials 256] [--sizes 40] [--fixed-trials 96] [--target cuda]

The random sizes are dealt to the layers in turn. Every other one is drawn evenly, and the rest evenly in their
logarithm. Each size's own search goes on from the range's config and cost model.
"""

import argparse
import math
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import autotune
from autotune import Task
from autotune.dispatch.cover import logged_cover
from autotune.dispatch.records import from_logs
from autotune.jobs.side_by_side import time_side_by_side
from autotune.logs.best import LogIndex
from autotune.logs.files import read_logs
from autotune.runtime.targets import describe, resolve
from autotune.schedule.space import Space
from autotune.search.problems import RangeProblems

HIGHEST = 4096
SHARES = "{:.3f} of fixed, {:.3f} of the vendor's choice, {:.3f} of its best algorithm"
LAYERS = {
    "bert-qkv": "n=2304,k=768,dtype=float16,bias=true",
    "bert-out": "n=768,k=768,dtype=float16,bias=true",
    "bert-up": "n=3072,k=768,dtype=float16,bias=true",
    "bert-down": "n=768,k=3072,dtype=float16,bias=true",
    "llama-qkv": "n=6144,k=4096,dtype=bfloat16",
    "llama-out": "n=4096,k=4096,dtype=bfloat16",
    "llama-up": "n=14336,k=4096,dtype=bfloat16",
    "llama-down": "n=4096,k=14336,dtype=bfloat16",
}


def run_layer(name: str, sizes: list[tuple[str, int]], options: argparse.Namespace) -> list[tuple]:
    task, target, start = Task.parse(f"dense:m=1..{HIGHEST},{LAYERS[name]}"), resolve(options.target), time.monotonic()
    log = options.folder / f"{name}.log"
    [result] = autotune.tune(task, options.target, options.trials, log, progress=False)
    configs = {(each.schedule, str(each.knobs)) for each in result.cover}
    print(f"{name}: {result.trials} trials and {len(configs)} configs in {time.monotonic() - start:.0f} s", flush=True)
    fixed = [task.at({"m": m}) for _, m in sizes]
    if fixed:
        autotune.tune(fixed, options.target, options.fixed_trials, log, progress=False)
    device, logs, rows = describe(target), (LogIndex(read_logs([log])),), []
    program, problems = logged_cover(task, device, logs).program(), RangeProblems(task, seed=1)
    with ThreadPoolExecutor(1) as ahead:
        made = ahead.map(problems.at, [task.pointed({"m": m}) for _, m in sizes])
        for (draw, m), own, problem in zip(sizes, fixed, made, strict=True):
            programs = {"range": program.at({"m": m}), "fixed": from_logs(Space(own, device), logs).plan.program()}
            times, peers = time_side_by_side(own, target, problem, programs, False)
            vendors = {peer.name: peer.seconds for peer in peers if peer.is_vendor}
            ours, best = times["range"], min(vendors.values(), default=math.nan)
            rows.append((draw, times["fixed"] / ours, vendors.get("cublas", best) / ours, best / ours))
            print(f"{name:10} m={m:<5} {ours * 1e6:8.1f} us  {SHARES.format(*rows[-1][1:])}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the logs")
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    for option, default in {
        "trials": 256,
        "sizes": 40,
        "fixed-trials": 96,
        "at-once": 1,
        "seed": 0,
        "target": "cuda",
    }.items():
        parser.add_argument(f"--{option}", type=type(default), default=default)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    rng, dealt = random.Random(options.seed), []
    draws = {"even": lambda: rng.randint(1, HIGHEST), "logarithmic": lambda: round(HIGHEST ** rng.random())}
    for position, name in enumerate(options.layers):
        count = len(range(position, options.sizes, len(options.layers)))
        kinds = [list(draws)[(position + number) % 2] for number in range(count)]
        dealt.append((name, [(kind, draws[kind]()) for kind in kinds], options))
    with ProcessPoolExecutor(options.at_once, get_context("spawn")) as pool:  # they take turns on the device
        rows = [row for own in pool.map(run_layer, *zip(*dealt, strict=True)) for row in own]
    for kinds in ([*draws], *([each] for each in draws)):
        if own := [row for row in rows if row[0] in kinds]:
            means = (statistics.geometric_mean(row[column] for row in own) for column in (1, 2, 3))
            print(f"{len(own)} sizes, {' and '.join(kinds)}: {SHARES.format(*means)}")


if __name__ == "__main__":
    main()
