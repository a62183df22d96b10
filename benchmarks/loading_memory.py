"""Measures the host memory that loading an ONNX file takes at its peak, beyond the libraries. It needs Linux.

Usage: python benchmarks/loading_memory.py MODEL.onnx [--shape input_ids=1x128] [--target cuda]

On a CPU the device's copy of the weights counts too. Each load has a process of its own. The first starts from an empty
cache of kernels, and the second finds them all there. The compiler is a library, so its start is shown apart.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx.reference.ops  # noqa: F401 - a library, which would load on first use

import autotune
from autotune.cli.sources import parse_shapes
from autotune.networks.onnx import reader  # noqa: F401 - likewise
from autotune.runtime.targets import open_device, resolve


def megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def load(options: argparse.Namespace) -> tuple[float, float, float]:
    """What a first kernel takes, and beyond that the peak and what is held."""
    warnings.simplefilter("ignore")
    open_device(resolve(options.target))
    opened = megabytes("VmRSS")
    autotune.build("dense:m=8,n=8,k=8", options.target)  # it starts the compiler only if the cache lacks it
    before = megabytes("VmRSS")
    network = autotune.load_model(options.model, options.target, parse_shapes(options.shape))
    held = megabytes("VmRSS") - before
    del network
    return before - opened, megabytes("VmHWM") - before, held


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shape", action="append", default=[])
    parser.add_argument("--target")
    options = parser.parse_args()
    size = options.model.stat().st_size / 1e6
    with tempfile.TemporaryDirectory() as os.environ["AUTOTUNE_CACHE_DIR"]:
        for label in ("empty cache", "full cache"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                first, peak, held = pool.submit(load, options).result()
            print(
                f"{label}: a peak of {peak:.0f} MB, {peak / size:.2f} times the file's {size:.0f} MB; "
                f"{held:.0f} MB held; before it, {first:.0f} MB for a first kernel"
            )
