"""Times `autotune best -o` on large synthetic logs, and entering `apply_best`. It needs no device.

Usage: python benchmarks/log_scale.py [--records N]
Every record is a distinct config. One in 20 is a confirmation, and one in 50 a wrong result.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = {"kind": "cuda", "device": "NVIDIA H100 80GB HBM3", "compute_units": 132, "driver": "CUDA 13.0, NVRTC 13.0"}
KNOBS = {"depth_layout": "direct", "swizzle": 128, "boxes": 1, "tile_m": 128, "group_rows": 64, "tile_n": 128}
KNOBS |= {"split_k": 1, "multicast": "a", "persistent": False, "stages": 4, "store": "tma", "band": 1, "overlap": "end"}
ENTER = """if True:
    import sys, time
    from autotune import apply_best
    start = time.perf_counter()
    with apply_best(sys.argv[1]):
        print(time.perf_counter() - start)"""


def write(path: Path, records: int, workloads: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(records):
            size = number % workloads
            workload = f"conv2d:n={1 + size % 64},h=56,w=56,ci={1 + size // 64},co=64,kernel=3,pad=1,dtype=float16"
            seconds = [round(rng.uniform(1e-5, 2e-5), 9) for _ in range(3)]
            status = "wrong_result" if rng.random() < 0.02 else "ok"
            record = {
                "version": 1,
                "input": {"workload": f"{workload},weight=constant,bias=true,act=relu", "target": TARGET},
                "config": {"schedule": "conv2d_nhwc.wgmma", "knobs": KNOBS | {"prefetch": number}},
                "result": {
                    "status": status,
                    "seconds": seconds,
                    "time": 1e9 + number,
                    "confirmed": rng.random() < 0.05,
                },
                "autotune_version": "0.1.0",
            }
            print(json.dumps(record), file=file)


def compact(log: Path) -> str:
    start = time.perf_counter()
    command = [sys.executable, "-m", "autotune", "best", str(log), "-o", str(log.with_name("best.log"))]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise SystemExit("autotune best failed")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    most = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "trials.log"
        for workloads in (100, 10_000):
            write(log, 10_000, workloads)
            times = [float(subprocess.check_output([sys.executable, "-c", ENTER, log])) for _ in range(3)]
            print(f"apply_best, 10,000 records of {workloads:,} workloads: {sorted(times)[1]:.2f} s", flush=True)
        for records in (most // 10, most):
            write(log, records, 10_000)
            print(f"best -o, {records:,} records ({log.stat().st_size >> 20} MB): {compact(log)}", flush=True)


if __name__ == "__main__":
    main()
