"""A number as the bytes that a kernel takes by value."""

import math
import numbers
from functools import cache

import numpy as np

from autotune.spec.dtypes import DTYPES, numpy_dtype
from autotune.spec.errors import WorkloadError


@cache
def _limits(dtype: str) -> tuple[float, float]:
    if not DTYPES[dtype].is_float:
        return DTYPES[dtype].limits
    import ml_dtypes

    largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
    return -largest, largest


def scalar_bytes(name: str, value: object, dtype: str) -> bytes:
    """A float is rounded to the type. Any other change of value is refused."""
    number = value.item() if isinstance(value, np.generic | np.ndarray) and not value.shape else value
    is_float = DTYPES[dtype].is_float
    if not isinstance(number, numbers.Real if is_float else numbers.Integral):
        wanted = "a number" if is_float else "a whole number"
        given = type(value).__name__ if hasattr(number, "shape") else repr(number)[:40]
        raise WorkloadError(f"{name} is a scalar of type {dtype}: pass {wanted} from Python or NumPy, not {given}")
    low, high = _limits(dtype)
    if low > number > -math.inf or high < number < math.inf:  # type: ignore[operator]
        raise WorkloadError(f"{name} is a scalar of type {dtype}, which cannot hold {str(number)[:40]}")
    return np.array(float(number) if is_float else number, numpy_dtype(dtype)).tobytes()
