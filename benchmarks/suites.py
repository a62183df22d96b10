"""Tunes and benchmarks the suites that docs/performance.md reports.

Usage: python benchmarks/suites.py {tune,bench,report} FOLDER [SUITE...] [--seed S] [--trials N]
"""

import argparse
import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from random_layers import layers

import autotune
from autotune.cli.sources import read_tasks
from autotune.jobs.bench import bench
from autotune.logs.best import LogIndex
from autotune.logs.files import read_logs
from autotune.runtime.targets import resolve

WORKLOADS = Path(__file__).with_name("workloads")
LARGE_DENSE = "dense:m=2048,n=2048,k=2048"
ONE_TOKEN = [
    f"dense:m=1,n={n},k={k},weight_dtype=uint4,group=128" for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))
]
ENCODERS = [
    "b=8,heads=12,q=197,kv=197,d=64",
    "b=8,heads=12,q=128,kv=128,d=64",
    "b=32,heads=12,q=384,kv=384,d=64",
    "b=32,heads=12,q=128,kv=128,d=32",
    "b=8,heads=8,q=600,kv=600,d=32",
    "b=4,heads=12,q=1500,kv=1500,d=64",
]


class Suite(NamedTuple):
    sources: list[str]
    target: str = "cuda"
    schedule: str | None = None
    trials: int = 96
    knobs: dict | None = None


def suites(seed: int) -> dict[str, Suite]:
    files = {path.stem: [str(path)] for path in WORKLOADS.glob("*.txt")}
    on_cuda = ("resnet50-fp16", "dense-fp16", "dense-fp32", "conv3x3-fp32", "mobile-fp16", "contiguous", "attention")
    return {name: Suite(files[name]) for name in (*on_cuda, "conv-transpose", "quantized", "other-copies")} | {
        "random-layers": Suite([str(task) for task in layers(seed)]),
        "opencl-dense": Suite([LARGE_DENSE], "opencl:gpu"),
        "opencl-dense-plain": Suite([LARGE_DENSE], "opencl:gpu", "simt", knobs={"loader": "registers"}),
        "opencl-conv3x3": Suite(files["conv3x3-fp32"], "opencl:gpu", "conv2d_nhwc"),
        "mma": Suite(files["mma"], schedule="mma", trials=48),
        "cpu": Suite(files["cpu"], "opencl:cpu"),
        "cpu-quantized": Suite(ONE_TOKEN, "opencl:cpu", trials=16),
        "cpu-attention": Suite([f"attention:{sizes}" for sizes in ENCODERS], "opencl:cpu", trials=48),
    }


def report(name: str, rows: list[dict]) -> None:
    if untuned := [row["workload"] for row in rows if row["tuned"] is None]:
        print(f"{name}: not tuned yet: {', '.join(untuned)}")
        return
    for row in rows:
        peers = row.get("vendors", {}) | row["others"]
        others = "".join(f", {peer} {seconds * 1e6:.1f}" for peer, seconds in peers.items() if peer != row["peer"])
        times = f"{row['tuned'] * 1e6:8.2f} us, {row['peer']} {row['peer_seconds'] * 1e6:.2f}{others}"
        print(f"  {row['ratio']:.2f} {times}  {row['schedule']}  {row['workload']}")
    summary = f"{name}: lowest {min(row['ratio'] for row in rows):.2f}"
    for label, key in (("tuned", "tuned"), ("default", "default"), ("no dependent launch", "without_dependent_launch")):
        if rows[0][key]:
            summary += f", {label} {statistics.geometric_mean(row['peer_seconds'] / row[key] for row in rows):.2f}"
    speeds = [row["tuned"] / row["fallback"] for row in rows]
    print(summary)
    print(f"  untuned: {statistics.geometric_mean(speeds):.3f} of that, from {min(speeds):.2f} to {max(speeds):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("tune", "bench", "report"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0, help="of the random layers")
    parser.add_argument("--trials", type=int, help="in place of each suite's own")
    options = parser.parse_args()
    known = suites(options.seed)
    for name in options.names or known:
        suite, log, results = known[name], options.folder / f"{name}.log", options.folder / f"{name}.json"
        tasks = read_tasks(suite.sources)
        if options.step == "tune":
            trials = options.trials or suite.trials
            autotune.tune(tasks, suite.target, trials, log, schedule=suite.schedule, knobs=suite.knobs)
            continue
        if options.step == "bench":
            logs, target = LogIndex(read_logs([log])), resolve(suite.target)
            rows = [asdict(bench(task, target, logs, with_torch_compile=name == "mobile-fp16")) for task in tasks]
            results.write_text(json.dumps(rows, indent=1))
        report(name, json.loads(results.read_text()))


main()
