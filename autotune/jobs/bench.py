"""Times the tuned config, the default one and the vendor libraries, in turns and in one process."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from autotune.jobs.peer import Peer
from autotune.language.task import Task
from autotune.logs.best import LogIndex
from autotune.measure.harness import Harness, Trial
from autotune.measure.local import exclusive_use
from autotune.measure.protocol import Measurer, Problem
from autotune.ops.dispatch import from_logs
from autotune.runtime.targets import Target, open_device
from autotune.schedule.space import Space
from autotune.search.problems import random_problem
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import AutotuneError, NoKernelError
from autotune.spec.program import Program

_ROUNDS = 15
_SPIN_SECONDS = 0.12  # a CPU library's threads keep spinning for a while after its call
_PEER_SLACK = 10  # separate calls round after each step; this only has to show that a peer computes the same thing


@dataclass
class Row:
    """Times are in seconds. `ratio` is the fastest vendor peer's time over ours: tuned, or else default."""

    workload: str
    schedule: str
    tuned: float | None
    default: float
    without_dependent_launch: float | None
    peer: str | None
    peer_seconds: float | None
    ratio: float | None
    others: dict[str, float] = field(default_factory=dict)


def bench(task: Task, target: Target, logs: LogIndex, with_torch_compile: bool = False) -> Row:
    device = open_device(target)
    schedule, programs = _contenders(task, device.info, logs)
    problem = random_problem(task.definition, seed=1)

    with exclusive_use(target), device.current():
        harness = Harness(device, problem)
        trials = {name: Trial(harness, program) for name, program in programs.items()}
        for name, trial in trials.items():
            if not trial.passes_once():
                raise NoKernelError(f"the {name} config of {task} is wrong: {trial.result().message}")
            trial.calibrate()
        calls = max(trial.calls for trial in trials.values())
        peers = list(_peers(task, device.info, problem, harness.sets, calls, with_torch_compile))
        for peer in peers:
            _check_peer(task, peer, problem)
        samplers = {name: trial.sample for name, trial in trials.items()}
        times = _medians(samplers | {peer.name: peer.sample for peer in peers}, device.info.is_cpu)
    return _row(task, schedule, times, peers)


def bench_remotely(task: Task, measurer: Measurer, logs: LogIndex) -> Row:
    """With no peers: a measurer runs only programs."""
    schedule, programs = _contenders(task, measurer.device, logs)
    problem = random_problem(task.definition, seed=1)
    try:
        results = dict(zip(programs, measurer.compare(problem, list(programs.values())).result(), strict=True))
    finally:
        measurer.forget(problem)
    for name, result in results.items():
        if result.status != "ok":
            raise NoKernelError(f"the {name} config of {task} ends in {result.status}: {result.message}")
    return _row(task, schedule, {name: result.median for name, result in results.items()}, [])


def _contenders(task: Task, device: DeviceInfo, logs: LogIndex) -> tuple[str, dict[str, Program]]:
    """The name of the schedule that would run, and our programs to time."""
    space = Space(task, device)
    tuned = from_logs(space, (logs,))
    ours = tuned or space.default
    programs = {"default": space.default.plan.program()} | ({"tuned": tuned.plan.program()} if tuned else {})
    if device.has_dependent_launch:
        programs["serial"] = ours.plan.program().without_dependent_launch()
    return ours.schedule.name, programs


def _row(task: Task, schedule: str, times: dict[str, float], peers: list[Peer]) -> Row:
    fastest = min((peer.name for peer in peers if peer.is_vendor), key=times.__getitem__, default=None)
    return Row(
        workload=str(task),
        schedule=schedule,
        tuned=times.get("tuned"),
        default=times["default"],
        without_dependent_launch=times.get("serial"),
        peer=fastest,
        peer_seconds=times[fastest] if fastest else None,
        ratio=times[fastest] / times.get("tuned", times["default"]) if fastest else None,
        others={peer.name: times[peer.name] for peer in peers if not peer.is_vendor},
    )


def _medians(samplers: dict[str, Callable[[], float]], is_cpu: bool) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(_ROUNDS):
        for name, sample in samplers.items():
            if is_cpu:
                time.sleep(_SPIN_SECONDS)
                sample()  # wakes this contender's own threads
            samples[name].append(sample())
    return {name: statistics.median(own) for name, own in samples.items()}


def _peers(
    task: Task, device: DeviceInfo, problem: Problem, sets: int, calls: int, with_compile: bool
) -> Iterator[Peer]:
    definition = task.definition
    inputs = {
        tensor.name: np.frombuffer(problem.inputs[tensor.name], numpy_dtype(tensor.dtype)).reshape(
            definition.shape_of(tensor)
        )
        for tensor in definition.inputs
    }
    if device.is_cpu:
        from autotune.jobs import cpu_peers

        yield from cpu_peers.peers(task, inputs, sets, calls)
    elif importlib.util.find_spec("torch"):
        import torch

        same_model = [n for n in range(torch.cuda.device_count()) if torch.cuda.get_device_name(n) == device.name]
        if same_model:
            from autotune.jobs import torch_peers

            yield from torch_peers.peers(task, inputs, sets, calls, same_model[0], with_compile)


def _check_peer(task: Task, peer: Peer, problem: Problem) -> None:
    if peer.result is None:
        return
    if problem.tolerance:
        expected = np.frombuffer(problem.expected, np.float32)
        error = np.abs(peer.result.reshape(-1) - expected).max()
        is_right = error <= _PEER_SLACK * problem.tolerance * np.abs(expected).max()
    else:
        is_right = np.array_equal(peer.result, np.frombuffer(problem.expected, np.uint8))
    if not is_right:
        raise AutotuneError(f"{peer.name} gives another result for {task}, so its time cannot be compared")
