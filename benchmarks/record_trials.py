"""Measures configs of random layers for train_prior.py: those that the model favours, and as many drawn at random.

A search mostly tries good configs of a few layers, which teaches a model little of other shapes, or of what to avoid.

Usage: python benchmarks/record_trials.py LOG SEED SECONDS
"""

import random
import sys
import time
from collections import deque
from contextlib import closing
from pathlib import Path

from random_layers import CHANNELS, layer

from autotune import Task
from autotune.dispatch.choice import fallback
from autotune.dispatch.prior import shipped_prior
from autotune.logs.files import LogWriter
from autotune.logs.record import Record
from autotune.measure.local import LocalMeasurer
from autotune.runtime.targets import resolve
from autotune.schedule.space import Candidate, Space
from autotune.search.cost_model import CostModel
from autotune.search.problems import random_problem
from autotune.search.tuners import ModelTuner

FAVOURED, DRAWN = 14, 14
RIVAL, SLOWEST = 1.4, 3  # times the best prediction: of a schedule that is drawn from, and of what is drawn
FLOPS = 5e6, 3e10
HALF = "dtype=float16,weight=constant"


def small_layer(rng: random.Random) -> str:
    side, kernel = rng.choice((14, 20, 28, 32, 40, 48, 56, 64, 80)), rng.choice((1, 1, 1, 3))
    ci, co = (rng.choice((16, 24, 32, 40, 48, 64, 72, 96, 128, 144, 192, 256)) for _ in range(2))
    tail = rng.choice(("act=relu", "act=silu", "act=hardswish", "residual=add"))
    image = f"n={rng.choice((1, 4, 8, 16))},h={side},w={side}"
    return f"conv2d:{image},ci={ci},co={co},kernel={kernel},pad={kernel // 2},bias=true,{tail},{HALF}"


def depthwise(rng: random.Random) -> str:
    side, channels, kernel = rng.choice((7, 10, 14, 19, 28, 32, 40, 56)), rng.choice(CHANNELS), rng.choice((3, 3, 5, 7))
    image = f"n={rng.choice((1, 4, 8, 16))},h={side},w={side},ci={channels},co={channels},groups={channels}"
    window = f"kernel={kernel},pad={kernel // 2},stride={rng.choice((1, 1, 2))}"
    return f"conv2d:{image},{window},bias=true,act={rng.choice(('relu6', 'silu', 'hardswish'))},{HALF}"


def attention(rng: random.Random) -> str:
    heads, kv = rng.choice((8, 12, 16, 32)), rng.choice((64, 77, 128, 197, 256, 320, 512, 577, 1024, 1370, 2048))
    kinds = (f"q={kv}", f"q={kv}", f"q={kv},causal=true", f"q=1,kv_heads={heads // 4}", f"q={rng.choice((100, 1024))}")
    sizes = f"b={rng.choice((1, 2, 4, 8, 16))},heads={heads},kv={kv},d={rng.choice((32, 64, 64, 80, 128))}"
    return f"attention:{sizes},{rng.choice(kinds)},dtype=float16"


def random_task(rng: random.Random) -> Task:
    kinds = {
        lambda rng: f"{layer(rng)},{HALF}": 8,
        lambda rng: f"{layer(rng)},weight=constant": 2,
        small_layer: 5,
        depthwise: 2,
        attention: 3,
    }
    [kind] = rng.choices(list(kinds), list(kinds.values()))
    while not FLOPS[0] <= (task := Task.parse(kind(rng))).definition.flops <= FLOPS[1]:
        pass
    return task


def candidates(space: Space, rng: random.Random) -> list[Candidate]:
    """The untuned choice comes first."""
    model = CostModel(0, shipped_prior(space.device))
    favoured = ModelTuner(space, rng, model, [], [fallback(space).candidate]).propose(FAVOURED, {})
    best = min(model.predict([each.plan for each in favoured]))

    def within(factor: float, given: list[Candidate]) -> list[Candidate]:
        predicted = model.predict([each.plan for each in given])
        return [each for each, own in zip(given, predicted, strict=True) if own <= factor * best]

    rivals = sorted({each.schedule.name for each in within(RIVAL, favoured)})
    drawn = within(SLOWEST, Space(space.task, space.device, rivals).sample(rng, 4 * DRAWN))
    return list({each.kernels: each for each in favoured + drawn[:DRAWN]}.values())


def record(measurer: LocalMeasurer, log: LogWriter, rng: random.Random, seconds: float) -> None:
    end, pending = time.monotonic() + seconds, deque()
    while (has_time := time.monotonic() < end) or pending:
        if has_time:
            task = random_task(rng)
            chosen, problem = candidates(Space(task, measurer.device), rng), random_problem(task.definition, 0)
            pending.append((task, problem, chosen, measurer.submit(problem, [each.plan.program() for each in chosen])))
        if len(pending) > 1 or not has_time:  # the next layer compiles while this one runs
            task, problem, chosen, futures = pending.popleft()
            for each, future in zip(chosen, futures, strict=True):
                log.append(Record.of(task, measurer.device, each.schedule.name, each.knobs, future.result(), False))
            measurer.forget(problem)


if __name__ == "__main__":
    path, seed, seconds = sys.argv[1:]
    with closing(LocalMeasurer(resolve("cuda"), timeout=20, compile_timeout=120)) as opened:
        record(opened, LogWriter(Path(path)), random.Random(int(seed)), float(seconds))
