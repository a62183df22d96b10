"""Times `autotune report` on a SYNTHETIC year of nightly runs: no device ran, and every time is made up.

Usage: python benchmarks/history_scale.py [--workloads 500] [--nights 365] [--trials 64] [--keep FOLDER]
With the defaults it writes about 8 GB of trials. It reports twice: with every night's results, and with only the last
night's, as release 0.1.0 left a history.
"""

import argparse
import json
import math
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path

from autotune import Task
from autotune.jobs.logged_devices import describe_logged
from autotune.jobs.nightly import archive
from autotune.jobs.nightly.outcomes import JobOutcome, WorkloadOutcome
from autotune.jobs.nightly.summary import Night
from autotune.logs.hub import hub_file
from autotune.logs.record import Target
from autotune.schedule.space import Space

# A known family's name, so that the report also rebuilds configs and fits its cost model.
DEVICE = Target("cuda", "Synthetic H100", 132)
FIRST_NIGHT = datetime(2025, 1, 1, 2, tzinfo=UTC)
DRIVERS = {
    0: "CUDA 12.8, NVRTC 12.8",
    0.4: "CUDA 13.0, NVRTC 13.0",
    0.96: "CUDA 13.1, NVRTC 13.1",
}  # by share of nights
VERSIONS = {0: "0.1.0", 0.7: "0.2.0"}
FINALISTS, POOL = 6, 256
SECONDS_A_WORKLOAD = 4


def workloads_of(job: str) -> Iterator[str]:
    for rows, a, b in product(range(1, 1000), (64, 128, 256, 512), (64, 128, 256, 512)):
        if job == "products":
            yield f"dense:m={128 * rows},n={4 * a},k={4 * b},dtype=float16"
        else:
            shape = f"n={rows},h=28,w=28,ci={a},co={b},kernel=3,pad=1"
            yield f"conv2d:{shape},dtype=float16,weight=constant,bias=true,act=relu"


def configs_of(workload: str, rng: random.Random) -> list[str]:
    space = Space(Task.parse(workload), describe_logged(DEVICE))
    return [json.dumps({"schedule": each.schedule.name, "knobs": each.knobs}) for each in space.sample(rng, POOL)]


@dataclass
class Story:
    """One workload's made-up year."""

    workload: str
    configs: list[str]
    seconds: float
    vendor_seconds: float
    published: float = 0.0
    standing: int = 0
    trials: dict[int, str] = field(default_factory=dict)  # as text, which only needs tonight's time and driver

    def line(self, config: int, seconds: float, confirmed: str = "true", status: str = "ok") -> str:
        given = f'{{"workload": "{self.workload}", "target": {{"kind": "cuda", "device": "{DEVICE.device}", '
        given += '"compute_units": 132, "driver": "@D"}}'
        samples = ", ".join([f"{seconds:.4e}"] * (9 if confirmed == "true" else 3) * (status == "ok"))
        result = f'{{"status": "{status}", "seconds": [{samples}], "time": @T, "confirmed": {confirmed}}}'
        head = f'{{"version": 1, "input": {given}, "config": {self.configs[config % len(self.configs)]}'
        return f'{head}, "result": {result}, "autotune_version": "@V"}}\n'

    def night(self, number: int, trials: int, load: float, rng: random.Random) -> tuple[WorkloadOutcome, str]:
        """Its outcome, and the records that the search and the referee would log."""
        if (turn := number % 4) not in self.trials:
            made = (self.line(turn * trials + at, self.seconds * rng.uniform(1.3, 4), "false") for at in range(trials))
            self.trials[turn] = "".join(made)
        now, old = self.seconds * load * rng.gauss(1, 0.008), self.standing
        outcome = WorkloadOutcome(self.workload, "kept", self.published or None, now, now, trials=trials)
        lines = [self.line(old, now), *(self.line(old + 9 + at, now * 1.1) for at in range(FINALISTS - 1) if trials)]
        if not self.published:
            outcome.verdict, self.published = "new", now
            lines.append(self.line(old, now))
        elif rng.random() < 2e-4:
            outcome.verdict, outcome.note, outcome.is_replaced = "wrong", "312 of 65536 elements differ", True
            self.standing, self.seconds = old + 1, self.seconds * 1.05
            outcome.after = self.published = self.seconds
            lines += [self.line(old, 0, status="wrong_result"), self.line(self.standing, self.seconds)]
        else:
            if now > 1.15 * self.published:
                outcome.verdict = "busy" if load > 1 else "slower"
                outcome.note = f"{now / self.published:.2f}x its time, with the control kernels at {load:.2f}x"
            is_slower = outcome.verdict == "slower"
            lines += [self.line(old, now)] * (3 if is_slower else 1)
            if load == 1 and rng.random() < (0.04 if is_slower else 0.4 / (2 + number)):
                gain = rng.uniform(0.75, 0.85) if is_slower else rng.uniform(0.9, 0.97)
                self.standing, self.seconds = old + 1, self.seconds * gain
                outcome.verdict, outcome.is_replaced = "slower" if is_slower else "improved", True
                outcome.after = self.published = now * gain
                pair = [self.line(self.standing, now * gain), self.line(old, now)]
                lines += [*pair, *reversed(pair)]
        outcome.vendor, outcome.vendor_seconds = "a made-up library", self.vendor_seconds * load * rng.gauss(1, 0.008)
        outcome.relative_speed = outcome.vendor_seconds / outcome.after
        return outcome, self.trials[turn] + "".join(lines)


