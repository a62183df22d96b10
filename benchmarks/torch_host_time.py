"""Checks BERT-base through torch.compile with no fallback, and times the host and the device, on a CUDA GPU.

Usage: python benchmarks/torch_host_time.py [--batch 1] [--ways live frozen] [--mocked]

float16, 128 tokens, random weights. It tunes nothing. The floor is the same call with a backend that does nothing but
give old results: what Dynamo's guards and its gathering of arguments take. It is timed in turns with the whole.

`--mocked` needs no GPU. A driver that only takes notes stands in, the layers are narrow, and the clock is the thread's.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.eval_frame import innermost_fn

import autotune
from autotune.networks.torch.backend import backend

TOLERANCE = 1e-2  # of the output's norm
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}


class Switched:
    """Our backend, or one that does nothing, behind the same guards."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.is_on, self._options = True, options

    def __call__(self, module: Any, inputs: Any) -> Callable[..., Any]:
        compiled, results = innermost_fn(backend(module, inputs, self._options)), None

        def run(*arguments: Any) -> Any:
            nonlocal results
            results = compiled(*arguments) if self.is_on else results
            return results

        return run


def alone(call: Callable[[], Any]) -> float:
    """The host's seconds for one call to an idle device."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_a_row(call: Callable[[], Any], count: int, clock: Callable[[], float]) -> float:
    start = clock()
    for _ in range(count):
        call()
    return (clock() - start) / count


def device_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def host_times(switch: Switched, sample: Callable[[], float]) -> str:
    pairs = []
    for _ in range(200):
        switch.is_on = False
        floor, switch.is_on = sample(), True
        pairs.append((whole := sample(), floor, whole - floor))
    medians = (statistics.median(each) * 1e6 for each in zip(*pairs, strict=True))
    return "host {:.0f} microseconds (floor {:.0f}, ours {:.0f})".format(*medians)


def mocked_timer() -> Callable[[Callable[[], Any]], float]:
    import pytest

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from recorded_torch import recorded_regions

    calls = recorded_regions(pytest.MonkeyPatch(), stream=0)
    return lambda call: calls.clear() or in_a_row(call, 10, time.thread_time)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--ways", nargs="+", default=["live", "frozen"], choices=["live", "frozen"])
    parser.add_argument("--mocked", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", autotune.AutotuneWarning)
    with torch.device("cpu" if arguments.mocked else "cuda"):
        model = transformers.BertModel(transformers.BertConfig(**NARROW if arguments.mocked else {})).half().eval()
        ids, mask = torch.randint(30000, (arguments.batch, 128)), (torch.arange(128) < 100).repeat(arguments.batch, 1)
    timer, want, errors = mocked_timer() if arguments.mocked else alone, model(ids, mask)[0].float(), []
    if not arguments.mocked:
        print(f"eager: a call {in_a_row(lambda: model(ids, mask), 100, device_clock) * 1e6:.0f} microseconds")
    for label in arguments.ways:
        torch.compiler.reset()  # or each call would first fail the guards of the ways before
        switch = Switched({"fallback": False, "freeze": label == "frozen"})
        call = partial(torch.compile(model, backend=switch), ids, mask)
        call()
        report = f"{label}: {host_times(switch, partial(timer, call))}"
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
            report += f"; with guards skipped, {host_times(switch, partial(timer, call))}"
        if not arguments.mocked:
            errors.append(float((call()[0] - want).norm() / want.norm()))
            report += f"; a call {in_a_row(call, 100, device_clock) * 1e6:.0f}, error {errors[-1]:.1e}"
        print(report, flush=True)
    if not all(each < TOLERANCE for each in errors):
        raise SystemExit(f"an error is not below {TOLERANCE}")


if __name__ == "__main__":
    main()
