"""Tunes whole networks and times them against PyTorch, on a CUDA GPU: float16, batch 8, all in CUDA graphs.

Usage: python benchmarks/networks.py FOLDER [NAME...] [--trials N] [--time-budget 5m]

Each network has a process, so that they compile side by side. They use the GPU in turns.
"""

import argparse
import json
import multiprocessing
import statistics
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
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
    def __init__(self, name: str, folder: Path) -> None:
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
                self.ways[label] = self.compiled(model.half(), "autotune", options={"residual_fusion": residuals})
            else:
                self.counts |= model_tasks(self.model_file, dtype="float16", residual_fusion=residuals).counts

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


def prepare(name: str, folder: Path) -> Counter:
    import torch

    global _contest
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", autotune.AutotuneWarning)
    torch.set_grad_enabled(False)
    _contest = Contest(name, folder)
    return _contest.counts


def measure(log: Path) -> dict[str, dict[str, float]]:
    return _contest.measure(log)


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
    parser.add_argument("names", nargs="*", default=list(FRONT_ENDS))
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--time-budget", help="for each network")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    log, spawn = options.folder / "networks.log", multiprocessing.get_context("spawn")
    start = time.monotonic()
    processes = {name: ProcessPoolExecutor(1, spawn) for name in options.names}
    preparing = {name: process.submit(prepare, name, options.folder) for name, process in processes.items()}
    tasks = {name: future.result() for name, future in preparing.items() if not failed(name, future)}
    print(f"Compiled in {time.monotonic() - start:.0f} s", flush=True)
    for name, counts in tasks.items():
        start = time.monotonic()
        autotune.tune(counts, "cuda", options.trials, log, time_budget=options.time_budget, progress=False)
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
