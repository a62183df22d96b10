"""Says what limits the kernels that would run for some workloads, from Nsight Compute's counters.

Usage: python benchmarks/ncu_profile.py SOURCE... [--log LOG]
Each kernel runs alone and with cold caches, so its time is longer than in a benchmark.
"""

import argparse
import csv
import subprocess
import sys
from contextlib import nullcontext

import autotune
from autotune.cli.sources import read_tasks
from autotune.dispatch.choice import choose
from autotune.execute.executor import Executor
from autotune.runtime.base import as_bytes
from autotune.runtime.targets import describe, open_device, resolve

PEAK = "avg.pct_of_peak_sustained_elapsed"
# Each column's counter, and the unit that it is shown in.
COLUMNS = {
    "us": ("gpu__time_duration.sum", 1e3),
    "tensor %": (f"sm__pipe_tensor_cycles_active.{PEAK}", 1),
    "issue %": (f"sm__inst_issued.{PEAK}", 1),
    "memory %": (f"dram__throughput.{PEAK}", 1),
    "L2 %": (f"lts__throughput.{PEAK}", 1),
    "L2 reads MB": ("l1tex__m_xbar2l1tex_read_bytes.sum", 1e6),
}


def launch_once(task, program) -> None:
    device = open_device(resolve("cuda"))
    with device.current():
        memory = {buffer.name: device.allocate(buffer.nbytes) for buffer in program.buffers}
        for name, array in task.definition.random_inputs(0).items():
            device.upload(memory[name].handle, as_bytes(array))
        executor, handles = Executor(device, program), {name: each.handle for name, each in memory.items()}
        executor.prepare(handles, device.stream)
        executor.launch(handles, device.stream)
        device.synchronize(device.stream)


def counters() -> list[dict[str, str]]:
    """Of each launch of this same command, in order."""
    metrics = ",".join(metric for metric, _ in COLUMNS.values())
    ncu = ["ncu", "--clock-control", "none", "--csv", "--page", "raw", "--print-units", "base", "--metrics", metrics]
    done = subprocess.run([*ncu, sys.executable, *sys.argv, "--launch"], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return [row for row in csv.DictReader(line for line in done.stdout.splitlines() if line[:1] == '"') if row["ID"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--log")
    parser.add_argument("--launch", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    device = describe(resolve("cuda"))
    with autotune.apply_best(options.log) if options.log else nullcontext():
        programs = {task: choose(task, device, "cuda")[1].plan.program() for task in read_tasks(options.sources)}
    if options.launch:
        for task, program in programs.items():
            launch_once(task, program)
        return
    rows = iter(counters())
    print(*(f"{name:>11}" for name in COLUMNS))
    for task, program in programs.items():
        print(task)
        for row in [next(rows) for _ in program.launches][len(program.prepare) :]:
            values = (float(row[metric].replace(",", "")) / unit for metric, unit in COLUMNS.values())
            print(*(f"{value:11.1f}" for value in values), "", row["Kernel Name"])


if __name__ == "__main__":
    main()
