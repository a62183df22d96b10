"""Tunes whole networks and times them against PyTorch, on a CUDA GPU: float16, batch 8, all in CUDA graphs.

Usage: python benchmarks/networks.py FOLDER [NAME...] [--trials N] [--time-budget 5m] [--live]
       python benchmarks/networks.py FOLDER [NAME...] --batches 32 [--trials N]

Each network has a process, so that they compile side by side. They use the GPU in turns. With --batches, a network
that is loaded once for every batch up to that is timed against those of one batch, and by default nothing is tuned.
"""

import argparse
import json
import multiprocessing
import statistics
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock

import autotune
from autotune.networks.tasks import model_tasks

BATCH = 8
# ResNet-50 goes through both front ends, and DETR's attention needs PyTorch.
FRONT_ENDS = {
    "resnet50": ("onnx", "torch"),
    "efficientnet_v2_s": ("onnx",),
    "deeplabv3_mobilenet": ("onnx",),
    "yolov5l": ("onnx",),
    "detr_r50": ("torch",),
}
_contest = None  # in a network's process


class Contest:
    def __init__(self, name: str, folder: Path, live: bool) -> None:
        import models
        import torch

        self.name, self.model_file, self.gpu = name, folder / f"{name}.onnx", FileLock(folder / "gpu.lock")
        self.counts = Counter()
        with self.gpu:
            model = models.build(name, models.SIDES[name], "cuda")
            images = torch.randn(BATCH, 3, *models.SIDES[name], device="cuda").half()
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                self.expected = as_list(model(images.float()))
            folded = models.with_norms_folded(model).half()
            for weight in (each for each in folded.parameters() if each.ndim == 4):
                weight.data = weight.data.to(memory_format=torch.channels_last)
            if "onnx" in FRONT_ENDS[name]:
                torch.onnx.export(model, (images.float(),), self.model_file, dynamo=False)
            self.images = {"onnx": images, "torch": images.contiguous(memory_format=torch.channels_last)}
            torch.cuda.synchronize()
        torch.backends.cudnn.benchmark = True
        self.ways = {"pytorch": folded, "torch.compile": self.compiled(folded, "inductor")}
        if name == "resnet50":
            self.ways["cudnn fused"] = models.wired_by_hand(folded)
        for label, front_end, residuals in self.ours():
            if front_end == "torch":
                options = {"residual_fusion": residuals, "freeze": True}
                self.ways[label] = self.compiled(model.half(), "autotune", options=options)
            else:
                self.counts |= model_tasks(self.model_file, dtype="float16", residual_fusion=residuals).counts
        if live and "torch" in FRONT_ENDS[name]:
            self.ways["torch, live weights"] = self.compiled(model.half(), "autotune")

    def ours(self):
        for front_end in FRONT_ENDS[self.name]:
            if front_end == FRONT_ENDS[self.name][0]:
                yield f"{front_end}, activations only", front_end, False
            yield front_end, front_end, True

    def compiled(self, model, backend: str, **options):
        """Its first run picks cuDNN's and Triton's kernels by timing them, so for that it has the GPU to itself."""
        import torch

        def compile_graph(graph, inputs):
            function = torch._dynamo.lookup_backend(backend)(graph, inputs, **options)

            def run(*arguments):
                with self.gpu:
                    results = function(*arguments)
                    if not torch.cuda.is_current_stream_capturing():
                        torch.cuda.synchronize()
                    return results

            return run

        fast = torch.compile(model, backend=compile_graph, dynamic=False, fullgraph=True)
        with autotune.collect() as tasks:
            fast(self.images["torch"])
        self.counts |= tasks.counts
        return fast

    def measure(self, log: Path) -> dict[str, dict[str, float]]:
        from autotune.jobs.side_by_side import medians
        from autotune.jobs.torch_peers import graph_timer

        samplers, errors = {}, {}
        with autotune.apply_best(log, strict=True), self.gpu:
            for label, front_end, residuals in self.ours():
                if front_end == "onnx":
                    self.ways[label] = autotune.load_model(self.model_file, "cuda", None, "float16", residuals)
            for label, way in self.ways.items():
                x = self.images["onnx" if label.startswith("onnx") else "torch"]
                pairs = zip(as_list(way(x)), self.expected, strict=True)
                errors[label] = max(float((got - want).norm() / want.norm()) for got, want in pairs)
                samplers[label] = graph_timer(way, [x], calls=2)
            return {"seconds": medians(samplers, is_cpu=False), "errors": errors}


def as_list(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def prepare(name: str, folder: Path, live: bool) -> Counter:
    import torch

    global _contest
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", autotune.AutotuneWarning)
    warnings.filterwarnings("ignore", ".*freeze", autotune.AutotuneWarning)
    torch.set_grad_enabled(False)
    _contest = Contest(name, folder, live)
    return _contest.counts


def measure(log: Path) -> dict[str, dict[str, float]]:
    return _contest.measure(log)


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


def report(results: dict[str, dict[str, dict[str, float]]]) -> None:
    for name, result in results.items():
        print(f"{name}: microseconds, PyTorch's time over it, and the relative error against float32")
        for label, seconds in result["seconds"].items():
            ratio = result["seconds"]["pytorch"] / seconds
            print(f"  {label:26}{seconds * 1e6:8.0f}{ratio:7.2f}{result['errors'][label]:10.1e}")
    gains = [each["seconds"]["torch.compile"] / each["seconds"][FRONT_ENDS[name][0]] for name, each in results.items()]
    print(f"torch.compile's time over ours, geometric mean: {statistics.geometric_mean(gains):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--batches", type=int, help="the largest of a range")
    parser.add_argument("--time-budget", help="for each network")
    parser.add_argument("--live", action="store_true", help="time our backend with live weights as well as frozen")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.batches:
        for name in options.names or ["resnet50"]:
            range_against_fixed(name, options.folder, options.batches, options.trials or 0, options.time_budget)
        return
    log, spawn = options.folder / "networks.log", multiprocessing.get_context("spawn")
    start = time.monotonic()
    processes = {name: ProcessPoolExecutor(1, spawn) for name in options.names or FRONT_ENDS}
    preparing = {
        name: process.submit(prepare, name, options.folder, options.live) for name, process in processes.items()
    }
    tasks = {name: future.result() for name, future in preparing.items() if not failed(name, future)}
    print(f"Compiled in {time.monotonic() - start:.0f} s", flush=True)
    for name, counts in tasks.items():
        start = time.monotonic()
        autotune.tune(counts, "cuda", options.trials or 32, log, time_budget=options.time_budget, progress=False)
        print(f"{name}: {len(counts)} workloads tuned in {time.monotonic() - start:.0f} s", flush=True)
    measuring = {name: processes[name].submit(measure, log) for name in tasks}
    results = {name: future.result() for name, future in measuring.items() if not failed(name, future)}
    (options.folder / "networks.json").write_text(json.dumps(results, indent=1))
    report(results)


def failed(name: str, future) -> bool:
    if error := future.exception():
        print(f"{name} failed: {error.__cause__ or error}", flush=True)
    return bool(error)


if __name__ == "__main__":
    main()
