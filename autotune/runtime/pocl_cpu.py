"""The processor that PoCL compiles for.

PoCL picks its built-in functions by the processor's features, but compiles kernels for the model that its LLVM names.
The LLVM in pip's PoCL calls a Zen 5 "generic", for which nothing compiles. It takes a Zen 4 for a Zen 3, which passes
wide vectors in another way than the built-ins expect. That release has no setting for the name, so it is set in memory.
"""

import ctypes
import re
from pathlib import Path
from typing import Any

_PIP_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_TRIPLE = "x86_64-unknown-linux-gnu"
_TRIPLE_OFFSET = 632  # of its pointer, in that build's device; the model's follows

_UNKNOWN = "generic"
_AVX512 = {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_OLDEST_MODEL_WITH = {"skylake-avx512": _AVX512, "haswell": {"avx2", "bmi2", "f16c", "fma"}, "sandybridge": {"avx"}}
_MODELS_WITH_AVX512 = re.compile(r"skylake-avx512|(cannon|cascade|cooper|ice|rocket|tiger)lake.*|sapphirerapids")


def _features() -> set[str]:
    flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(flags[1].split()) if flags else set()


def fitting_model(named: str, features: set[str]) -> str:
    if named != _UNKNOWN and bool(_MODELS_WITH_AVX512.fullmatch(named)) == (features >= _AVX512):
        return named
    return next((model for model, needed in _OLDEST_MODEL_WITH.items() if needed <= features), "x86-64")


def model_field(device: Any) -> ctypes.c_char_p | None:
    """None in any build but pip's, whose layout is known."""
    if device.platform.version != _PIP_BUILD:
        return None
    triple, model = (ctypes.c_char_p.from_address(device.int_ptr + _TRIPLE_OFFSET + offset) for offset in (0, 8))
    return model if triple.value == _TRIPLE.encode() else None


def correct_model(device: Any) -> str:
    """Returns the model that it now has, where that is known."""
    if (field := model_field(device)) is None:
        return ""
    named = (field.value or b"").decode()
    if (model := fitting_model(named, _features())) != named:
        duplicate = ctypes.CDLL(None).strdup  # PoCL keeps the text for as long as the process lives
        duplicate.restype = ctypes.c_void_p
        field.value = duplicate(model.encode())
    return model


def cannot_compile(device: Any) -> bool:
    return bool(re.search(rf"-x86_64-.*-{_UNKNOWN}$", device.version)) and model_field(device) is None
