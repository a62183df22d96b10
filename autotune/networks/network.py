"""`autotune.load_model`."""

import os
import shlex
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from autotune.language.task import Task
from autotune.logs.files import PathLike
from autotune.networks.fusion import fuse
from autotune.networks.graph import Graph
from autotune.networks.lowering import lower
from autotune.networks.onnx import Shapes, read_model
from autotune.networks.players import GraphPlayer, Player, Port
from autotune.networks.resident import Resident
from autotune.ops import dispatch
from autotune.ops.arguments import check_shape, common_dtype
from autotune.ops.arrays import Array, kind_of
from autotune.runtime.base import Device
from autotune.runtime.targets import Target, open_device, resolve
from autotune.spec.errors import AutotuneWarning, WorkloadError


class Network:
    """Called with the model's inputs, in order or by name. It returns a list of arrays of the caller's kind.

    `tasks` are its distinct tasks with their `counts`, ready for `tune`, and `choices` says what runs for each.
    """

    def __init__(self, graph: Graph, output_names: Sequence[str], target: Target) -> None:
        self.inputs = [Port(name, value.shape, value.dtype) for name, value in graph.inputs.items()]
        self.outputs = [Port(name, v.shape, v.dtype) for name, v in zip(output_names, graph.outputs, strict=True)]
        self._steps, self._target = lower(graph), target
        self.tasks = dispatch.Collected(step.task for step in self._steps.steps)
        device = open_device(target)
        with dispatch.collect():  # `load_model` gives one warning for all
            chosen = {task: dispatch.choose(task, device.info, str(target)) for task in self.tasks}
        self.choices: dict[Task, dispatch.Choice] = {task: choice for task, (choice, _) in chosen.items()}
        self._programs = {task: candidate.plan.program() for task, (_, candidate) in chosen.items()}
        self._lock = threading.Lock()  # calls share the network's buffers
        with device.current():
            self._on: dict[Device, Player] = {device: self._player(device)}

    def _player(self, device: Device) -> Player:
        resident = Resident(device, self._steps, self._programs)
        if device.info.kind == "cuda":
            return GraphPlayer(device, resident, self.inputs, self.outputs)
        return Player(device, resident)

    @property
    def resident(self) -> Resident:
        return next(iter(self._on.values())).resident

    @property
    def activation_bytes(self) -> int:
        """The device memory that holds everything between the inputs and the outputs."""
        return self.resident.activation_bytes

    def __call__(self, *inputs: Array, **named: Array) -> list[Array]:
        arrays = self._checked(inputs, named)
        like, kind = arrays[0], kind_of(arrays[0])
        device = kind.device(kind.signature(like)[3], str(self._target))
        if dispatch.scopes()[0].collectors:
            for step in self._steps.steps:
                dispatch.note_call(step.task)
        with self._lock, device.current():
            if device not in self._on:  # a PyOpenCL context of the caller's
                self._on[device] = self._player(device)
            stream = kind.stream(like, device)
            results = [kind.empty_as(port.shape, port.dtype, like) for port in self.outputs]
            sources = [kind.store_of(array, device, stream) for array in arrays]
            stores = [kind.output_store(result, device, stream) for result in results]
            self._on[device].play(kind, sources, stores, stream)
            for store, result in zip(stores, results, strict=True):
                kind.deliver(store, result, device, stream)
        return results

    def _checked(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> list[Array]:
        names = [port.name for port in self.inputs]
        given = dict(zip(names, inputs, strict=False)) | named
        if (
            len(inputs) + len(named) != len(names)
            or given.keys() != set(names)
            or any(each is None for each in given.values())
        ):
            raise WorkloadError(f"the model takes {', '.join(names)}")
        signatures = {name: kind_of(array).signature(array) for name, array in given.items()}
        common_dtype(signatures, may_differ=True)
        for name, shape, needed in self.inputs:
            kind, _, dtype, _ = signatures[name]
            if kind.dtype_name(dtype) != needed:
                raise WorkloadError(f"{name} is {kind.dtype_name(dtype)}, but the model needs {needed}: cast it")
            check_shape(name, signatures[name], shape)
        return [given[name] for name in names]


def load_model(
    model: PathLike | Any,
    target: str | None = None,
    shapes: Shapes | None = None,
    dtype: str | None = None,
    residual_fusion: bool = True,
) -> Network:
    """Compiles an ONNX file, or a `ModelProto`, with the logs now in force.

    `shapes` fixes the inputs that have dynamic axes. With `dtype`, all floating-point tensors take that type,
    the inputs and outputs included.
    """
    chosen, reading = resolve(target), read_model(model, shapes, dtype)
    reading.require_complete()
    fuse(reading.graph, residual_fusion)
    network = Network(reading.graph, reading.output_names, chosen)
    untuned = sum(choice.origin not in ("log", "shipped") for choice in network.choices.values())
    if untuned and not dispatch.scopes()[0].collectors:
        remedy = "autotune.tune(network.tasks)"
        if isinstance(model, str | os.PathLike) and residual_fusion:
            options = [word for shape in reading.shape_options() for word in ("--shape", shape)]
            options += ["--dtype", str(dtype)] if dtype else []
            remedy = shlex.join(["autotune", "tune", os.fspath(model), *options, "--target", str(chosen)])
        message = f"{untuned} of the model's {len(network.tasks)} workloads are not tuned. To tune them: {remedy}"
        warnings.warn(message, AutotuneWarning, stacklevel=2)
    return network
