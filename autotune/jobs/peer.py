"""A way to the same result that ours is timed against."""

import gc
from collections.abc import Callable
from timeit import timeit
from typing import NamedTuple

from autotune.language.reference import Array
from autotune.operators.products import PRODUCTS
from autotune.operators.projection import is_projection
from autotune.operators.task import Task


class Peer(NamedTuple):
    name: str
    result: Array | None  # of one call, in our layout; none where it is not meant to be the same
    sample: Callable[[], float]  # the seconds of one call, from a run of many
    is_vendor: bool = True  # otherwise it is shown beside the ratio, and is no part of it
    is_optional: bool = False  # with another result it is left out, and is no error


def by_the_clock(run: Callable[[], object], calls: int = 1, runs: int = 1) -> Callable[[], float]:
    """A sampler of the seconds of one call, where `run` makes that many."""
    return lambda: timeit(run, gc.enable, number=runs) / (runs * calls)


def has_peers(task: Task) -> bool:
    return task.op in ("contiguous", "attention") or (
        task.op in PRODUCTS
        and not task.epilogue
        and not is_projection(task.values)
        and not task.values.get("batch_norm")
    )


def by_input_channel(task: Task, w: Array) -> Array:
    """A transposed convolution's weights as [ci, kh, kw, co / groups], which is how others count their channels."""
    turned = w.reshape(task.groups, -1, *w.shape[1:]).swapaxes(1, -1)
    return turned.copy().reshape(task.ci, *task.kernel, -1)
