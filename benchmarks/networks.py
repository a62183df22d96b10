"""Tunes whole networks and times them against PyTorch and Inductor, on a CUDA GPU, all in CUDA graphs.

Usage: python benchmarks/networks.py FOLDER [NAME...] [--trials N] [--time-budget 2m] [--live] [--inductor MODE...]
       python benchmarks/networks.py FOLDER [NAME...] --batches 32 [--trials N]

Each network has a process, so that they compile side by side. They use the GPU in turns. An error is the norm of the
difference from float32, over the result's. FOLDER/NAME.json lists each contender's kernels. With --batches, a network
that is loaded once for every batch up to that is timed against those of one batch, and by default nothing is tuned.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import autotune
from autotune.dispatch.scope import TaskCounts
from autotune.measure.turns import exclusive_use
from autotune.networks.tasks import model_tasks
from autotune.runtime.targets import resolve

BATCH = 8  # of the convolutional networks
CALLS = 2  # in a graph
HEAD_START_CYCLES = 4_000_000
CNNS = {
    "resnet50": ("onnx", "torch"),
    "efficientnet_v2_s": ("onnx",),
    "deeplabv3_mobilenet": ("onnx",),
    "yolov5l": ("onnx",),
    "detr_r50": ("torch",),
}
TRANSFORMERS = ("bert_b8", "bert_b1", "vit_b8", "llama_token", "llama_prompt", "llama_token_4bit")
FRONT_ENDS = CNNS | dict.fromkeys(TRANSFORMERS, ("torch",))
INDUCTOR = {
    "default": {},
    "frozen": {"freezing": True},
    "max-autotune": {"freezing": True, "max_autotune": True, "coordinate_descent_tuning": True},
}
_contest = None  # in a network's process


class Contest:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        import torch
        from torch._inductor.runtime.benchmarking import benchmarker

        self.name, self.model_file = name, options.folder / f"{name}.onnx"
        self.counts, self.ways, self.has_turn = TaskCounts(), {}, False
        # Inductor and cuDNN pick kernels by timing them, for which they have the GPU to themselves.
        timed, events = self.alone(benchmarker.benchmark_gpu), benchmarker.get_event_pairs

        def get_event_pairs(count: int):
            """Lets the timed calls queue up. On a busy host it would otherwise time their launches, and pick badly."""
            pairs = events(count)
            torch.cuda._sleep(HEAD_START_CYCLES)
            return pairs

        def benchmark_gpu(*arguments, **keywords):
            (keywords.get("_callable") or arguments[0])()  # a first call compiles, which others need not wait for
            return timed(*arguments, **keywords)

        benchmarker.benchmark_gpu, benchmarker.get_event_pairs = benchmark_gpu, get_event_pairs
        torch.backends.cudnn.allow_tf32 = False
        theirs, ours = self.cnn() if name in CNNS else self.transformer()
        torch.backends.cudnn.benchmark, self.ways["pytorch"] = True, theirs
        for mode in options.inductor:
            self.ways[f"inductor, {mode}"] = self.compiled(theirs, "inductor", INDUCTOR[mode])
        if "onnx" in FRONT_ENDS[name]:
            self.count(model_tasks(self.model_file, dtype="float16").counts)
        if "torch" in FRONT_ENDS[name]:
            self.ways["torch"] = self.compiled(ours, "autotune", options={"freeze": True})
        self.frozen_counts, self.counts = self.counts, TaskCounts()
        if options.live and "torch" in FRONT_ENDS[name]:
            self.ways["torch, live weights"] = self.compiled(ours, "autotune")

    def alone(self, function):
        def run(*arguments, **keywords):
            if self.has_turn:
                return function(*arguments, **keywords)
            with exclusive_use(resolve("cuda")), mock.patch.object(self, "has_turn", True):
                return function(*arguments, **keywords)

        return run

    def cnn(self):
        """PyTorch's model, and ours."""
        import models
        import torch

        model = models.build(self.name, models.SIDES[self.name], "cuda")
        images = torch.randn(BATCH, 3, *models.SIDES[self.name], device="cuda").half()
        self.expected = as_list(model(images.float()))
        folded = models.with_norms_folded(model).half()
        if "onnx" in FRONT_ENDS[self.name]:
            torch.onnx.export(model, (images.float(),), self.model_file, dynamo=False)
        for weight in (each for each in (*folded.parameters(), *model.parameters()) if each.ndim == 4):
            weight.data = weight.data.to(memory_format=torch.channels_last)
        self.inputs = {"onnx": [images], "torch": [images.contiguous(memory_format=torch.channels_last)]}
        if self.name == "resnet50":
            self.ways["cudnn fused"] = models.wired_by_hand(folded)
        return folded, model.half()

    def transformer(self):
        """Likewise."""
        import torch
        from transformer_models import MODELS, in_four_bits

        torch.manual_seed(0)
        make, dtype = MODELS[self.name]
        with torch.device("cuda"):
            model, inputs = make()
        both = in_four_bits(model.eval()) if self.name.endswith("4bit") else (model.eval(), model)
        self.expected = [model(*inputs)]
        self.inputs = {"torch": [x.to(dtype) if x.is_floating_point() else x for x in inputs]}
        return [each.to(dtype) for each in both]

    def count(self, counts: TaskCounts) -> None:
        self.counts |= counts
        self.counts.add_network(counts.finals, counts.rivals)

    def compiled(self, model, backend: str, settings=None, **options):
        import torch
        from torch._inductor import config

        def compile_graph(graph, inputs):  # a backend of its own, so that Dynamo shares no graph between settings
            return torch._dynamo.lookup_backend(backend)(graph, inputs, **options)

        fast = config.patch(settings or {})(torch.compile(model, backend=compile_graph, dynamic=False, fullgraph=True))
        with autotune.collect() as tasks:
            fast(*self.inputs["torch"])
        self.count(tasks.counts)
        return fast

    def measure(self, log: Path) -> dict[str, dict]:
        from autotune.jobs.side_by_side import medians
        from autotune.jobs.torch_peers import graph_timer

        samplers, errors = {}, {}
        with autotune.apply_best(log, strict=True):
            if "onnx" in FRONT_ENDS[self.name]:
                self.ways["onnx"] = autotune.load_model(self.model_file, "cuda", None, "float16")
            for label, way in self.ways.items():
                inputs = self.inputs["onnx" if label.startswith("onnx") else "torch"]
                pairs = zip(as_list(way(*inputs)), self.expected, strict=True)
                errors[label] = max(float((got - want).norm() / want.norm()) for got, want in pairs)
                samplers[label] = graph_timer(lambda own, way=way: way(*own), [inputs], CALLS)
            seconds = self.alone(medians)(samplers, is_cpu=False)
            kernels = {label: self.alone(kernels_of)(sampler) for label, sampler in samplers.items()}
        return {"seconds": seconds, "errors": errors, "kernels": kernels}


