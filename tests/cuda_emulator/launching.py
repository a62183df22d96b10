"""Runs a program's launches, each in a process of its own, on buffers that are files."""

import math
import mmap
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from autotune.spec.integers import round_up
from autotune.spec.program import ALIGNMENT
from cuda_emulator.compiling import build_kernel, build_machine
from cuda_emulator.errors import EmulationError, require
from cuda_emulator.tensor_maps import encoded

_POISON = 0xFF
_GUARD_BYTES = 4096
_MOST_SHARED_BYTES = 227 << 10


class _Buffer:
    """Its end is the file's, but for alignment, so that an access beyond it faults. All else is poison."""

    def __init__(self, buffer, path, contents):
        self.name, self.role, self._path = buffer.name, buffer.role, path
        padded = round_up(buffer.nbytes, ALIGNMENT)
        whole = np.full(round_up(padded + _GUARD_BYTES, mmap.PAGESIZE), _POISON, np.uint8)
        self._own = slice(whole.size - padded, whole.size - padded + buffer.nbytes)
        if contents is not None:
            whole[self._own] = np.ascontiguousarray(contents).reshape(-1).view(np.uint8)
        whole.tofile(path)

    def words(self, is_preparing):
        is_writable = self.role in ("scratch", "output", "updated") or (is_preparing and self.role == "packed")
        return [self.name, self._path, self._own.stop - self._own.start, int(is_writable)]

    def read(self):
        whole = np.fromfile(self._path, np.uint8)
        around = whole[: self._own.start], whole[self._own.stop :]
        require(all((each == _POISON).all() for each in around), f"a write out of bounds of {self.name}")
        return whole[self._own]


def run_program(program, inputs, timeout=120):
    """The bytes of every buffer that it writes, by name. `inputs` has an array for each that a call passes."""
    require(not program.variables, f"the program still has sizes: {program.variables}")
    with tempfile.TemporaryDirectory(prefix="autotune-emulator-") as name:
        folder, given = Path(name), program.given
        machine = build_machine(folder / "machine")
        buffers = {
            each.name: _Buffer(each, folder / f"{at}.bytes", inputs[each.name] if each in given else None)
            for at, each in enumerate(program.buffers)
        }
        for at, launch in enumerate(program.launches):
            try:
                library, shared_bytes = build_kernel(launch, folder / f"{at}.so")
                arguments = _arguments(launch, buffers, is_preparing=at < len(program.prepare))
                _run([machine, library, *_geometry(launch, shared_bytes), *arguments], timeout)
            except EmulationError as error:
                raise EmulationError(f"{launch.name}: {error}") from None
        return {each.name: buffers[each.updates or each.name].read() for each in program.buffers if each not in given}


def _geometry(launch, shared_bytes):
    require(1 <= math.prod(launch.block) <= 1024, f"a block of {launch.block} threads")
    require(
        launch.cluster <= 8 and launch.grid[0] % launch.cluster == 0, f"{launch.grid} in clusters of {launch.cluster}"
    )
    require(shared_bytes <= _MOST_SHARED_BYTES, f"{shared_bytes} bytes of shared memory")
    return [*(*launch.grid, 1, 1)[:3], *(*launch.block, 1, 1)[:3], launch.cluster, shared_bytes]


def _arguments(launch, buffers, is_preparing):
    for argument, name in zip(launch.arguments, launch.buffers, strict=True):
        own = buffers[name].words(is_preparing)
        if buffers[name].role == "scalar":
            yield from ["scalar", int.from_bytes(buffers[name].read(), "little", signed=True)]
        else:
            yield from ["buffer", *own] if isinstance(argument, str) else ["map", *own, *encoded(argument)]
    for scalar in launch.scalars:
        yield from ["scalar", scalar]


def _run(command, timeout):
    try:
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise EmulationError(f"it did not end in {timeout} s") from None
    require(not done.returncode, done.stderr or f"it ended with status {done.returncode}")
