"""Tunes and times through servers of this tree and of another checkout, with tuners of both.

Usage: python benchmarks/other_release.py CHECKOUT [--target opencl:cpu] [--trials 3]

Every pairing must end with no failed trial, and each release must read the log that the other has added to.
A checkout with no ranges must be refused as their server, and must skip their records with a warning.
One with no scalars, updates or float64 must be refused as their server before any trial is logged.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from remote_helpers import Processes  # noqa: E402

TIMED = "dense:m=33,n=40,k=72,weight=constant,bias=true,act=relu"
WORKLOADS = [
    TIMED,
    "conv2d:n=1,h=9,w=11,ci=8,co=24,kernel=3,pad=1,residual=add,dtype=float16",
    "contiguous:shape=33x70,perm=1x0,dtype=uint8",
    "net.reduce:shape=20x400,axes=1,kind=softmax",
]
RANGES = ["dense:m=1..40,n=40,k=72,weight=constant,bias=true,act=relu", "doubled:n=1..64"]
BY_HAND = ["saxpy:n=300", "histogram:n=3000", "stencil:rows=9,columns=37"]
DEFINITION = """import autotune

@autotune.workload
def doubled(n: int):
    x = autotune.tensor("x", (n,))
    return autotune.compute((n,), lambda i: 2 * x[i])
"""


def run(tree: Path, *arguments: object) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "autotune", *map(str, arguments), "--json"]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree)}, capture_output=True, text=True)


def autotune(tree: Path, *arguments: object) -> list[dict]:
    done = run(tree, *arguments)
    if done.returncode or "skipped" in done.stderr:
        sys.exit(f"{tree}: {arguments[0]}: {done.stderr}")
    return json.loads(done.stdout)


def check_ranges(other: Path, servers: dict[Path, str], trials: int) -> int:
    """Adds ranges to the log, and counts what goes wrong."""
    Path("own.py").write_text(DEFINITION)
    options, log = ["--import", "own.py", "--trials", trials], Path("autotune.log")
    autotune(ROOT, "tune", "doubled:n=7", *options, "--rpc", servers[ROOT])
    before = autotune(other, "best", log)
    autotune(ROOT, "tune", *RANGES, *options, "--rpc", servers[ROOT])
    lent = run(ROOT, "tune", *RANGES, *options, "--log", "lent.log", "--rpc", servers[other])
    if autotune(ROOT, "best", log) == json.loads((read := run(other, "best", log)).stdout):
        checks = {"serves ranges": not lent.returncode}
    else:
        lines = enumerate(log.read_text().splitlines(), 1)
        ranged = [number for number, line in lines if "at" in json.loads(line)["input"]]
        named, counted = re.findall(r":(\d+): skipped", read.stderr), re.findall(r"(\d+) more lines", read.stderr)
        text, compacted = log.read_text(), run(other, "best", log, "-o", log)
        checks = {
            "is refused as a server of ranges": "too old to run the kernels of a range" in lent.stderr,
            "skips each record of a range with a warning": len(named) + sum(map(int, counted)) == len(ranged),
            "reads the rest": json.loads(read.stdout) == before,
            "will not compact them away": compacted.returncode == 2 and log.read_text() == text,
            "goes on tuning": not run(other, "tune", "doubled:n=9", *options, "--rpc", servers[ROOT]).returncode,
        }
    for claim, holds in checks.items():
        print(f"{other} {claim}: {holds}")
    return list(checks.values()).count(False)


def check_kernels_by_hand(other: Path, servers: dict[Path, str]) -> int:
    """Counts the examples that the other's server neither passes nor is refused for."""
    failures = 0
    for workload in BY_HAND:
        name = workload.partition(":")[0]
        command = ["tune", workload, "--import", ROOT / f"examples/{name}.py", "--trials", 1]
        autotune(ROOT, *command, "--log", "own.log", "--rpc", servers[ROOT])
        lent = run(ROOT, *command, "--log", log := Path(f"{name}.log"), "--rpc", servers[other])
        is_refused = "is too old to" in lent.stderr and not (log.exists() and log.read_text())
        print(f"{other} serves {name}: {lent.stderr.splitlines()[-1] if lent.returncode else True}")
        failures += bool(lent.returncode) and not is_refused
    return failures


def main(other: Path, target: str, trials: int) -> int:
    os.environ["AUTOTUNE_TOKEN"], failures = secrets.token_hex(), 0
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        os.chdir(folder)  # or else the working folder's package would come first
        servers = {tree: processes.server("--target", target, PYTHONPATH=str(tree)).address for tree in (ROOT, other)}
        log = Path("autotune.log")
        for turn, (tuner, server) in enumerate([(other, ROOT), (ROOT, other)], 1):
            autotune(tuner, "tune", *WORKLOADS, "--trials", turn * trials, "--rpc", servers[server])
            [row] = autotune(tuner, "bench", TIMED, "--rpc", servers[server])
            statuses = Counter(json.loads(line)["result"]["status"] for line in log.read_text().splitlines())
            failures = statuses.total() - statuses["ok"]
            print(f"{tuner} through {server}: {dict(statuses)} so far, timed beside {row['peer']}")
        for tree in servers:
            print(f"{tree} finds {len(autotune(tree, 'best', log))} best records of {len(WORKLOADS)}")
        failures += check_ranges(other, servers, trials) + check_kernels_by_hand(other, servers)
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--target", default="opencl:cpu")
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    sys.exit(main(options.checkout.resolve(), options.target, options.trials))
