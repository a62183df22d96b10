"""Keys that these operators share."""

import math
from typing import Any

from autotune.language import keys, tail
from autotune.language.contiguous import MAX_RANK
from autotune.language.keys import REQUIRED, Key, Values

DTYPE = {"dtype": tail.KEYS["dtype"]}


def numbers(least: int | None, default: Any = REQUIRED) -> Key:
    return Key(lambda text: keys.integers(text, least), default, keys.joined)


def parse_real(text: str) -> float:
    if math.isnan(value := float(text)):
        raise ValueError("expected a number")
    return value


def real(default: float) -> Key:
    return Key(parse_real, default, repr)


def check_ranks(values: Values, *names: str) -> None:
    """Those keys, where given, have a number for each axis of `shape`."""
    rank = len(values["shape"])
    if rank > MAX_RANK:
        raise ValueError(f"shape has {rank} axes, and the most is {MAX_RANK}")
    for name in names:
        if values[name] is not None and len(values[name]) != rank:
            raise ValueError(f"{name} must have one number for each of the {rank} axes")
