"""Times a new process's way to its first result: a saved network, against ONNX Runtime on the same ONNX file.

Usage: python benchmarks/first_result.py MODEL.onnx [--target cuda --dtype float16] [--shape pixels=1x3x224x224]

It saves the network beside the model, unless --keep finds one there. Each sample is a process with an empty compile
cache, and the two take turns. The files are in the page cache, and Python's bytecode is cached, as after an install.
On the CPU the whole process counts, up to the result. On CUDA the clock starts once the context exists, and there is
no peer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import autotune
from autotune.cli.sources import parse_shapes
from autotune.runtime.base import usable_cores
from autotune.spec.dtypes import DTYPES
from autotune.spec.sizes import highest

CPU_TARGET, CUDA_TARGET = 1.5, 1.0  # times ONNX Runtime's; seconds

START = """
import json, sys, time
import numpy as np
path, folder, setting = sys.argv[1:]
inputs, marks = dict(np.load(f"{folder}/inputs.npz")), {}
"""
CONTEXT = """
from cuda.bindings import driver
driver.cuInit(0)
status, context = driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(int(setting.partition(":")[2] or 0))[1])
assert not status, status
marks["start"] = time.time()
"""
OURS = """
import autotune
network = autotune.load_network(path, setting)
marks["loaded"] = time.time()
results = network(**inputs)
"""
THEIRS = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(setting)
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
marks["loaded"] = time.time()
results = session.run(None, inputs)
"""
END = """
marks |= {"result": time.time(), "cpu": time.process_time()}
np.save(f"{folder}/result.npy", results[0].astype("float32"))
print(json.dumps(marks))
"""


def sample(script: str, path: Path, folder: Path, setting: object) -> tuple[dict[str, float], np.ndarray]:
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"AUTOTUNE_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        settings.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-W", "error::UserWarning", "-c", START + script + END, path, folder, str(setting)]
        start = time.time()
        marks = json.loads(subprocess.check_output(command, env=settings))
    start = marks.get("start", start)
    times = {"first result": marks["result"] - start, "loaded": marks["loaded"] - start, "CPU time": marks["cpu"]}
    return times, np.load(folder / "result.npy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--target", default="opencl:cpu")
    parser.add_argument("--dtype", choices=["float32", "float16"])
    parser.add_argument("--shape", action="append", default=[])
    parser.add_argument("--log", action="append", default=[])
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument("--keep", action="store_true")
    options = parser.parse_args()
    is_cuda, saved = options.target.startswith("cuda"), options.model.with_suffix(".safetensors")
    if not (options.keep and saved.exists()):
        warnings.simplefilter("ignore", autotune.AutotuneWarning)
        autotune.use_logs(*options.log)
        autotune.load_model(options.model, options.target, parse_shapes(options.shape), options.dtype).save(saved)
    rng, inputs = np.random.default_rng(0), {}
    for port in autotune.load_network(saved, options.target).inputs:
        shape = tuple(map(highest, port.shape))
        values = rng.normal(size=shape) if DTYPES[port.dtype].is_float else rng.integers(0, 2, shape)
        inputs[port.name] = values.astype(port.dtype)
    ways = {"load_network": (CONTEXT * is_cuda + OURS, saved, options.target)}
    if not is_cuda:
        ways["onnxruntime"] = THEIRS, options.model, usable_cores()
    samples, results = {name: [] for name in ways}, {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), **inputs)
        for turn in range(options.samples + 1):
            for name, (script, path, setting) in ways.items():
                times, results[name] = sample(script, path, Path(folder), setting)
                samples[name] += [times] * bool(turn)  # the first fills the caches of files and bytecode
    medians = {}
    for name, own in samples.items():
        medians[name] = {key: statistics.median(each[key] for each in own) for key in own[0]}
        spread = sorted(each["first result"] for each in own)
        shown = ", ".join(f"{key} {seconds:.2f} s" for key, seconds in medians[name].items())
        print(f"{name}: {shown} (first result from {spread[0]:.2f} to {spread[-1]:.2f})")
    ours = medians["load_network"]["first result"]
    assert np.isfinite(results["load_network"]).all()
    if is_cuda:
        print(f"{ours:.2f} s after the context; the target is {CUDA_TARGET} s")
        return
    error = np.abs(results["load_network"] - results["onnxruntime"]).max() / np.abs(results["onnxruntime"]).max()
    assert error < 1e-3, f"the results differ by {error:.1e} of the largest"
    ratio = ours / medians["onnxruntime"]["first result"]
    print(f"{ratio:.2f} times ONNX Runtime's; the target is {CPU_TARGET}. The results differ by {error:.0e}")


if __name__ == "__main__":
    main()
