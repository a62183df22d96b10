"""Times examples/run_network.c against the Python network, and compares their results. It needs a CUDA GPU and nvcc.

Usage: python benchmarks/exported_network.py MODEL.onnx [--shape input=8x3x224x224] [--dtype float16] [--log my.log]

Both replay a CUDA graph on arrays that stay on the device. A range runs at its largest sizes.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import autotune
from autotune.cli import main
from autotune.cli.sources import parse_shapes
from autotune.jobs.bench_model import sampler_of
from autotune.measure.turns import exclusive_use
from autotune.networks.ends import drawn
from autotune.runtime.targets import open_device, resolve

EXAMPLE = Path(__file__).parents[1] / "examples/run_network.c"
TURNS = 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--shape", action="append", default=[])
parser.add_argument("--dtype")
parser.add_argument("--log", action="append", default=[])
options = parser.parse_args()
logs = options.log or [*map(str, Path().glob("autotune.log"))]  # as `export` does
autotune.use_logs(*logs)
network = autotune.load_model(options.model, "cuda", parse_shapes(options.shape), options.dtype)
rng, device = np.random.default_rng(0), open_device(resolve("cuda"))
inputs = {port.name: drawn(rng, port) for port in network.inputs}
given, expected = ([each for each in arrays if each.size] for arrays in (inputs.values(), network(**inputs)))

with tempfile.TemporaryDirectory() as name:
    folder, flags = Path(name), [f"--shape={each}" for each in options.shape] + [f"--log={each}" for each in logs]
    flags += [f"--dtype={options.dtype}"] * bool(options.dtype)
    assert not main(["export", options.model, "--whole", "--target", "cuda", "--name", "network", "-o", name, *flags])
    for_nvcc = json.loads((folder / "network.json").read_text())["compile_options"]
    subprocess.run(["nvcc", *for_nvcc, "-I", folder, EXAMPLE, folder / "network.cu", "-o", folder / "run"], check=True)
    files = [folder / f"array{number}" for number in range(len(given) + len(expected))]
    for array, file in zip(given, files, strict=False):
        array.tofile(file)
    in_c, in_python = [], []
    with exclusive_use(resolve("cuda")), device.current():
        sample = sampler_of(network, device, inputs)
        for _ in range(TURNS):
            in_c.append(float(subprocess.check_output([folder / "run", folder / "network.weights", *files]).split()[0]))
            in_python.append(1e6 * statistics.median(sample() for _ in range(50)))
    for want, file in zip(expected, files[len(given) :], strict=True):
        got, want = np.fromfile(file, want.dtype).astype(float), want.ravel().astype(float)
        print(f"an output differs by {np.abs(got - want).max():.1e}, where the largest is {np.abs(want).max():.1e}")
print(f"C: {statistics.median(in_c):.1f} us; Python: {statistics.median(in_python):.1f} us")
