"""Runs programs on one problem: checks each, and only then times it."""

import math
import time
from collections.abc import Sequence

import numpy as np

from autotune.measure.checker import checkers
from autotune.measure.protocol import Measurement, Problem
from autotune.runtime.base import Device, Executable, Handle, Stream
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.program import Program

_POISON = 0xFF  # a NaN in every floating-point type
_BAND_BYTES = 16 << 10
_SHORTEST_SECONDS = 1e-9  # a timer may read zero
_LONGEST_SAMPLE_SECONDS = 0.03


def input_sets(device: DeviceInfo, nbytes: int) -> int:
    """How many copies of the inputs a timing rotates through, so that together they exceed twice the cache."""
    return max(2, min(64, 2 * device.cache_bytes // max(nbytes, 1) + 1))


def problem_bytes(device: DeviceInfo, input_bytes: int, expected_bytes: int) -> int:
    """The device memory that a harness takes, but for its bands."""
    return input_sets(device, input_bytes) * input_bytes + expected_bytes


def program_bytes(device: DeviceInfo, input_bytes: int, program: Program) -> int:
    """What a trial adds to that."""
    copies = {"packed": input_sets(device, input_bytes), "scratch": 1, "output": 1}
    return sum(buffer.nbytes * copies.get(buffer.role, 0) for buffer in program.buffers)


class _Banded:
    """Copies of a buffer, with poisoned bands around each."""

    def __init__(self, device: Device, nbytes: int, copies: int = 1) -> None:
        self._device, self.nbytes = device, nbytes
        self._band = round_up(_BAND_BYTES, device.part_alignment)
        self._pitch = round_up(nbytes, device.part_alignment) + self._band
        self._total = self._band + copies * self._pitch
        self._memory = device.allocate(self._total)
        self.handles = [self._memory.part(self._band + copy * self._pitch, nbytes) for copy in range(copies)]
        self.poison()

    def poison(self) -> None:
        self._device.fill(self._memory.handle, _POISON, self._total)

    def replicate(self) -> None:
        """Fills the other copies from the first, doubling their number each time."""
        done, memory = 1, self._memory
        while done < len(self.handles):
            nbytes = min(done, len(self.handles) - done) * self._pitch
            self._device.copy(
                memory.part(self._band + done * self._pitch, nbytes), memory.part(self._band, nbytes), nbytes
            )
            done *= 2

    def bands_are_intact(self) -> bool:
        """Those of the first copy."""
        band, rest = self._band, self.nbytes % self._device.part_alignment
        before = self._device.download(self._memory.part(0, band), band)
        after = self._device.download(self._memory.part(band + self.nbytes - rest, band), band)
        return bool(before.min() == _POISON and after[rest:].min() == _POISON)


class Harness:
    def __init__(self, device: Device, problem: Problem) -> None:
        self.device, self.checkers = device, checkers(device, problem)
        self.sets = input_sets(device.info, sum(data.nbytes for data in problem.inputs.values()))
        self.inputs = {name: _Banded(device, data.nbytes, self.sets) for name, data in problem.inputs.items()}
        for name, buffer in self.inputs.items():
            device.upload(buffer.handles[0], np.frombuffer(problem.inputs[name], np.uint8))
            buffer.replicate()
        device.synchronize(device.stream)

    def measure(
        self, programs: Sequence[Program], binaries: Sequence[Sequence[bytes]], rounds: int
    ) -> list[Measurement]:
        trials = [Trial(self, program, own) for program, own in zip(programs, binaries, strict=True)]
        right = [trial for trial in trials if trial.passes_once()]
        for trial in right:
            trial.calibrate()
        for turn in range(rounds):
            for trial in right:
                if turn < 2 or trial.rough_seconds < _LONGEST_SAMPLE_SECONDS:
                    trial.sample()
        for trial in right:
            trial.check()  # back-to-back calls bring out races that one call does not
        return [trial.result() for trial in trials]


class Trial:
    """One program on the harness: `passes_once`, `calibrate`, any number of `sample`, `check`, `result`."""

    def __init__(self, harness: Harness, program: Program, binaries: Sequence[bytes] | None = None) -> None:
        self._harness, self._device = harness, harness.device
        self._executable = Executable(self._device, program, binaries)
        self._written = {
            buffer.name: _Banded(self._device, buffer.nbytes, harness.sets if buffer.role == "packed" else 1)
            for buffer in program.with_role("packed", "scratch", "output")
        }
        self._outputs = [self._written[buffer.name] for buffer in program.with_role("output")]
        self._sets: list[dict[str, Handle]] = [
            {
                name: buffer.handles[number % len(buffer.handles)]
                for name, buffer in (harness.inputs | self._written).items()
            }
            for number in range(harness.sets)
        ]
        self._complaint: str | None = None
        self._seconds: list[float] = []
        self.rough_seconds = 0.0

    def passes_once(self) -> bool:
        stream = self._device.stream
        self._executable.prepare(self._sets[0], stream)
        self._executable.run(self._sets[0], stream)
        self.check()
        return self._complaint is None

    def check(self) -> None:
        pairs = zip(self._harness.checkers, self._outputs, strict=True)
        self._complaint = next(filter(None, (checker.complaint(output.handles[0]) for checker, output in pairs)), None)
        for name, buffer in self._written.items():
            if not buffer.bands_are_intact():
                self._complaint = f"it wrote outside {name}"

    def calibrate(self) -> None:
        device, sets = self._device, self._sets
        for buffer in self._written.values():
            buffer.replicate()
        for output in self._outputs:
            output.poison()
        device.synchronize(device.stream)
        start = time.perf_counter()
        self._executable.run(sets[0], device.stream)
        device.synchronize(device.stream)
        self.rough_seconds = max(time.perf_counter() - start, _SHORTEST_SECONDS)

        # Whole turns through the sets, long enough to drown the cost of starting them; fewer for a slow kernel.
        wanted = 1e-3 if device.info.kind == "cuda" else 4e-3
        turns = ceil_div(min(64, math.ceil(wanted / self.rough_seconds)), len(sets))
        self.calls = max(1, min(turns * len(sets), int(_LONGEST_SAMPLE_SECONDS / self.rough_seconds)))
        executable, calls = self._executable, self.calls

        def enqueue(stream: Stream) -> None:
            for call in range(calls):
                executable.run(sets[(call + 1) % len(sets)], stream)

        self._timer = device.timer(enqueue)

    def sample(self) -> float:
        self._seconds.append(max(self._timer() / self.calls, _SHORTEST_SECONDS))
        return self._seconds[-1]

    def result(self) -> Measurement:
        if self._complaint:
            return Measurement("wrong_result", message=self._complaint)
        return Measurement("ok", tuple(self._seconds))