def kernels_of(sampler) -> list[tuple[str, float]]:
    """One call's kernels in order, each with the microseconds from the end of the one before to its own."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        sampler()
    ends = sorted((each.time_range.end, each.name) for each in trace.events() if each.device_type.name == "CUDA")
    last = ends[-1 - len(ends) // (2 * CALLS) :]  # a sample replays its graph twice
    return [(name[:100], end - before) for (before, _), (end, name) in itertools.pairwise(last)]


def as_list(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def prepare(name: str, options: argparse.Namespace) -> None:
    import torch

    global _contest
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", autotune.AutotuneWarning)
    warnings.filterwarnings("ignore", ".*freeze", autotune.AutotuneWarning)
    torch.set_grad_enabled(False)
    _contest = Contest(name, options)


def tune_and_measure(options: argparse.Namespace) -> dict[str, dict]:
    """What only live weights need is tuned afterwards, and is not counted."""
    log, seconds = options.folder / "networks.log", []
    with warnings.catch_warnings(action="default", category=autotune.AutotuneWarning):
        for counts in filter(None, (_contest.frozen_counts, _contest.counts)):
            start = time.monotonic()
            autotune.tune(counts, "cuda", options.trials or 32, log, time_budget=options.time_budget, progress=False)
            seconds.append(time.monotonic() - start)
    return {"tuning": seconds[0], "workloads": len(_contest.frozen_counts)} | _contest.measure(log)


def range_against_fixed(name: str, folder: Path, most: int, trials: int, time_budget: str | None) -> None:
    import models
    import torch

    from autotune.jobs.side_by_side import medians
    from autotune.jobs.torch_peers import graph_timer

    torch.set_grad_enabled(False)
    model, path, log = models.build(name, models.SIDES[name], "cuda"), folder / f"{name}.onnx", folder / "ranges.log"
    images = torch.randn(most, 3, *models.SIDES[name], device="cuda").half()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = as_list(model(images.float()))
    torch.onnx.export(model, (images[:2].float(),), path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)

    def load(batch: int | str):
        shapes = {"x": (batch, *images.shape[1:])}
        if trials:
            counts = model_tasks(path, shapes, "float16").counts
            autotune.tune(counts, "cuda", trials, log, time_budget=time_budget, progress=False)
        start = time.monotonic()
        with autotune.collect(), autotune.apply_best(log) if trials else nullcontext():
            network = autotune.load_model(path, "cuda", shapes, "float16")
        kernels = len({launch.source for launch in network.program.launches})
        print(f"{name}, batch {batch}: {kernels} kernels loaded in {time.monotonic() - start:.1f} s", flush=True)
        return network

    ranged, errors = load(f"1..{most}"), []

    def host_seconds(batch: int) -> float:
        x = images[:batch]
        torch.cuda.synchronize()
        start = time.perf_counter()
        outputs = ranged(x)
        seconds = time.perf_counter() - start
        pairs = zip(outputs, expected, strict=True)
        errors.extend(float((got - want[:batch]).norm() / want[:batch].norm()) for got, want in pairs)
        return seconds

    print(f"  the very first call: {host_seconds(most) * 1e6:.0f} us on the host")
    calls = [[host_seconds(batch) for _ in range(4)] for batch in range(1, most)]
    for label, own in zip(("new", "seen once", "being recorded", "replayed"), zip(*calls, strict=True), strict=True):
        print(f"  batch {label}: {statistics.median(own) * 1e6:.0f} us on the host, at most {max(own) * 1e6:.0f}")
    print(f"  largest relative error against float32: {torch.tensor(errors).max():.1e}", flush=True)
    for batch in sorted({1, min(BATCH, most), most}):
        ways = {"range": ranged, "fixed": load(batch)}
        times = medians({label: graph_timer(way, [images[:batch]], calls=2) for label, way in ways.items()}, False)
        share = times["fixed"] / times["range"]
        print(f"  range {times['range'] * 1e6:.0f} us, fixed {times['fixed'] * 1e6:.0f} us: {share:.2f}", flush=True)


def report(name: str, result: dict) -> float:
    """Returns the best of Inductor's times over ours."""
    seconds = result["seconds"]
    best = min((each for label, each in seconds.items() if label.startswith("inductor")), default=math.nan)
    print(f"{name}: {result['workloads']} workloads tuned in {result['tuning']:.0f} s")
    print(f"  {'':26}{'us':>8}{'Inductor / it':>15}{'error':>10}{'kernels':>9}")
    for label, own in seconds.items():
        launches = len(result["kernels"][label])
        print(f"  {label:26}{own * 1e6:8.0f}{best / own:15.2f}{result['errors'][label]:10.1e}{launches:9}", flush=True)
    return best / seconds[FRONT_ENDS[name][0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(FRONT_ENDS))
    parser.add_argument("--trials", type=int)
    parser.add_argument("--batches", type=int, help="the largest of a range")
    parser.add_argument("--time-budget", help="for each network")
    parser.add_argument("--live", action="store_true", help="time our backend with live weights as well as frozen")
    parser.add_argument("--inductor", nargs="*", choices=INDUCTOR, default=list(INDUCTOR))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.batches:
        for name in options.names or ["resnet50"]:
            range_against_fixed(name, options.folder, options.batches, options.trials or 0, options.time_budget)
        return
    spawn, start, gains = multiprocessing.get_context("spawn"), time.monotonic(), []
    processes = {name: ProcessPoolExecutor(1, spawn) for name in options.names or FRONT_ENDS}
    preparing = {name: process.submit(prepare, name, options) for name, process in processes.items()}
    ready = [name for name, future in preparing.items() if not failed(name, future)]
    print(f"Compiled in {time.monotonic() - start:.0f} s", flush=True)
    for name in ready:
        if not failed(name, future := processes[name].submit(tune_and_measure, options)):
            (options.folder / f"{name}.json").write_text(json.dumps(future.result(), indent=1))
            gains.append(report(name, future.result()))
        processes[name].shutdown()
    if gains:
        print(f"Inductor's time over ours, geometric mean: {statistics.geometric_mean(gains):.2f}")
    raise SystemExit(len(gains) < len(processes))


def failed(name: str, future) -> bool:
    if error := future.exception():
        print(f"{name} failed: {error.__cause__ or error}", flush=True)
    return bool(error)


if __name__ == "__main__":
    main()
