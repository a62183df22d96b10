"""Judges the search on fully measured spaces, with no device.

Usage: python benchmarks/search_quality.py [SPACE...] [--seeds N] [--plot FILE.svg]
"""

import argparse
import gzip
import itertools
import math
import os
import random
import re
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from replay import FOLDER, NAMES, ReplayMeasurer, ReplaySession, configs, load
from train_prior import DEVICE, SHIPPED, train, trials

from autotune.dispatch.choice import fallback
from autotune.dispatch.prior import shipped_prior
from autotune.logs.files import LogWriter, read_logs, write_log
from autotune.logs.record import Record
from autotune.measure.protocol import Measurement
from autotune.search.cost_model import CostModel
from autotune.search.options import Options
from autotune.search.tuners import RandomTuner

TRIALS = {"bare": 48, "cold": 48, "warm": 16}  # a bare search has no shipped model
CLOSE = 1.05


def write_other_shapes(name: str, folder: Path) -> None:
    """What a warm start may know: trials of the suites and the other spaces, and none of this workload."""
    (folder / "suites.log").write_bytes(gzip.decompress((FOLDER / "other-shapes.log.gz").read_bytes()))
    records = (
        Record.of(
            load(other).space.task,
            load(other).device,
            each.schedule.name,
            each.knobs,
            Measurement("ok", (time,)),
            False,
        )
        for other in NAMES
        if other != name
        for each, time in configs(other)
    )
    write_log(folder / "spaces.log", records)
    assert load(name).workload not in {entry.record.input.workload for entry in read_logs([folder])}


def write_shipped(name: str, folder: Path) -> None:
    """The shipped records and the model, with nothing of this shape under any epilogue."""
    own = shape_of(load(name).workload)
    folder.mkdir()
    write_log(
        folder / "cuda-others.jsonl",
        (entry.record for entry in read_logs([SHIPPED]) if shape_of(entry.record.input.workload) != own),
    )
    if load(name).device == DEVICE:
        train([trial for trial in trials() if shape_of(trial.workload) != own], folder)


def shape_of(workload: str) -> str:
    return re.sub(r",(bias|act|residual|post|weight)=\w+", "", workload)


def ship(folder: Path | None) -> None:
    os.environ["AUTOTUNE_SHIPPED_LOGS"] = str(folder or "")


def untuned(name: str, others: Path) -> dict[str, float]:
    """The fallbacks' speed, in per cent of the best's. They keep to the values that the space has."""
    recorded, best = load(name), min(load(name).seconds.values())
    ship(others.with_name("shipped"))
    chosen = {"untuned": fallback(recorded.space).candidate, "default": recorded.space.default}
    return {f"% of best, {how}": 100 * best / recorded.seconds[each.key[1]] for how, each in chosen.items()}


def search(name: str, mode: str, seed: int, others: Path) -> list[float]:
    """The time of each trial."""
    recorded = load(name)
    ship(others.with_name("shipped") if mode != "bare" else None)
    warm_start = [others] if mode == "warm" else []
    options = Options(TRIALS[mode], seed, schedules=[recorded.schedule], knobs=recorded.allowed, warm_start=warm_start)
    with tempfile.TemporaryDirectory() as folder:
        log = LogWriter(Path(folder, "replay.log"))
        ReplaySession(ReplayMeasurer(recorded), log, options).run({recorded.space.task: 1})
        return [entry.record.seconds for entry in read_logs([log.path]) if not entry.record.result.confirmed]


def random_search(name: str, seed: int, enough: float) -> list[float]:
    recorded, times = load(name), []
    tuner = RandomTuner(recorded.space, random.Random(seed), CostModel(seed), [])
    while len(times) < TRIALS["cold"] or min(times) > enough:
        times += [recorded.seconds[each.key[1]] for each in tuner.propose(8, {})]
    return times


def pairs_in_order(predicted: np.ndarray, measured: np.ndarray) -> float:
    agreement = np.sign(predicted[:, None] - predicted) * np.sign(measured[:, None] - measured)
    return (agreement > 0).sum() / (measured[:, None] != measured).sum()


