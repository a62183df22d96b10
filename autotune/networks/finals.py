"""Chooses among each workload's finalists by the time of a whole network.

A kernel that wins alone may lose in its place, where its input is in the cache and its neighbours overlap it. All the
finalists are linked into one program, on one copy of the weights, and a contender is a subset of its launches.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from autotune.dispatch.scope import Finals
from autotune.execute.arguments import Port
from autotune.execute.executor import Executor
from autotune.execute.kernels import compile_in_parallel
from autotune.execute.link import Steps, link_with_origins
from autotune.measure.turns import exclusive_use
from autotune.networks.ends import drawn, ends_of
from autotune.networks.subnormals import flushed_between_products
from autotune.operators.task import Task
from autotune.runtime.base import Device, Stream, Timer
from autotune.runtime.targets import Target, open_device
from autotune.spec.program import Program
from autotune.spec.sizes import variables

_PAIRS = 12  # a finalist must win all but one of them, which an equal one does once in 300 times
_LEAST_GAIN = 1.001
_GPU_CALLS = 4  # in a sample

Picks = Mapping[Task, int]  # the place of each task's config among its finalists; the first if it is left out


class Contenders:
    """The network with any pick of finalists. The device must be current."""

    def __init__(
        self,
        steps: Steps,
        inputs: Sequence[Port],
        finalists: Mapping[Task, Sequence[Program]],
        device: Device,
        is_late: Callable[[], bool] = lambda: False,
    ) -> None:
        programs = {(task, place): each for task, own in finalists.items() for place, each in enumerate(own)}
        every = [step._replace(task=(step.task, at)) for step in steps.steps for at in range(len(finalists[step.task]))]
        program, origins = link_with_origins(replace(steps, steps=every), programs)
        if device.info.is_cpu:
            program = flushed_between_products(program, [each._replace(task=each.task[0]) for each in origins], steps)
        binaries = compile_in_parallel(device, program, is_late)
        executor = Executor(device, program, binaries, [*steps.constants.values()])
        rng = np.random.default_rng(0)
        self._device, self._workspace = device, executor.workspace
        self.ends = ends_of(program, device, [drawn(rng, port) for port in inputs])
        calls = self._workspace.calls(tuple(each.handle for each in self.ends.values()), {})
        owners = (step.task for launch, step in zip(program.run, origins, strict=True) if launch.grid[0])
        self._calls = list(zip(owners, calls, strict=True))

    def timer(self, picks: Picks) -> Timer:
        calls = [call for (task, place), call in self._calls if place == picks.get(task, 0)]

        def enqueue(stream: Stream) -> None:
            for kernel, arguments in calls * (1 if self._device.info.is_cpu else _GPU_CALLS):
                kernel.launch(arguments, stream, {})

        self._device.collect_garbage()  # the graphs of those that lost
        return self._device.timer(enqueue)


def finals_of(steps: Steps, inputs: Sequence[Port]) -> tuple[Finals, ...]:
    """A range has none, as its configs are chosen size by size."""
    is_fixed = not variables(*(length for port in inputs for length in port.shape))
    return (partial(_fastest_in_place, steps, inputs),) * is_fixed


def _fastest_in_place(
    steps: Steps,
    inputs: Sequence[Port],
    target: Target,
    finalists: Mapping[Task, Sequence[Program]],
    is_late: Callable[[], bool],
) -> Picks:
    """Those that beat their task's first finalist. Tasks are taken in the order of `finalists`."""
    used = {step.task for step in steps.steps}
    own = {task: programs for task, programs in finalists.items() if task in used}
    if len(own) < len(used) or all(len(programs) == 1 for programs in own.values()):
        return {}
    device, picks = open_device(target), dict[Task, int]()
    with device.current(), suppress(TimeoutError):
        contenders = Contenders(steps, inputs, own, device, is_late)
        standing = contenders.timer(picks)
        for task, place in ((task, place) for task, programs in own.items() for place in range(1, len(programs))):
            if is_late():
                break
            with exclusive_use(target):
                if _beats(challenger := contenders.timer(picks | {task: place}), standing, is_late):
                    picks[task], standing = place, challenger
    return picks


def _beats(challenger: Timer, standing: Timer, is_late: Callable[[], bool]) -> bool:
    """In pairs of samples, as a shared device drifts. Most challengers are out after a few."""
    losses = 0
    for pair in range(_PAIRS):
        if is_late():
            return False
        seconds = {timer: timer() for timer in ((challenger, standing) if pair % 2 else (standing, challenger))}
        losses += seconds[challenger] * _LEAST_GAIN >= seconds[standing]
        if losses > 1:
            return False
    return True
