"""Compiles CUDA source. It needs no GPU and no driver."""

from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from autotune.runtime.cache import cached
from autotune.spec.errors import CompileError, DeviceError, missing_extra

_OPTIONS = ("--prec-div=false",)  # two units in the last place, with no slow path
_OLDEST_IN_CUDA_12 = 50


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def version() -> str:
    try:
        return "{}.{}".format(*_ok(nvrtc.nvrtcVersion()))
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"{missing_extra('NVRTC', 'cuda13')}, or cuda12 for a driver before 580") from error


@cache
def _capabilities() -> list[int]:
    return _ok(nvrtc.nvrtcGetSupportedArchs())


def check_suits(capability: int, driver_major: int) -> None:
    """Says which extra to install where this NVRTC's kernels would not load."""
    own = version()
    remedy = 'run pip install ".[cuda12]" in a clone of autotune, in a new environment'
    if driver_major < int(own.partition(".")[0]):
        raise DeviceError(f"the driver is for CUDA {driver_major} and NVRTC is {own}: update the driver, or {remedy}")
    if capability < (oldest := min(_capabilities())):
        problem = f"NVRTC {own} compiles for sm_{oldest} and later, and this card is sm_{capability}"
        raise DeviceError(f"{problem}: {remedy if capability >= _OLDEST_IN_CUDA_12 else 'use the opencl target'}")


def compile_with_log(source: str, architecture: str, *extra: str) -> tuple[bytes, str]:
    """For a card that is newer than this NVRTC it gives PTX, which the driver finishes as it loads it."""
    size, read = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
    if (capability := int(architecture.removeprefix("sm_").rstrip("a"))) not in _capabilities():
        earlier = max((each for each in _capabilities() if each < capability), default=capability)
        architecture, size, read = f"compute_{earlier}", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS, *extra)]
    program = _ok(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytearray(_ok(nvrtc.nvrtcGetProgramLogSize(program)))
        _ok(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(log)
        binary = bytearray(_ok(size(program)))
        _ok(read(program, binary))
        return bytes(binary), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(source: str, architecture: str) -> bytes:
    compiler = f"nvrtc {version()} {architecture} {_OPTIONS}"
    return cached(compiler, source, lambda: compile_with_log(source, architecture)[0])
