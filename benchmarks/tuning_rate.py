"""Trials a second, time to the first result and peak memory of `autotune tune`, from an empty compile cache.

Usage: python benchmarks/tuning_rate.py ARGUMENTS OF autotune tune
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autotune.logs.files import read_logs

# The peak of the tuner's process alone, without its workers.
TUNER = """
import resource, sys
from autotune.cli import main
status = main(sys.argv[1:])
print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
sys.exit(status)
"""

with tempfile.TemporaryDirectory() as folder:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", default=Path(folder, "rate.log"))
    options, arguments = parser.parse_known_args()
    start = time.time()
    command = [sys.executable, "-c", TUNER, "tune", *arguments, "--log", options.log]
    subprocess.run(command, env=os.environ | {"AUTOTUNE_CACHE_DIR": folder}, check=True)
    seconds = time.time() - start
    results = [entry.record.result for entry in read_logs([options.log])]
    ends = [result.time for result in results if result.time > start and not result.confirmed]
print(f"first result: {min(ends) - start:.1f} s")
print(f"{len(ends)} trials in {seconds:.1f} s: {len(ends) / seconds:.1f} a second")
