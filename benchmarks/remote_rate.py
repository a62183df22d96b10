"""Trials a second of `autotune tune` on remote devices, all on loopback.

rpc   a real device behind a server, against the same device used directly, each from an empty compile cache
dask  1 to 8 Dask workers with SIMULATED devices
"""

import argparse
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from remote_helpers import WORKLOAD, Processes, ready

from autotune.logs.files import read_logs


def rates(arguments, folder):
    """Trials, and their rate: from the first record to the last trial's, and over the whole command."""
    log, start = Path(folder, "rate.log"), time.time()
    command = [sys.executable, "-m", "autotune", "tune", *map(str, arguments), "--log", log]
    done = subprocess.run(command, env=os.environ | {"AUTOTUNE_CACHE_DIR": folder}, capture_output=True, text=True)
    seconds = time.time() - start
    if done.returncode:
        sys.exit(done.stderr)
    ends = [entry.record.result.time for entry in read_logs([log]) if not entry.record.result.confirmed]
    return len(ends), (len(ends) - 1) / (max(ends) - min(ends)), len(ends) / seconds


def rpc(options):
    os.environ["AUTOTUNE_TOKEN"] = secrets.token_hex()
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own, which would favour the later run
    found = {"local": [], "rpc": []}
    for seed in range(options.repeats):
        common = [*options.sources, "--target", options.target, "--trials", options.trials, "--seed", seed]
        common += ["--tuner", options.tuner, *(["--time-budget", options.time_budget] if options.time_budget else [])]
        for way in sorted(found, reverse=seed % 2 == 1):
            with tempfile.TemporaryDirectory() as cache, Processes() as processes:
                where = []
                if way == "rpc":
                    where = ["--rpc", processes.server("--target", options.target, AUTOTUNE_CACHE_DIR=cache).address]
                trials, steady, whole = rates(common + where, cache)
            found[way].append((steady, whole))
            print(f"{way:5} {trials} trials: {steady:.2f} a second, {whole:.2f} with start-up and finals", flush=True)
    local, remote = ([statistics.mean(column) for column in zip(*runs, strict=True)] for runs in found.values())
    print(f"rpc / local: {remote[0] / local[0]:.0%}, {remote[1] / local[1]:.0%} with start-up and finals")


def dask(options):
    print(f"SIMULATED devices, {options.seconds:g} s a trial, {options.trials} trials for each worker")
    first = None
    with Processes() as processes:
        scheduler, started = processes.scheduler(), 0
        for count in sorted(options.workers):
            new = [processes.simulated_worker(scheduler, "--seconds", options.seconds) for _ in range(count - started)]
            started += len(list(map(ready, new)))
            arguments = [WORKLOAD, "--cluster", scheduler.address, "--tuner", options.tuner]
            with tempfile.TemporaryDirectory() as folder:
                _, steady, whole = rates([*arguments, "--trials", options.trials * count], folder)
            first = first or (steady / count, whole / count)
            print(
                f"{count} simulated: {steady:.2f} trials a second, scaling {steady / count / first[0]:.0%}; "
                f"with start-up and finals {whole:.2f}, {whole / count / first[1]:.0%}",
                flush=True,
            )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
modes = parser.add_subparsers(required=True)
one, many = modes.add_parser("rpc"), modes.add_parser("dask")
one.add_argument("sources", nargs="+", help="workloads, or files of them")
one.add_argument("--target", default="cuda")
one.add_argument("--trials", type=int, default=96, help="for each workload")
one.add_argument("--time-budget", help="for each run")
one.add_argument("--repeats", type=int, default=1, help="pairs of runs, in alternating order")
many.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
many.add_argument("--trials", type=int, default=48, help="for each worker")
many.add_argument("--seconds", type=float, default=0.25, help="that a simulated trial takes")
for mode, run in ((one, rpc), (many, dask)):
    mode.add_argument("--tuner", default="xgb")
    mode.set_defaults(run=run)
chosen = parser.parse_args()
chosen.run(chosen)
