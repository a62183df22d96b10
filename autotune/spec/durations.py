"""Lengths of time, as people write and read them."""

import math
import numbers
import re

from autotune.spec.errors import AutotuneError


def parse_seconds(name: str, value: float | str) -> float:
    number = r"(\d+(?:\.\d*)?|\.\d+)"
    seconds = math.nan
    if isinstance(value, numbers.Real):
        seconds = float(value)
    elif match := re.fullmatch(
        rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", "".join(str(value).lower().split())
    ):
        seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))
    if not 0 < seconds < math.inf:
        raise AutotuneError(f"the {name} must be a positive time such as 90s, 10m or 1h30m, not {value!r}")
    return seconds


def format_seconds(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.4g} {unit}"
