"""Checks BERT-base through torch.compile with no fallback, and times the host and the device, on a CUDA GPU.

Usage: python benchmarks/torch_host_time.py [--batch 1] [--ways live frozen]

float16, 128 tokens, random weights. It tunes nothing. `empty` is a backend that does nothing but give old results, so
its host time is what PyTorch's guards and wrappers take.
"""

import argparse
import statistics
import time
import warnings
from typing import Any

import torch
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import autotune

TOLERANCE = 1e-2  # of the output's norm


def empty(module: Any, _: Any) -> Any:
    results: list[Any] = []
    return make_boxed_func(lambda *arguments: results or results.extend(module(*arguments)) or results)


def microseconds(way: Any, ids: Any, mask: Any) -> tuple[float, float]:
    """Of the host, for one call to an idle device, and of a call among many."""
    alone = []
    for _ in range(60):
        torch.cuda.synchronize()
        start = time.perf_counter()
        way(ids, mask)
        alone.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(100):
        way(ids, mask)
    torch.cuda.synchronize()
    return statistics.median(alone) * 1e6, (time.perf_counter() - start) * 1e4


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--ways", nargs="+", default=["live", "frozen"], choices=["live", "frozen", "empty"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", autotune.AutotuneWarning)
    with torch.device("cuda"):
        model = transformers.BertModel(transformers.BertConfig()).half().eval()
        ids, mask = torch.randint(30000, (arguments.batch, 128)), (torch.arange(128) < 100).repeat(arguments.batch, 1)
    want, errors = model(ids, mask)[0].float(), []
    print("eager: host {:.0f} microseconds, a call {:.0f}".format(*microseconds(model, ids, mask)), flush=True)
    for label in arguments.ways:
        torch.compiler.reset()  # or each call would first fail the guards of the ways before
        ours = {"backend": "autotune", "options": {"fallback": False, "freeze": label == "frozen"}}
        way = torch.compile(model, **{"backend": aot_autograd(fw_compiler=empty)} if label == "empty" else ours)
        host, call = microseconds(way, ids, mask)
        errors.append(float((way(ids, mask)[0] - want).norm() / want.norm()))
        print(f"{label}: host {host:.0f} microseconds, a call {call:.0f}, error {errors[-1]:.1e}", flush=True)
    if not all(each < TOLERANCE for each in errors):
        raise SystemExit(f"an error is not below {TOLERANCE}")


if __name__ == "__main__":
    main()
