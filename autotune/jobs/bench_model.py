"""Times a whole ONNX model: tuned, untuned and, on the CPU, in ONNX Runtime. A range is timed at its largest."""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from autotune.dispatch.scope import apply_best, collect
from autotune.jobs.bench import Row, row_of
from autotune.jobs.breakdown import breakdown
from autotune.jobs.peer import by_the_clock
from autotune.jobs.side_by_side import medians
from autotune.language.definition import tolerance_of
from autotune.language.reference import Array
from autotune.measure.local import exclusive_use
from autotune.measure.remote.wire import PeerTime
from autotune.networks.ends import drawn, ends_of
from autotune.networks.network import Network, load_model
from autotune.networks.onnx import Shapes
from autotune.operators.quantization import EIGHT_BITS
from autotune.operators.task import spell_point
from autotune.runtime.base import Device, Stream, usable_cores
from autotune.runtime.targets import Target, open_device
from autotune.spec.errors import AutotuneError, AutotuneWarning
from autotune.spec.sizes import highest

_CALLS = 4  # in a sample
_CODE_STEP = 1 / 256  # where activations are rounded to codes, a tie may fall either way
_DEPTH_SLACK = 20  # errors add up over the layers; this only has to show that both compute the same thing


def bench_model(
    path: str, target: Target, logs: Sequence[Path], shapes: Shapes, dtype: str | None, by_kernel: bool = False
) -> Row:
    device, networks = open_device(target), {}
    for name in ("fallback", "tuned") if logs else ("fallback",):
        with collect(), apply_best(*logs) if name == "tuned" else nullcontext():  # collecting keeps warnings away
            networks[name] = network = load_model(path, str(target), shapes, dtype)
    rng = np.random.default_rng(0)
    inputs = {port.name: drawn(rng, port) for port in network.inputs}
    with exclusive_use(target), device.current():
        samplers = {name: sampler_of(each, device, inputs) for name, each in networks.items()}
        if device.info.is_cpu and dtype in (None, "float32") and importlib.util.find_spec("onnxruntime"):
            samplers |= _onnx_runtime(path, network, inputs)
        times = medians(samplers, device.info.is_cpu)
        memory = ends_of(network.program, device, [*inputs.values()]) if by_kernel else {}
        ends = tuple(each.handle for each in memory.values())
        kernels = breakdown(network, device, ends, _largest(network)) if by_kernel else []
    peers = [PeerTime(name, times[name], True) for name in times if name not in networks]
    title = f"{path} at {spell_point(_largest(network))}" if network.ranges else path
    return replace(row_of(title, "whole model", times, peers), kernels=kernels)


def _largest(network: Network) -> dict[str, int]:
    return {name: highest(size) for name, size in network.ranges.items()}


def sampler_of(network: Network, device: Device, inputs: dict[str, Array]) -> Callable[[], float]:
    """On a CPU, calls as a user makes them. On a GPU, the inputs and outputs stay on the device."""
    if device.info.is_cpu:
        return by_the_clock(lambda: network(**inputs), runs=_CALLS)
    executor, memory = network.executor_on(device), ends_of(network.program, device, [*inputs.values()])
    executor = executor.at(_largest(network)) if network.program.variables else executor
    handles = {name: each.handle for name, each in memory.items()}

    def enqueue(stream: Stream) -> None:
        for _ in range(_CALLS):
            executor.launch(handles, stream)

    timer = device.timer(enqueue)

    def seconds(memory_of_the_graph: object = memory) -> float:
        return timer() / _CALLS

    return seconds


def _onnx_runtime(path: str, network: Network, inputs: dict[str, Array]) -> dict[str, Callable[[], float]]:
    """Its sampler, unless it lacks an operator that a user has supplied to us."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = session.run(None, inputs)
    except Exception as error:  # its exceptions share no base
        if network.has_user_nodes:
            warnings.warn(f"no vendor time for {path}: ONNX Runtime says {error}", AutotuneWarning, stacklevel=1)
            return {}
        raise AutotuneError(f"ONNX Runtime cannot run {path}: {error}") from None
    least = _CODE_STEP * any(task.values.get("dtype") in EIGHT_BITS for task in network.tasks)
    for port, ours, theirs in zip(network.outputs, network(**inputs), results, strict=True):
        tolerance = _DEPTH_SLACK * max(least, tolerance_of(port.dtype))
        if not np.abs(ours * 1.0 - theirs).max() <= tolerance * np.abs(theirs).max():
            raise AutotuneError(f"ONNX Runtime gives another {port.name} for {path}, so the times cannot be compared")
    return {"onnxruntime": by_the_clock(lambda: session.run(None, inputs), runs=_CALLS)}
