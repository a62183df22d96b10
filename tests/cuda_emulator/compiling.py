"""Builds the machine, and each kernel as a library for it."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

from autotune.runtime.cache import cached
from cuda_emulator.dialects import as_cpp
from cuda_emulator.errors import require
from cuda_emulator.inline_ptx import without_asm

COMPILER = shutil.which("g++")
_MACHINE = Path(__file__).with_name("machine")
_COMMON = ("-std=c++17", "-w", "-pipe", "-fmax-errors=3", "-fno-strict-aliasing", "-fno-exceptions", f"-I{_MACHINE}")
# A fortified longjmp refuses to change stacks.
_FOR_MACHINE = ("-O1", "-U_FORTIFY_SOURCE", "-rdynamic", "-Wl,--no-as-needed", "-ldl", "-lm")
# Tests' shapes are so small that optimising would cost more than it saves. The machine has the sanitizer's handlers.
_FOR_KERNEL = ("-O0", "-shared", "-fPIC", "-nostdlib", "-Wno-narrowing", "-fsanitize=alignment,bounds")


@cache
def _version():
    return subprocess.check_output([COMPILER, "-dumpfullversion", "-dumpversion"], text=True).strip()


@cache
def _headers():
    return "".join(path.read_text() for path in sorted(_MACHINE.iterdir()))


def _build(source, options, path):
    def compile():
        command = [COMPILER, *_COMMON, "-x", "c++", "-", *options, "-o", path]
        done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=300)
        require(not done.returncode, f"g++ failed: {done.stderr[:2000]}")
        return path.read_bytes()

    binary = cached(f"g++ {_version()} {options}", _headers() + source, compile)
    if not path.exists():
        path.write_bytes(binary)
        path.chmod(0o700)
    return path


def build_machine(path):
    return _build('#include "main.cpp"', _FOR_MACHINE, path)


def build_kernel(launch, path):
    """Also returns the bytes of shared memory that it needs."""
    source, shared_bytes = as_cpp(launch)
    arguments = ", ".join(f"each[{i}]" for i in range(len(launch.arguments) + len(launch.scalars)))
    entry = f'extern "C" void emulated_kernel(ptx::Argument* each) {{ {launch.name}({arguments}); }}'
    poisons_registers = ("-ftrivial-auto-var-init=pattern",) * (int(_version().split(".")[0]) >= 12)
    return _build(f"{without_asm(source)}\n{entry}\n", _FOR_KERNEL + poisons_registers, path), shared_bytes
