"""Times a whole ONNX model: tuned, untuned and, on the CPU, in ONNX Runtime."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from autotune.jobs.bench import Row, row_of
from autotune.jobs.side_by_side import medians
from autotune.language.definition import tolerance_of
from autotune.language.reference import Array
from autotune.measure.local import exclusive_use, usable_cores
from autotune.measure.remote.wire import PeerTime
from autotune.networks.network import Network, load_model
from autotune.networks.onnx import Shapes
from autotune.ops.dispatch import apply_best, collect
from autotune.runtime.base import Device, Stream, as_bytes
from autotune.runtime.targets import Target, open_device
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import AutotuneError

_CALLS = 4  # in a sample
_DEPTH_SLACK = 20  # errors add up over the layers; this only has to show that both compute the same thing


def bench_model(path: str, target: Target, logs: Sequence[Path], shapes: Shapes, dtype: str | None) -> Row:
    device, networks = open_device(target), {}
    for name in ("fallback", "tuned") if logs else ("fallback",):
        with collect(), apply_best(*logs) if name == "tuned" else nullcontext():  # collecting keeps warnings away
            networks[name] = network = load_model(path, str(target), shapes, dtype)
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(size=shape).astype(numpy_dtype(own)) for name, shape, own in network.inputs}
    with exclusive_use(target), device.current():
        samplers = {name: _sampler(each, device, inputs) for name, each in networks.items()}
        if device.info.is_cpu and dtype in (None, "float32") and importlib.util.find_spec("onnxruntime"):
            samplers["onnxruntime"] = _onnx_runtime(path, network, inputs)
        times = medians(samplers, device.info.is_cpu)
    peers = [PeerTime(name, times[name], True) for name in times if name not in networks]
    return row_of(path, "whole model", times, peers)


def _by_the_clock(call: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        return (time.perf_counter() - start) / _CALLS

    return seconds


def _sampler(network: Network, device: Device, inputs: dict[str, Array]) -> Callable[[], float]:
    """On a CPU, calls as a user makes them. On a GPU, the inputs and outputs stay on the device."""
    if device.info.is_cpu:
        return _by_the_clock(lambda: network(**inputs))
    memory = [device.allocate(port.nbytes) for port in (*network.inputs, *network.outputs)]
    handles = [each.handle for each in memory]
    for handle, array in zip(handles, inputs.values(), strict=False):
        device.upload(handle, as_bytes(array))

    def enqueue(stream: Stream) -> None:
        for _ in range(_CALLS):
            network.resident.launch(handles[: len(inputs)], handles[len(inputs) :], stream)

    timer = device.timer(enqueue)

    def seconds(memory_of_the_graph: object = memory) -> float:
        return timer() / _CALLS

    return seconds


def _onnx_runtime(path: str, network: Network, inputs: dict[str, Array]) -> Callable[[], float]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = session.run(None, inputs)
    except Exception as error:  # its exceptions share no base
        raise AutotuneError(f"ONNX Runtime cannot run {path}: {error}") from None
    for port, ours, theirs in zip(network.outputs, network(**inputs), results, strict=True):
        if not np.abs(ours - theirs).max() <= _DEPTH_SLACK * tolerance_of(port.dtype) * np.abs(theirs).max():
            raise AutotuneError(f"ONNX Runtime gives another {port.name} for {path}, so the times cannot be compared")
    return _by_the_clock(lambda: session.run(None, inputs))
