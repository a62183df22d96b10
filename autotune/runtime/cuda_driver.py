"""Checked calls into the CUDA driver."""

from typing import Any

from cuda.bindings import driver

from autotune.spec.errors import DeviceError, DeviceMemoryError


def ok(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if status := result[0]:
        if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise DeviceError(
                f"the CUDA driver reports {status.name}: if this process was forked, use the spawn method"
            )
        kind = DeviceMemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver reports {status.name}")
    return result[1] if len(result) > 1 else None


def is_capturing(stream: int) -> bool:
    """Whether work on `stream` goes into a CUDA graph. The legacy default stream cannot be captured."""
    return bool(stream and ok(driver.cuStreamIsCapturing(stream)))
