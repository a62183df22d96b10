"""Prints layer-like float16 workloads from a seed, to show that no speed rests on a listed shape.

Usage: python benchmarks/random_layers.py SEED [COUNT]
"""

import random
import sys

from autotune import Task

CHANNELS = (32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)
WIDTHS = (384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120)
TAILS = ("bias=true", "bias=true,act=relu", "bias=true,residual=add,post=relu")


def layer(rng: random.Random) -> str:
    if rng.random() < 0.35:
        tokens = rng.choice((1, 8, 32, 77, 128, 197, 384, 512, 1000, 1576, 2048, 4096))
        return f"dense:m={tokens},n={rng.choice(WIDTHS)},k={rng.choice(WIDTHS)},bias={rng.choice(('true', 'false'))}"
    height = rng.choice((7, 10, 14, 19, 20, 28, 38, 40, 56, 64, 80))
    image = f"n={rng.choice((1, 2, 4, 8, 16))},h={height},w={rng.choice((height, height, height * 4 // 3))}"
    window = f"kernel={rng.choice((1, 1, 3, 3, 3, 5))},stride={rng.choice((1, 1, 1, 2))}"
    pad = int(window[len("kernel=")]) // 2
    return f"conv2d:{image},ci={rng.choice(CHANNELS)},co={rng.choice(CHANNELS)},{window},pad={pad},{rng.choice(TAILS)}"


def layers(seed: int, count: int = 20) -> list[Task]:
    rng, tasks = random.Random(seed), {}
    while len(tasks) < count:
        task = Task.parse(f"{layer(rng)},dtype=float16,weight=constant")
        if 2e7 <= task.definition.flops <= 1e11:  # the range of real networks' layers
            tasks[task] = None
    return list(tasks)


if __name__ == "__main__":
    print(*layers(*map(int, sys.argv[1:])), sep="\n")