def write(history: Path, workloads: int, nights: int, trials: int) -> None:
    rng, jobs = random.Random(0), {}
    for name, count in (("convolutions", workloads - workloads // 2), ("products", workloads // 2)):
        names = [each for each, _ in zip(workloads_of(name), range(count), strict=False)]
        configs = configs_of(names[-1], rng)
        times = [Task.parse(each).definition.flops / 4e14 + 3e-6 for each in names]
        jobs[name] = [
            Story(each, configs, own, own * math.exp(rng.gauss(0, 0.2))) for each, own in zip(names, times, strict=True)
        ]
    history.mkdir(parents=True)
    log, driver = hub_file(history, DEVICE), DRIVERS[0]
    with log.open("w") as file:
        for number in range(nights):
            start, before = FIRST_NIGHT + timedelta(number), driver
            driver, version = (
                [v for at, v in each.items() if at * nights <= number][-1] for each in (DRIVERS, VERSIONS)
            )
            night = Night(start.isoformat(), [], True, version, f"{start:%Y%m%dT%H%M%S.%fZ}")
            clock, load = start.timestamp(), 1.4 if number and rng.random() < 0.02 else 1
            for name, stories in jobs.items():
                job = JobOutcome(
                    name, "done", DEVICE.device, log.name, SECONDS_A_WORKLOAD * len(stories), driver=driver
                )
                for story in stories:
                    if driver != before:
                        story.seconds *= rng.uniform(1.2, 1.5) if rng.random() < 0.04 else 1
                        story.vendor_seconds *= 0.8 if rng.random() < 0.02 else 1
                    outcome, text = story.night(number, trials, load, rng)
                    job.workloads.append(outcome)
                    clock += SECONDS_A_WORKLOAD
                    file.write(text.replace("@T", str(clock)).replace("@D", driver).replace("@V", version))
                night.jobs.append(job)
            archive.keep(history, night)
    (history / "nightly.json").write_text(night.as_json())


def report(history: Path, page: Path) -> str:
    start = time.perf_counter()
    command = [sys.executable, "-m", "autotune", "report", str(history), "-o", str(page)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise SystemExit("autotune report failed")
    times = f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {time.perf_counter() - start:.1f} s in all"
    return f"{times}, {usage.ru_maxrss / 1024:.0f} MB of memory, a page of {page.stat().st_size / 1e6:.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=500)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--trials", type=int, default=64, help="for each workload, each night")
    parser.add_argument("--keep", type=Path, help="a new folder for the history and the pages")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        history = folder / "synthetic-history"
        write(history, options.workloads, options.nights, options.trials)
        print(f"Synthetic: {hub_file(history, DEVICE).stat().st_size / 1e9:.2f} GB of records", flush=True)
        print(f"with every night's results: {report(history, folder / 'results.html')}", flush=True)
        aside = (history / archive.FOLDER).rename(folder / archive.FOLDER)
        print(f"from the records alone: {report(history, folder / 'records.html')}")
        aside.rename(history / archive.FOLDER)


if __name__ == "__main__":
    main()
