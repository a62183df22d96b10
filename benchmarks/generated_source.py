"""Prints the programs of every shipped and pinned record, or compares them between two commits. It needs no GPU.

Usage: python benchmarks/generated_source.py [--random 300]                       prints this tree's
       python benchmarks/generated_source.py OLD [NEW] [--random 300] [--diffs 3]  compares

OLD and NEW are commits, or files of what was printed. NEW is this tree by default. `--random` adds that many random
workloads, each with a config of every schedule on one of several devices. The exit status is 1 if any program differs
in more than its names and comments.
"""

import argparse
import difflib
import os
import random
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADING = "\n=== "
DECLARED = re.compile(r"\b(?:unsigned |const )*(?:u?(?:char|short|int|long)|float|unsigned|[ufb]+\d+x\d+)\d*\*? (\w+)")


def configs(tree: Path, workloads: int) -> Iterator[tuple[str, object]]:
    sys.path[:0] = [str(tree), str(tree / "tests"), str(tree / "benchmarks")]
    from helpers import H100, NVIDIA_OPENCL, as_gpu, device_of
    from random_workloads import random_workload

    from autotune import Task
    from autotune.logs.files import read_logs
    from autotune.schedule.space import Space

    for definitions in ("examples/definitions.py", "benchmarks/plain_definitions.py"):
        runpy.run_path(str(tree / definitions))
    for entry in read_logs([*sorted(tree.glob("tuning_logs/*.jsonl")), tree / "tests/promises/version1.jsonl"]):
        task, config = Task.parse(entry.record.input.workload), entry.record.config
        space = Space(task, device_of(entry.record.input.target))
        yield f"{task} on {space.device.kind} {space.device.name}", space.restore(config.schedule, config.knobs)
    cpu = replace(NVIDIA_OPENCL, name="CPU", is_cpu=True, vector_lanes=16, capability=0, compute_units=2)
    older = [replace(H100, name=f"sm_{each}", capability=each, shared_bytes=64 << 10) for each in (75, 80)]
    devices = [H100, H100, H100, *older, NVIDIA_OPENCL, replace(as_gpu(cpu), name="GPU"), cpu]
    for number in range(workloads):
        rng, device = random.Random(number), devices[number % len(devices)]
        task = random_workload(rng, not device.is_cpu and rng.random() < 0.4)
        for schedule in Space(task, device).schedules:
            for candidate in Space(task, device, [schedule.name]).sample(random.Random(number), 1, 100):
                yield f"{task} on {device.kind} {device.name}", candidate


def show(tree: Path, workloads: int) -> None:
    for label, candidate in configs(tree, workloads):
        program = candidate.plan.program()
        print(f"{HEADING}{label}: {candidate.schedule.name} {candidate.knobs}")
        print(*(f"{each.role} {each.name}: {each.nbytes}" for each in program.buffers), sep="\n")
        for each in program.launches:
            print(each.arguments, each.grid, each.block, each.shared_bytes, each.cluster, each.dependent)
            print(each.source)


def printed(version: str | None, workloads: int) -> dict[str, str]:
    if version and Path(version).is_file():
        text = Path(version).read_text()
    else:
        with tempfile.TemporaryDirectory() as folder:
            tree = Path(folder) if version else ROOT
            if version:
                archive = subprocess.check_output(["git", "archive", version], cwd=ROOT)
                subprocess.run(["tar", "x"], input=archive, cwd=tree, check=True)
                for package in ("templates", "tuning_logs"):  # as they are installed
                    os.symlink(tree / package, tree / "autotune" / package)
            command = [sys.executable, __file__, "--tree", tree, "--random", str(workloads)]
            text = subprocess.check_output(command, text=True)
    return dict(each.split("\n", 1) for each in text.split(HEADING)[1:])


def without_names(program: str) -> str:
    """With no comments, and with variables numbered in the order of their first use."""
    declared, numbers = set(DECLARED.findall(program)), {}

    def renamed(word: re.Match[str]) -> str:
        return numbers.setdefault(word[0], f"v{len(numbers)}") if word[0] in declared else word[0]

    return re.sub(r"\b[A-Za-z_]\w*", renamed, re.sub(r"\s*//.*", "", program))


def compare(old: dict[str, str], new: dict[str, str], diffs: int) -> int:
    tally, schedules = Counter({"in only one": len(old.keys() ^ new.keys())}), Counter()
    for label in (each for each in old if each in new):
        if old[label] == new[label] or without_names(old[label]) == without_names(new[label]):
            tally["the same" if old[label] == new[label] else "the same but for names"] += 1
            continue
        tally["different"] += 1
        schedules[label.partition(": ")[2].partition(" ")[0]] += 1
        if tally["different"] <= diffs:
            print(
                *difflib.unified_diff(old[label].split("\n"), new[label].split("\n"), label, n=2, lineterm=""), sep="\n"
            )
    print(", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    print(*(f"  {count} of {schedule}" for schedule, count in schedules.most_common()), sep="\n")
    return int(tally["different"] + tally["in only one"] > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", nargs="?")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--random", type=int, default=0)
    parser.add_argument("--diffs", type=int, default=3, help="how many differences to show")
    parser.add_argument("--tree", type=Path, default=ROOT, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.old:
        sys.exit(compare(printed(options.old, options.random), printed(options.new, options.random), options.diffs))
    show(options.tree, options.random)
