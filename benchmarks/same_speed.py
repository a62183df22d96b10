"""Times the shipped configs of each suite as another commit generates them, beside this tree's, in one run.

Usage: python benchmarks/same_speed.py save FILE    with the other commit installed; it needs no GPU
       python benchmarks/same_speed.py time FILE    with this one, on a card that has shipped records

A program that is the same in both counts as a ratio of one, and is not timed.
"""

import statistics
import sys
from collections import defaultdict, deque
from contextlib import closing
from pathlib import Path

import msgspec

from autotune import Task
from autotune.jobs.logged_devices import describe_logged
from autotune.logs.files import read_logs
from autotune.measure.local import LocalMeasurer
from autotune.runtime.targets import describe, resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem
from autotune.spec.program import Program

HERE = Path(__file__).parent
SUITES = ("resnet50-fp16", "dense-fp16", "dense-fp32", "conv3x3-fp32", "mobile-fp16", "contiguous")


def suite(name: str) -> set[str]:
    lines = (line.partition("#")[0].strip() for line in (HERE / f"workloads/{name}.txt").read_text().splitlines())
    return {str(Task.parse(line)) for line in lines if line}


def programs() -> dict[str, dict[str, Program]]:
    """By card, and then by workload."""
    wanted, found = set().union(*map(suite, SUITES)), defaultdict(dict)
    for record, _, _ in read_logs(sorted(HERE.parent.glob("tuning_logs/cuda-*.jsonl"))):
        if record.input.workload in wanted:
            space = Space(Task.parse(record.input.workload), describe_logged(record.input.target))
            program = space.restore(record.config.schedule, record.config.knobs).plan.program()
            found[record.input.target.device][record.input.workload] = program
    return found


def compare(saved: dict[str, dict[str, Program]]) -> None:
    card = describe(resolve("cuda")).name
    old = saved.get(card) or next(iter(saved.values()))  # the other commit may ship only a sibling's records
    new, ratios, begun = programs()[card], {}, deque()
    changed = [workload for workload in new if new[workload] != old[workload]]
    with closing(LocalMeasurer(resolve("cuda"), 30, 120)) as measurer:
        for workload in [*changed, None, None]:
            if workload:
                problem = random_problem(Task.parse(workload).definition, 0)
                begun.append((workload, problem, measurer.compare(problem, [old[workload], new[workload]])))
            if begun and (len(begun) > 2 or not workload):
                name, problem, future = begun.popleft()
                before, after = future.result()
                ratios[name] = before.median / after.median
                measurer.forget(problem)
        print(f"old time over new, on {card}")
    for name in SUITES:
        own = [ratios.get(workload, 1) for workload in suite(name) & new.keys()]
        timed = len(suite(name) & ratios.keys())
        print(
            f"{name:14} mean {statistics.geometric_mean(own):.3f}, lowest {min(own):.3f}: {timed} of {len(own)} differ"
        )


if __name__ == "__main__":
    action, file = sys.argv[1], Path(sys.argv[2])
    if action == "save":
        file.write_bytes(msgspec.msgpack.encode(programs()))
    else:
        compare(msgspec.msgpack.decode(file.read_bytes(), type=dict[str, dict[str, Program]]))
