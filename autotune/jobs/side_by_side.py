"""Times programs and the vendor libraries, in turns and in one process."""

import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from autotune.jobs.peer import Peer, has_peers
from autotune.jobs.unquantized import as_unquantized, in_floats
from autotune.language.reference import Array
from autotune.measure.harness import Harness, Trial, input_sets
from autotune.measure.local import exclusive_use
from autotune.measure.protocol import Problem
from autotune.measure.remote.wire import PeerTime
from autotune.operators.quantization import is_quantized
from autotune.operators.task import Task
from autotune.runtime.targets import Target, open_device
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import AutotuneError, AutotuneWarning, NoKernelError
from autotune.spec.program import Program

_ROUNDS = 15
_SPIN_SECONDS = 0.12  # a CPU library's threads keep spinning for a while after its call
_PEER_SLACK = 10  # separate calls round after each step; this only has to show that a peer computes the same thing


def time_side_by_side(
    task: Task, target: Target, problem: Problem, programs: dict[str, Program], with_torch_compile: bool
) -> tuple[dict[str, float], list[PeerTime]]:
    device = open_device(target)
    with exclusive_use(target), device.current():
        harness = Harness(device, problem)
        trials = {name: Trial(harness, program) for name, program in programs.items()}
        for name, trial in trials.items():
            if not trial.passes_once():
                raise NoKernelError(f"the {name} config of {task} is wrong: {trial.result().message}")
            trial.calibrate()
        calls = max(trial.calls for trial in trials.values())
        offered = list(_peers(task, device.info, problem, harness.sets, calls, with_torch_compile))
        peers = [peer for peer in offered if _agrees(task, peer, problem)]
        samplers = {name: trial.sample for name, trial in trials.items()}
        times = medians(samplers | {peer.name: peer.sample for peer in peers}, device.info.is_cpu)
    return {name: times[name] for name in programs}, [
        PeerTime(each.name, times[each.name], each.is_vendor) for each in peers
    ]


def medians(samplers: dict[str, Callable[[], float]], is_cpu: bool) -> dict[str, float]:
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
    if not has_peers(task):
        return
    inputs = {
        tensor.name: np.frombuffer(problem.inputs[tensor.name], numpy_dtype(tensor.dtype)).reshape(
            definition.shape_of(tensor)
        )
        for tensor in definition.inputs
    }
    if is_quantized(task.values):
        plain, decoded = in_floats(task, inputs, device.is_cpu)
        fewer = input_sets(device, sum(each.nbytes for each in decoded.values()))
        for peer in _libraries(plain, device, decoded, fewer, calls, with_compile):
            yield as_unquantized(peer, task, plain)
    yield from _libraries(task, device, inputs, sets, calls, with_compile)


def _libraries(
    task: Task, device: DeviceInfo, inputs: dict[str, Array], sets: int, calls: int, with_compile: bool
) -> Iterator[Peer]:
    if device.is_cpu and task.op != "attention":
        from autotune.jobs import cpu_peers

        yield from cpu_peers.peers(task, inputs, sets, calls)
    elif importlib.util.find_spec("torch"):
        import torch

        same_model = [n for n in range(torch.cuda.device_count()) if torch.cuda.get_device_name(n) == device.name]
        if task.op == "attention" and (same_model or device.is_cpu):
            from autotune.jobs import attention_peers

            yield from attention_peers.peers(task, inputs, sets, calls, None if device.is_cpu else same_model[0])
        elif same_model and is_quantized(task.values):
            from autotune.jobs import quantized_peers

            yield from quantized_peers.peers(task, inputs, sets, calls, same_model[0])
        elif same_model:
            from autotune.jobs import torch_peers

            yield from torch_peers.peers(task, inputs, sets, calls, same_model[0], with_compile)


def _agrees(task: Task, peer: Peer, problem: Problem) -> bool:
    """Attention has many peers, which differ on odd shapes. Elsewhere only an optional one may disagree."""
    if peer.result is None:
        return True
    if problem.tolerance:
        expected = np.frombuffer(problem.expected, np.float32)
        is_defined = expected != 0 if task.op == "attention" else True  # libraries differ on a query with no key
        error = np.abs(peer.result.reshape(-1) - expected).max(where=is_defined, initial=0)
        is_right = error <= _PEER_SLACK * problem.tolerance * np.abs(expected).max()
    else:
        is_right = np.array_equal(peer.result, np.frombuffer(problem.expected, np.uint8))
    if not is_right:
        message = f"{peer.name} gives another result for {task}, so its time cannot be compared"
        if task.op != "attention" and not peer.is_optional:
            raise AutotuneError(message)
        warnings.warn(message, AutotuneWarning, stacklevel=1)
    return bool(is_right)
