"""Plain definitions against their templates and, on CUDA, softmax and layer norm against PyTorch.

Usage: python benchmarks/sketches.py TARGET FOLDER [TRIALS]
"""

import statistics
import sys
from pathlib import Path

from plain_definitions import plain_conv, plain_dense, plain_winograd

import autotune
from autotune.cli.sources import read_tasks
from autotune.measure.harness import Harness, Trial
from autotune.measure.local import exclusive_use
from autotune.runtime.targets import open_device, resolve
from autotune.schedule.space import Space
from autotune.search.problems import random_problem

target, folder, trials = resolve(sys.argv[1]), Path(sys.argv[2]), int((*sys.argv, 96)[3])
device = open_device(target)
n, dtype, (m, k) = (1, "float32", (512, 512)) if device.info.is_cpu else (8, "float16", (2048, 2048))
conv = f"conv2d:n={n},h=28,w=28,ci=128,co=128,kernel=3,pad=1,weight=constant,bias=true,act=relu"
PAIRS = [
    (plain_dense(m, m, k, dtype), f"dense:m={m},n={m},k={k},dtype={dtype}", "dense"),
    (plain_conv(n, 28, 128, dtype), f"{conv},dtype={dtype}", "conv2d_nhwc"),
    (plain_winograd(n, 28, 128), conv, "conv2d_winograd"),
]


def sampler(result):
    program = Space(result.task, device.info).restore(result.schedule, result.knobs).plan.program()
    harness = Harness(device, random_problem(result.task.definition, 1))
    trial = Trial(harness, program)
    assert trial.passes_once()
    trial.calibrate()
    return trial, harness


def compare(result, theirs, ours, against):
    samples = [(theirs(), ours()) for _ in range(41)]
    other, own = map(statistics.median, zip(*samples, strict=True))
    print(f"{other / own:.2f}  {result.task} {result.schedule} {own * 1e6:.2f} us, {against} {other * 1e6:.2f} us")


def against_pytorch(result):
    import torch

    from autotune.jobs.torch_peers import graph_timer

    trial, harness = sampler(result)
    inputs = result.task.definition.random_inputs(1)
    sets = [{name: torch.from_numpy(array).cuda() for name, array in inputs.items()} for _ in range(harness.sets)]
    ways = {
        "softmax": lambda t: torch.softmax(t["x_"], 1),
        "layer_norm": lambda t: torch.nn.functional.layer_norm(t["x_"], (1024,), t["gain_"], t["bias_"]),
    }
    compare(result, graph_timer(ways[result.task.op], sets, trial.calls), trial.sample, "PyTorch")


rows = [f"{op}:rows=8192,columns=1024,dtype=float16" for op in ("softmax", "layer_norm")] * (target.kind == "cuda")
row_tasks = read_tasks(rows, [str(Path(__file__).parents[1] / "examples/definitions.py")])
# A log each, so that neither side learns from the other.
sketched = autotune.tune(
    [pair[0] for pair in PAIRS] + list(row_tasks), str(target), trials, folder / "plain.log", progress=False
)
for result, (_, workload, template) in zip(sketched, PAIRS, strict=False):
    [tuned] = autotune.tune(workload, str(target), trials, folder / "templates.log", schedule=template, progress=False)
    with exclusive_use(target), device.current():
        compare(result, sampler(tuned)[0].sample, sampler(result)[0].sample, tuned.schedule)
for result in sketched[len(PAIRS) :]:
    with exclusive_use(target), device.current():
        against_pytorch(result)