def held_out_accuracy(name: str, others: Path) -> dict[str, float]:
    """Of the shipped model and a warm start's, neither of which has seen this workload, and of the estimate."""
    recorded = load(name)
    ship(others.with_name("shipped"))
    session = ReplaySession(
        ReplayMeasurer(recorded), LogWriter(others.with_suffix(".log")), Options(0, warm_start=[others])
    )
    session.run({recorded.space.task: 1})
    session.learner.model.fit()
    plans, measured = [each.plan for each, _ in configs(name)], np.array([time for _, time in configs(name)])
    guesses = {
        "cold": CostModel(0, shipped_prior(recorded.device)).predict(plans),
        "warm": session.learner.model.predict(plans),
        "roofline": [plan.estimated_seconds for plan in plans],
    }
    parts = {"pairs": measured > 0, "fastest quarter": measured <= np.quantile(measured, 0.25)}
    return {
        f"{part}, {whose}": 100 * pairs_in_order(np.array(guess)[chosen], measured[chosen])
        for part, chosen in parts.items()
        for whose, guess in guesses.items()
    }


def judge(name: str, seeds: int) -> tuple[dict[str, float], dict[str, list[list[float]]]]:
    """The figures, and each run's best time so far over the space's best."""
    best = min(load(name).seconds.values())
    with tempfile.TemporaryDirectory() as folder:
        (others := Path(folder, "others")).mkdir()
        write_other_shapes(name, others)
        write_shipped(name, others.with_name("shipped"))
        runs = {mode: [search(name, mode, seed, others) for seed in range(seeds)] for mode in TRIALS}
        figures = {"configs": len(configs(name))} | held_out_accuracy(name, others) | untuned(name, others)
    runs["roofline"] = [[time for _, time in sorted(configs(name), key=lambda pair: pair[0].plan.estimated_seconds)]]
    runs["random"] = [random_search(name, seed, CLOSE * best) for seed in range(seeds)]
    curves = {mode: [[t / best for t in itertools.accumulate(run, min)] for run in own] for mode, own in runs.items()}
    for count, (mode, own) in itertools.product((16, 48), curves.items()):
        if count <= len(own[0]):
            figures[f"% over after {count}, {mode}"] = 100 * (statistics.median(run[count - 1] for run in own) - 1)
    for mode, own in curves.items():
        needed = (next((n for n, t in enumerate(run, 1) if t <= CLOSE), np.inf) for run in own)
        figures[f"trials to within 5%, {mode}"] = statistics.median(needed)
    return figures, curves


def print_table(figures: dict[str, dict[str, float]]) -> None:
    print(f"{'':32}", *(f"{name.removeprefix('h100-')[:11]:>11}" for name in (*figures, "mean")))
    for label in next(iter(figures.values())):
        row = [own[label] for own in figures.values()]
        print(f"{label:32}", *(f"{value:11.1f}" for value in (*row, statistics.mean(row))))


def plot(results: dict[str, dict[str, list[list[float]]]], path: Path) -> None:
    from matplotlib import pyplot

    rows = math.ceil(len(results) / 3)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, grid = pyplot.subplots(rows, 3, figsize=(9, 2.4 * rows), sharey=True, layout="constrained")
    axes = grid.ravel()
    for own, (name, curves) in zip(axes, results.items(), strict=False):
        for mode, runs in curves.items():
            median = np.median([run[: TRIALS["cold"]] for run in runs], axis=0)
            own.step(range(1, len(median) + 1), 100 * (median - 1), where="post", label=mode)
        own.axhline(5, color="grey", linestyle=":")
        own.set(title=name, xlabel="trials", ylim=(-2, 50))
    axes[0].set_ylabel("median time over the best (%)")
    axes[0].legend()
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--plot", type=Path, help="needs Matplotlib")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as processes:
        figures, curves = zip(*processes.map(judge, arguments.names, itertools.repeat(arguments.seeds)), strict=True)
    print_table(dict(zip(arguments.names, figures, strict=True)))
    if arguments.plot:
        plot(dict(zip(arguments.names, curves, strict=True)), arguments.plot)
