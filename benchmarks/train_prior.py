"""Trains the shipped cost model on the recorded spaces and trials of an H100 and an H200, and their shipped records.

Usage: python benchmarks/train_prior.py [LOG...] [--output FOLDER]
Further logs of those cards add their trials. Run it again whenever an estimate or a feature changes.
It needs PyTorch.
"""

import argparse
import gzip
import math
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from prior_fits import Data, perceptrons, trees
from replay import FOLDER, NAMES, configs, load

from autotune.codegen.profile import Illegal
from autotune.dispatch.prior import family_of, feature_matrix, prior_file
from autotune.dispatch.records import restored
from autotune.logs.files import read_logs
from autotune.schedule.space import Space

SHIPPED = Path(__file__).parents[1] / "tuning_logs"
DEVICE = load("h100-dense").device
CARDS = DEVICE, replace(DEVICE, name="NVIDIA H200", cache_bytes=60 << 20, bytes_per_second=4.814304e12)
LEAST_TRIALS, LEAST_WORKLOADS = 200, 10  # of a family that the model speaks for
MOST_WEIGHT = 600  # trials' worth for one workload, or the whole spaces would drown the rest


class Trial(NamedTuple):
    workload: str
    family: str
    features: dict[str, float]
    estimate: float
    seconds: float


def _trial(workload, plan, seconds) -> Trial:
    return Trial(workload, family_of(plan), plan.features, plan.estimated_seconds, seconds)


@cache
def _space(task, card, has_preload: bool) -> Space:
    """A record without that knob was timed with no preloading, though it would run with some."""
    return Space(task, card, fixed={} if has_preload else {"preload": [0]})


@cache
def trials(*logs: Path) -> list[Trial]:
    with tempfile.TemporaryDirectory() as folder:
        for packed in FOLDER.glob("*.log.gz"):
            Path(folder, packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
        records = [entry.record for entry in read_logs([folder, SHIPPED, *logs])]
    found = []
    for record in (each for each in records if each.is_ok and not each.input.definition):
        for card in filter(record.input.target.is_model_of, CARDS):
            with suppress(Illegal):
                plan = restored(_space(record.input.task, card, "preload" in record.config.knobs), record).plan
                found.append(
                    _trial(
                        f"{record.input.task.title} {card.name}".removesuffix(f" {DEVICE.name}"), plan, record.seconds
                    )
                )
    own = (name for name in NAMES if load(name).device == DEVICE)
    return found + [_trial(load(name).workload, each.plan, time) for name in own for each, time in configs(name)]


def train(given: list[Trial], folder: Path) -> Path:
    members = defaultdict(list)
    for trial in given:
        members[trial.family].append(trial)
    families = [
        family
        for family, own in members.items()
        if len(own) >= LEAST_TRIALS and len({each.workload for each in own}) >= LEAST_WORKLOADS
    ]
    kept, best = [trial for family in families for trial in members[family]], defaultdict(lambda: math.inf)
    for trial in given:
        best[trial.workload] = min(best[trial.workload], trial.seconds)
    counts, seen = Counter(each.workload for each in kept), Counter(name for each in kept for name in each.features)
    names = sorted(name for name, count in seen.items() if count >= LEAST_TRIALS)
    labels = np.log([each.seconds / each.estimate for each in kept])
    nearness = np.array([max(0.1, best[each.workload] / each.seconds) for each in kept])
    weights = np.sqrt(nearness) * [min(1, MOST_WEIGHT / counts[each.workload]) for each in kept]
    mean = np.average(labels, weights=weights)
    data = Data(
        feature_matrix([each.features for each in kept], {name: at for at, name in enumerate(names)}),
        labels - mean,
        weights,
        np.unique([each.workload for each in kept], return_inverse=True)[1],
    )
    arrays = {"features": names, "families": families, "mean": mean} | trees(data) | perceptrons(data)
    np.savez_compressed(path := prior_file(folder, DEVICE), **arrays)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--output", type=Path, default=SHIPPED)
    options = parser.parse_args()
    print(f"{train(trials(*options.logs), options.output)}: {len(trials(*options.logs))} trials")
