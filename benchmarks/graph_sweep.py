"""Checks random ONNX graphs, unfused and fused, against ONNX Runtime.

Usage: python benchmarks/graph_sweep.py COUNT [--first SEED] [--target T]
Without a target, each workload runs as its NumPy reference. The exit status is 1 after any failure.
"""

import argparse
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from random_graphs import check

from autotune import AutotuneWarning

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--target")
    options, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore", AutotuneWarning)
    for seed in range(options.first, options.first + options.count):
        try:
            check(seed, options.target)
        except Exception as error:
            failures += 1
            print(f"{seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{options.count} graphs, {failures} failures")
    sys.exit(bool(failures))
