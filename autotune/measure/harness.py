"""Runs programs on one problem: checks each, and only then times it."""

import math
import time
from collections.abc import Sequence

import numpy as np

from autotune.execute.executor import Executor
from autotune.measure.checker import checkers, have_diverged
from autotune.measure.protocol import Measurement, Problem
from autotune.runtime.base import Device, Handle, Stream
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.program import Program

_POISON = 0xFF  # a NaN in every floating-point type
_BAND_BYTES = 16 << 10
_SHORTEST_SECONDS = 1e-9  # a timer may read zero
_LONGEST_SAMPLE_SECONDS = 0.03
_IN_EACH_SET = ("packed", "updated")  # the roles of which a trial has a copy for each set of inputs


def input_sets(device: DeviceInfo, nbytes: int) -> int:
    """How many copies of the inputs a timing rotates through, so that together they exceed twice the cache."""
    return max(2, min(64, 2 * device.cache_bytes // max(nbytes, 1) + 1))


def problem_bytes(device: DeviceInfo, input_bytes: int, expected_bytes: int) -> int:
    """The device memory that a harness takes, but for its bands."""
    return input_sets(device, input_bytes) * input_bytes + expected_bytes


def program_bytes(device: DeviceInfo, input_bytes: int, program: Program) -> int:
    """What a trial adds to that."""
    copies = dict.fromkeys(_IN_EACH_SET, input_sets(device, input_bytes)) | {"scratch": 1, "output": 1}
    return sum(buffer.nbytes * copies.get(buffer.role, 0) for buffer in program.buffers if not buffer.updates)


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


class _Input(_Banded):
    """A first call gets only the first copy, so the second shows what that should still hold."""

    def __init__(self, device: Device, problem: Problem, data: memoryview, copies: int) -> None:
        super().__init__(device, data.nbytes, copies)
        self.data = np.frombuffer(data, np.uint8)
        self.was_written = have_diverged(device, problem, self._memory.handle, self._pitch)
        self.load()

    def load(self) -> None:
        self._device.upload(self.handles[0], self.data)
        self.replicate()


class Harness:
    def __init__(self, device: Device, problem: Problem, sample_seconds: float = 1e-3) -> None:
        """`sample_seconds` is what a sample should last on CUDA."""
        self.sample_seconds = sample_seconds
        self.device, self.checkers = device, checkers(device, problem)
        self.sets = input_sets(device.info, sum(data.nbytes for data in problem.inputs.values()))
        self.inputs = {name: _Input(device, problem, data, self.sets) for name, data in problem.inputs.items()}
        device.synchronize(device.stream)

    def measure(
        self, programs: Sequence[Program], binaries: Sequence[Sequence[bytes]], rounds: int
    ) -> list[Measurement]:
        trials = [Trial(self, program, own) for program, own in zip(programs, binaries, strict=True)]
        right = [trial for trial in trials if trial.passes_once()]
        for trial in right:
            trial.calibrate()
        quick = [trial for trial in right if trial.rough_seconds < _LONGEST_SAMPLE_SECONDS]
        turns = [trial for turn in range(rounds) for trial in (right if turn < 2 else quick)]
        if any(program.with_role("updated") for program in programs):
            for trial in turns:
                trial.sample()
        else:
            for trial, seconds in zip(turns, self.device.time_in_turns([each.timer for each in turns]), strict=True):
                trial.note(seconds)
        for trial in right:
            trial.check()  # back-to-back calls bring out races that one call does not
        return [trial.result() for trial in trials]


class Trial:
    """One program on the harness: `passes_once`, `calibrate`, any number of `sample`, `check`, `result`.

    It updates only its own copies of an input, and each only once before restoring it, so nothing drifts.
    """

    def __init__(self, harness: Harness, program: Program, binaries: Sequence[bytes] | None = None) -> None:
        self._harness, self._device = harness, harness.device
        self._executor = Executor(self._device, program, binaries)
        self._written = {
            buffer.name: _Banded(self._device, buffer.nbytes, harness.sets if buffer.role in _IN_EACH_SET else 1)
            for buffer in program.with_role("packed", "scratch", "output", "updated")
            if not buffer.updates
        }
        self._outputs = [self._written[buffer.updates or buffer.name] for buffer in program.with_role("output")]
        self._updated = [buffer.name for buffer in program.with_role("updated")]
        scalars = {
            each.name: self._device.by_value(harness.inputs[each.name].data.tobytes())
            for each in program.with_role("scalar")
        }
        self._sets: list[dict[str, Handle]] = [
            {
                name: buffer.handles[number % len(buffer.handles)]
                for name, buffer in (*harness.inputs.items(), *self._written.items())
            }
            | scalars
            for number in range(harness.sets)
        ]
        self._latest = 0  # the turn of the last call, which tells its set
        self._complaint: str | None = None
        self._seconds: list[float] = []
        self.rough_seconds = 0.0

    def _restore(self) -> None:
        for name in self._updated:
            own = self._written[name]
            self._device.copy(own.handles[0], self._harness.inputs[name].handles[0], own.nbytes)
            own.replicate()

    def passes_once(self) -> bool:
        stream = self._device.stream
        self._restore()
        self._executor.prepare(self._sets[0], stream)
        self._device.synchronize(stream)  # a kernel may preload what was packed
        self._executor.launch(self._sets[0], stream)
        self.check()
        for name, buffer in self._harness.inputs.items():
            if buffer.was_written():
                self._complaint = f"it wrote to its input {name}"
                buffer.poison()
                buffer.load()  # for the other programs
        return self._complaint is None

    def check(self) -> None:
        results = (output.handles[self._latest % len(output.handles)] for output in self._outputs)
        pairs = zip(self._harness.checkers, results, strict=True)
        self._complaint = next(filter(None, (checker.complaint(result) for checker, result in pairs)), None)
        for name, buffer in self._written.items():
            if not buffer.bands_are_intact():
                self._complaint = f"it wrote outside {name}"

    def calibrate(self) -> None:
        device, sets = self._device, self._sets
        for buffer in self._written.values():
            buffer.replicate()
        for output in self._outputs:
            output.poison()
        self._restore()
        device.synchronize(device.stream)
        start = time.perf_counter()
        self._executor.launch(sets[0], device.stream)
        device.synchronize(device.stream)
        self.rough_seconds = max(time.perf_counter() - start, _SHORTEST_SECONDS)

        # Whole turns through the sets, long enough to drown the cost of starting them; fewer for a slow kernel.
        wanted = self._harness.sample_seconds if device.info.kind == "cuda" else 4e-3
        turns = ceil_div(min(64, math.ceil(wanted / self.rough_seconds)), len(sets))
        self.calls = max(1, min(turns * len(sets), int(_LONGEST_SAMPLE_SECONDS / self.rough_seconds)))
        self.calls = min(self.calls, len(sets)) if self._updated else self.calls
        executor, calls = self._executor, self.calls

        def enqueue(stream: Stream) -> None:
            for call in range(calls):
                executor.launch(sets[(call + 1) % len(sets)], stream)

        self.timer = device.timer(enqueue)

    def sample(self) -> float:
        return self.note(self.timer(self._restore) if self._updated else self.timer())

    def note(self, seconds: float) -> float:
        """Takes a time of its timer, and gives that of one call."""
        self._latest = self.calls
        self._seconds.append(max(seconds / self.calls, _SHORTEST_SECONDS))
        return self._seconds[-1]

    def result(self) -> Measurement:
        if self._complaint:
            return Measurement("wrong_result", message=self._complaint)
        return Measurement("ok", tuple(self._seconds))
