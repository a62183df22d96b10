"""Compiles CUDA source. It needs no GPU and no driver."""

from typing import Any

from cuda.bindings import nvrtc

from autotune.runtime.cache import cached
from autotune.spec.errors import CompileError, DeviceError

_OPTIONS = ("--prec-div=false",)  # two units in the last place, with no slow path


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def version() -> str:
    try:
        return "{}.{}".format(*_ok(nvrtc.nvrtcVersion()))
    except (RuntimeError, OSError) as error:
        raise DeviceError("NVRTC is not installed: install this package's cuda12 or cuda13 extra") from error


def compile_with_log(source: str, architecture: str, *extra: str) -> tuple[bytes, str]:
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS, *extra)]
    program = _ok(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytearray(_ok(nvrtc.nvrtcGetProgramLogSize(program)))
        _ok(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(log)
        binary = bytearray(_ok(nvrtc.nvrtcGetCUBINSize(program)))
        _ok(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(source: str, architecture: str) -> bytes:
    compiler = f"nvrtc {version()} {architecture} {_OPTIONS}"
    return cached(compiler, source, lambda: compile_with_log(source, architecture)[0])
