"""Sizes as text in exported files. A variable is `size_NAME`, so that no name of a user's is a keyword."""

import re

from autotune.spec.sizes import formula, varies

MINIMUM_IN_C = "static long long smaller(long long left, long long right) { return left < right ? left : right; }\n"


def variable(name: str) -> str:
    return f"size_{name}"


def in_python(size: int) -> int | str:
    return formula(size, variable) if varies(size) else size


def in_c(size: int, type: str = "long long") -> str:
    if not varies(size):
        return str(size)
    # A comparison is only an int, and so would its product with a plain literal be.
    text = re.sub(r"(?<=\* )(-?\d+)", r"\1LL", formula(size, variable))
    text = re.sub(r"\bmin\(", "smaller(", text).replace("//", "/")
    return text if type == "long long" else f"({type}){text}"
