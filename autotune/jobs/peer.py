"""A way to the same result that ours is timed against."""

from collections.abc import Callable
from typing import NamedTuple

from autotune.language.reference import Array
from autotune.language.tail import PRODUCTS
from autotune.language.task import Task


class Peer(NamedTuple):
    name: str
    result: Array | None  # of one call, in our layout; none where it is not meant to be the same
    sample: Callable[[], float]  # the seconds of one call, from a run of many
    is_vendor: bool = True  # otherwise it is shown beside the ratio, and is no part of it


def has_peers(task: Task) -> bool:
    return task.op in (*PRODUCTS, "contiguous")
