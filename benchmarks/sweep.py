"""Checks random pairs of workload and legal config. Any failure is a fault of the generator.

Usage: python benchmarks/sweep.py TARGET [--pairs 2000] [--time-budget 30m] [--seed S] [--as-gpu] [--ranges] [--emulate]

Each workload gets its default config, its `nearest` one, and random ones of all its schedules in turn. With a TARGET
such as sm_86 the kernels are only compiled, for a card of that generation, or with --emulate run on the CPU by
tests/cuda_emulator. The exit status is 1 after any failure.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import sys
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from multiprocessing.pool import Pool
from pathlib import Path

from random_workloads import KINDS, random_workload, within_ranges

from autotune.dispatch.nearest import nearest
from autotune.jobs.logged_devices import describe_logged
from autotune.logs.hub import shipped_logs
from autotune.logs.record import Target
from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Measurement, Problem
from autotune.runtime.base import usable_cores
from autotune.runtime.targets import resolve
from autotune.schedule.space import Candidate, Space
from autotune.search.problems import random_problem
from autotune.spec.device import DeviceInfo
from autotune.spec.durations import parse_seconds
from autotune.spec.errors import AutotuneError, CompileError, DeviceError, missing_extra
from autotune.spec.program import Program

CARDS = {
    "sm_75": ("Tesla T4", 40),
    "sm_80": ("NVIDIA A100", 108),
    "sm_86": ("NVIDIA A10", 72),
    "sm_89": ("NVIDIA L4", 58),
    "sm_90": ("NVIDIA H100", 132),
    "sm_100": ("NVIDIA B200", 148),
    "sm_120": ("NVIDIA GeForce RTX 5090", 170),
}
# What --as-gpu poses as, from a phone's GPU to a desktop's: compute units, threads a block, KB of shared memory.
OPENCL_GPUS = ((2, 64, 16), (4, 128, 16), (8, 256, 32), (24, 256, 64), (40, 1024, 48))
_TESTS = Path(__file__).resolve().parents[1] / "tests"
_DRAWN = runpy.run_path(str(_TESTS / "random_definitions.py"))
DEFINITIONS = {"definition": _DRAWN["drawn"], "typed": _DRAWN["drawn_typed"]}
WEIGHTS = KINDS | {"definition": 2, "typed": 5}
EMULATED_UNITS = (2, 3, 8)  # so few that a small workload has several tiles for each
LEAST_CONFIGS = 6  # random ones, for a workload with fewer schedules
LARGE_SHARE = 0.25  # of the workloads, on a GPU
SLOWEST_SECONDS = 0.02  # by the estimate: a slower config would hold up the device and show no more


@dataclass
class Pair:
    origin: str  # "default", "nearest" or "random"
    schedule: str
    knobs: dict
    program: Program | None = None
    result: Measurement | None = None  # until it is known


@dataclass
class Case:
    """A workload and its configs, made in another process."""

    workload: str
    dtype: str
    device: DeviceInfo
    pairs: list[Pair] = field(default_factory=list)
    problem: Problem | None = None  # with bytes in place of memory views, which cannot be pickled


def as_gpu(device: DeviceInfo, rng: random.Random) -> DeviceInfo:
    units, threads, shared_kb = rng.choice(OPENCL_GPUS)
    limits = {"compute_units": units, "max_threads": min(threads, device.max_threads), "shared_bytes": shared_kb << 10}
    return replace(device, name=f"GPU({units}, {threads}, {shared_kb})", is_cpu=False, vector_lanes=1, **limits)


def candidates(space: Space, rng: random.Random) -> Iterator[tuple[str, Candidate]]:
    yield "default", space.default
    if adapted := not space.task.ranges and nearest(space, [shipped_logs(space.device)]):
        yield "nearest", adapted.candidate
    schedules = rng.sample(space.schedules, len(space.schedules))
    for schedule in itertools.islice(itertools.cycle(schedules), max(len(schedules), LEAST_CONFIGS)):
        alone = copy(space)
        alone.schedules = [schedule]
        drawn = (each for _ in range(8) for each in alone.sample(rng, 1, 100))
        if quick := next((each for each in drawn if each.plan.estimated_seconds < SLOWEST_SECONDS), None):
            yield "random", quick


def compiled(program: Program, device: DeviceInfo) -> Measurement:
    from autotune.runtime.nvrtc import compile_with_log

    try:
        for launch in program.launches:
            compile_with_log(launch.source, device.architecture)
    except CompileError as error:
        return Measurement("compile_error", message=str(error))
    return Measurement("ok")


def emulated(program: Program, problem: Problem) -> Measurement:
    from cuda_emulator import complaint

    message = complaint(program, problem)
    return Measurement("wrong_result", message=message) if message else Measurement("ok")


def make_case(number: int, device: DeviceInfo, options: argparse.Namespace) -> Case:
    rng = random.Random(f"{options.seed} {number}")
    is_large = not (device.is_cpu or options.emulate) and rng.random() < LARGE_SHARE
    kind = rng.choice(options.kind) if options.kind else rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
    task = DEFINITIONS[kind](rng.randrange(10**6)) if kind in DEFINITIONS else random_workload(rng, is_large, kind)
    device = as_gpu(device, rng) if options.as_gpu else device
    if options.emulate:
        device = replace(device, name=f"{device.name}({(units := rng.choice(EMULATED_UNITS))})", compute_units=units)
    is_run = options.emulate or options.target not in CARDS
    problem = random_problem(task.definition, options.seed) if is_run else None
    dtype = task.values.get("precision") or task.definition.output.dtype
    case = Case(str(task), "typed" if kind == "typed" else "bytes" if task.op == "contiguous" else dtype, device)
    try:
        space = Space(within_ranges(task, rng) if options.ranges else task, device, options.schedule or ())
        case.workload = space.task.title
        if kind == "spelled":  # its unfused sketches are many, and hold nothing that other kinds lack
            sound = [each for each in space.schedules if each.may_be_default]
            space.schedules = rng.sample(sound, min(len(sound), LEAST_CONFIGS))
        drawn = [*candidates(space, rng)] if not options.schedule or space.sample(rng, 1, 500) else []
        for origin, candidate in {c.key: (o, c) for o, c in drawn[::-1]}.values():
            case.pairs.append(pair := Pair(origin, candidate.schedule.name, candidate.knobs))
            pair.program = candidate.plan.program().at(space.task.point or {})
            if options.target in CARDS:
                pair.result = emulated(pair.program, problem) if problem else compiled(pair.program, device)
    except Exception:
        case.pairs = case.pairs or [Pair("default", "none", {})]
        case.pairs[-1].result = Measurement("compile_error", message=traceback.format_exc(-3))
    if options.target not in CARDS:
        inputs = {name: bytes(data) for name, data in problem.inputs.items()}
        case.problem = replace(problem, inputs=inputs, expected=bytes(problem.expected))
    return case


def made_cases(pool: Pool, ahead: int, device: DeviceInfo, options: argparse.Namespace) -> Iterator[Case]:
    making = (pool.apply_async(make_case, (number, device, options)) for number in itertools.count())
    begun = list(itertools.islice(making, ahead))
    while True:
        while not (ready := next((each for each in begun if each.ready()), None)):
            begun[0].wait(0.02)
        begun.remove(ready)
        begun.append(next(making))
        yield ready.get()


def measured_cases(cases: Iterator[Case], measurer: LocalMeasurer) -> Iterator[Case]:
    """Several are under way at once, so that the compilers never idle."""
    under_way: deque[tuple[Case, Problem, list[Future[Measurement]]]] = deque()
    for case in cases:
        inputs = {name: memoryview(data) for name, data in case.problem.inputs.items()}
        problem = replace(case.problem, inputs=inputs, expected=memoryview(case.problem.expected))
        programs = [pair.program for pair in case.pairs if not pair.result]
        under_way.append((case, problem, measurer.submit(problem, programs)))
        if len(under_way) > (0 if measurer.shares_host else measurer.parallelism):
            case, problem, futures = under_way.popleft()
            for pair, future in zip([pair for pair in case.pairs if not pair.result], futures, strict=True):
                try:
                    pair.result = future.result()
                except AutotuneError as error:
                    pair.result = Measurement("runtime_error", message=str(error))
            measurer.forget(problem)
            yield case


class Tally:
    def __init__(self) -> None:
        self.workloads, self.pairs, self.failures = 0, 0, 0
        self._origins: Counter[str] = Counter()
        self._by_schedule: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, case: Case) -> None:
        self.workloads += 1
        for pair in case.pairs:
            self.pairs += 1
            self._origins[pair.origin] += 1
            self._by_schedule[pair.schedule][case.dtype] += 1
            if pair.result.status != "ok":
                self.failures += 1
                self._by_schedule[pair.schedule]["failed"] += 1
                print(f"{pair.result.status}: {case.workload} on {case.device.name}")
                print(f"  {pair.origin} config of {pair.schedule}: {json.dumps(pair.knobs)}")
                print(f"  {pair.result.message.strip()[:1500]}", flush=True)

    def print(self, seconds: float) -> None:
        rows = dict(sorted(self._by_schedule.items())) | {"all": sum(self._by_schedule.values(), Counter())}
        columns, width = [*sorted(rows["all"].keys() - {"failed"}), "failed"], max(map(len, rows))
        print(" " * width, *(f"{column:>8}" for column in columns))
        for name, counts in rows.items():
            print(name.ljust(width), *(f"{counts[column]:8}" for column in columns))
        origins = ", ".join(f"{count} {origin}" for origin, count in self._origins.most_common())
        print(
            f"{self.pairs} pairs ({origins}) of {self.workloads} workloads in {seconds:.0f} s: {self.failures} failed"
        )


def sweep(options: argparse.Namespace, tally: Tally) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the processes that compute references
    with ExitStack() as held:
        if options.target in CARDS:
            measurer, device = None, describe_logged(Target("cuda", *CARDS[options.target]))
        else:
            measurer = held.enter_context(closing(LocalMeasurer(resolve(options.target), 30, 120)))
            device = measurer.device
        makers = max(1, usable_cores() // 2) if measurer else usable_cores()
        ignoring_ctrl_c = (signal.signal, (signal.SIGINT, signal.SIG_IGN))
        pool = held.enter_context(multiprocessing.get_context("spawn").Pool(makers, *ignoring_ctrl_c))
        cases = made_cases(pool, 2 * makers, device, options)
        for case in measured_cases(cases, measurer) if measurer else cases:
            tally.add(case)
            if tally.pairs >= options.pairs:
                return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help=f"a device, or one of {', '.join(CARDS)}")
    parser.add_argument("--pairs", type=int, default=2000)
    parser.add_argument("--time-budget", default="30m")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as-gpu", action="store_true", help="give an OpenCL device the kernels of smaller GPUs")
    parser.add_argument("--ranges", action="store_true", help="run kernels that take the sizes at run time")
    parser.add_argument("--kind", action="append", choices=WEIGHTS, help="draw only these workloads")
    parser.add_argument("--schedule", action="append", help="draw only these schedules, named as for tuning")
    parser.add_argument("--emulate", action="store_true", help="run the kernels of a TARGET such as sm_90 on the CPU")
    options, tally, start = parser.parse_args(), Tally(), time.monotonic()
    if options.emulate:
        if options.target not in CARDS or not shutil.which("g++"):
            parser.error(f"--emulate needs g++, and one of {', '.join(CARDS)}")
        sys.path.append(str(_TESTS))  # the processes that make cases inherit it
    elif options.target in CARDS and not find_spec("cuda"):
        parser.error(str(missing_extra("NVRTC", "nvrtc")))
    for ending in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(ending, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, parse_seconds("time budget", options.time_budget))
    try:
        with suppress(KeyboardInterrupt):
            sweep(options, tally)
    except DeviceError as error:
        parser.error(str(error))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        tally.print(time.monotonic() - start)
    return int(tally.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
