"""Checks a network with live and with frozen weights against eager PyTorch, and times both, on a CUDA GPU.

Usage: python benchmarks/live_weights.py [NAME]

float16, batch 8, in CUDA graphs. It tunes nothing, so it runs the shipped configs or those of AUTOTUNE_LOGS.
"""

import argparse
import copy
import warnings

import models
import torch

import autotune
from autotune.jobs.side_by_side import medians
from autotune.jobs.torch_peers import graph_timer

TOLERANCE = 1e-2  # of the output's norm


def error(way, reference, images) -> float:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        want = copy.deepcopy(reference).float()(images.float())
    return float((way(images) - want).norm() / want.norm())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="resnet50", choices=sorted(models.SIDES.keys() - {"detr_r50"}))
    name = parser.parse_args().name
    warnings.simplefilter("ignore", autotune.AutotuneWarning)
    warnings.filterwarnings("error", "Inductor failed")
    model = models.build(name, models.SIDES[name], "cuda").half()
    images = torch.randn(8, 3, *models.SIDES[name], device="cuda").half().contiguous(memory_format=torch.channels_last)
    references = {"frozen": copy.deepcopy(model), "live": model}
    ways, errors = {}, []
    for label, reference in references.items():
        ways[label] = torch.compile(model, backend="autotune", dynamic=False, options={"freeze": label == "frozen"})
        errors.append(error(ways[label], reference, images))
        print(f"{label}: relative error {errors[-1]:.1e}", flush=True)
    seconds = medians({label: graph_timer(way, [images], calls=2) for label, way in ways.items()}, is_cpu=False)
    for weight in model.parameters():
        weight.data.mul_(0.9)
    for label, way in ways.items():
        errors.append(error(way, references[label], images))
        print(f"{label}: {seconds[label] * 1e6:.0f} microseconds, and an error of {errors[-1]:.1e} after a write")
    print(f"live over frozen: {seconds['live'] / seconds['frozen']:.2f}")
    if not all(each < TOLERANCE for each in errors):
        raise SystemExit(f"an error is not below {TOLERANCE}")


if __name__ == "__main__":
    main()
