"""Which old trials are worth learning from."""

import math
import random

from autotune.language.task import Task
from autotune.logs.files import Entry
from autotune.ops import neighbours


def distance(one: Task, other: Task) -> tuple[float, float]:
    """Related tasks come first. Of the others, those of one type that do about as much work on as much memory."""
    if (close := neighbours.distance(one, other)) < math.inf:
        return close, 0
    a, b = one.definition, other.definition
    sizes = ((a.flops, b.flops), (a.nbytes, b.nbytes), (a.output.size, b.output.size))
    apart = sum(abs(math.log((x + 1) / (y + 1))) for x, y in sizes)
    return math.inf, apart + (one.op != other.op) + 10 * (a.output.dtype != b.output.dtype)


def thinned(entries: list[Entry], most: int) -> list[Entry]:
    """The fastest third of `most`, and a fair sample of the rest."""
    if len(entries) <= most:
        return entries
    ordered = sorted(entries, key=lambda entry: entry.record.seconds if entry.record.is_ok else math.inf)
    return ordered[: most // 3] + random.Random(0).sample(ordered[most // 3 :], most - most // 3)
