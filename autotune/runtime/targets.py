"""From a target's name to a device."""

from functools import cache
from types import ModuleType
from typing import NamedTuple

from autotune.runtime.base import Device
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError, DeviceError, missing_extra, suggestion

KINDS = ("cuda", "opencl")
_EXAMPLES = ("cuda", "cuda:1", "opencl", "opencl:cpu", "opencl:gpu", "opencl:1")


class Target(NamedTuple):
    kind: str
    number: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"


def _cuda() -> ModuleType:
    try:
        from autotune.runtime import cuda
    except ImportError as error:
        raise DeviceError(f"{missing_extra('cuda-bindings', 'cuda13')}, or cuda12 for a driver before 580") from error
    return cuda


def _opencl() -> ModuleType:
    try:
        from autotune.runtime import opencl
    except ImportError as error:
        raise DeviceError(f"PyOpenCL cannot be imported: {error}") from error
    return opencl


def parts_of(name: str | None) -> tuple[str, str]:
    """A target's kind, and which device of that kind. Either may be empty."""
    kind, _, which = "".join(str(name or "").lower().split()).partition(":")
    return kind, which


def targets_of(kind: str) -> list[Target]:
    """At least one, or a `DeviceError` that says why not."""
    count = _cuda().device_count() if kind == "cuda" else len(_opencl().all_devices())
    if not count:
        hint = "" if kind == "cuda" else ": install a vendor's driver, or pyopencl[pocl] for the CPU"
        raise DeviceError(f"no {kind} device was found{hint}")
    return [Target(kind, number) for number in range(count)]


@cache
def resolve(name: str | None) -> Target:
    """With no name: a CUDA GPU, else an OpenCL GPU, else the OpenCL CPU device."""
    if name is None:
        try:
            describe(target := resolve("cuda"))
        except DeviceError:
            return resolve("opencl")
        return target
    kind, which = parts_of(name)
    if kind not in KINDS or not (which == "" or which.isdecimal() or (kind == "opencl" and which in ("cpu", "gpu"))):
        raise AutotuneError(f"unknown target {name!r}: {suggestion(str(name), _EXAMPLES)}")
    try:
        found = targets_of(kind)
        if which.isdecimal():
            found = found[int(which) :]
        elif kind == "opencl":
            found = [found[number] for number in _opencl().preferred([which] if which else ["gpu", "cpu"])]
        if not found:
            raise DeviceError("there is no such device; `autotune devices` lists them")
    except DeviceError as error:
        raise DeviceError(f"target {name} is not available: {error}") from None
    return found[0]


def describe(target: Target) -> DeviceInfo:
    """Without opening the device."""
    if target.kind == "cuda":
        return _cuda().describe(target.number)
    return _opencl().describe(_opencl().all_devices()[target.number])


@cache
def identity(target: Target) -> str:
    """The same in every process, however it numbers its devices, and through CUDA and OpenCL alike."""
    if target.kind == "cuda":
        return _cuda().identity(target.number)
    return _opencl().identity(_opencl().all_devices()[target.number]) or str(target.number)


@cache
def open_device(target: Target) -> Device:
    if target.kind == "cuda":
        _cuda().device_count()  # starts the driver
        return _cuda().CudaDevice(target.number)
    return _opencl().OpenCLDevice(_opencl().all_devices()[target.number])
