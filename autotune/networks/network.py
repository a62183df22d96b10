"""`autotune.load_model`."""

import os
import shlex
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune.dispatch.choice import Choice, choose_program
from autotune.dispatch.scope import Collected, collect, log_option, note_call, note_network, scopes
from autotune.execute.arguments import Port
from autotune.execute.kernels import compile_in_parallel
from autotune.execute.link import Step, Steps, link_with_origins
from autotune.logs.files import PathLike
from autotune.networks.compiled import CompiledNetwork
from autotune.networks.finals import finals_of
from autotune.networks.fusion import fuse
from autotune.networks.graph import Graph
from autotune.networks.lowering import lower
from autotune.networks.onnx import Shapes, read_model
from autotune.networks.patterns.logged import logged_apart, rivals_of
from autotune.networks.subnormals import flushed_between_products
from autotune.operators.task import Task
from autotune.runtime.targets import Target, open_device, resolve
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneWarning
from autotune.spec.program import Program

if TYPE_CHECKING:
    from autotune.networks.onnx.reader import ModelReading


class LinkedModel(NamedTuple):
    """A graph as one program, for a device that need not be present."""

    inputs: list[Port]
    outputs: list[Port]
    steps: Steps
    choices: dict[Task, Choice]
    program: Program
    origins: list[Step]  # of its `run` launches


def link_graph(graph: Graph, output_names: Sequence[str], device: DeviceInfo, target: str) -> LinkedModel:
    inputs = [Port(name, *value.port) for name, value in graph.inputs.items()]
    outputs = [Port(name, *v.port) for name, v in zip(output_names, graph.outputs, strict=True)]
    steps = lower(graph)
    with collect():  # `_warn_if_untuned` gives one warning for all
        tasks = dict.fromkeys(step.task for step in steps.steps)
        chosen = {task: choose_program(task, device, target, for_views=True) for task in tasks}
    program, origins = link_with_origins(steps, {task: program for task, (_, program) in chosen.items()})
    if device.is_cpu:
        program = flushed_between_products(program, origins, steps)
    return LinkedModel(inputs, outputs, steps, {task: choice for task, (choice, _) in chosen.items()}, program, origins)


class Network(CompiledNetwork):
    """`tasks` are its distinct tasks with their `counts`, ready for `tune`, and `choices` says what runs for each."""

    def __init__(self, graph: Graph, output_names: Sequence[str], target: Target) -> None:
        device = open_device(target)
        linked = link_graph(graph, output_names, device.info, str(target))
        inputs, outputs, self._steps, self.choices, program, self.origins = linked
        self.tasks = Collected(step.task for step in self._steps.steps)
        self.tasks.counts.finals = finals_of(self._steps, inputs)
        self.has_user_nodes = _has_user_nodes(graph)
        with device.current():
            binaries = compile_in_parallel(device, program)
        super().__init__(inputs, outputs, program, binaries, [*self._steps.constants.values()], target)

    def _note_call(self) -> None:
        scope = scopes()[0]
        if scope.strict and any(choice.origin != "log" for choice in self.choices.values()):
            message = "this network was loaded before these logs, with untuned workloads: load it inside apply_best"
            warnings.warn(message, AutotuneWarning, stacklevel=3)
        if scope.collectors:
            for step in self._steps.steps:
                note_call(step.task)
            note_network(self.tasks.counts.finals, self.tasks.counts.rivals)


def load_model(
    model: PathLike | Any,
    target: str | None = None,
    shapes: Shapes | None = None,
    dtype: str | None = None,
    residual_fusion: bool = True,
) -> Network:
    """Compiles an ONNX file, or a `ModelProto`, with the logs now in force.

    `shapes` gives each dynamic axis of the inputs a length, or a range such as "1..32". With `dtype`, all
    floating-point tensors take that type, the inputs and outputs included.
    """
    chosen, reading = resolve(target), read_model(model, shapes, dtype)
    rivals = rivals_of(reading.graph, residual_fusion)
    _fuse_whole(reading, open_device(chosen).info, residual_fusion)
    network = Network(reading.graph, reading.output_names, chosen)
    network.tasks.counts.rivals = rivals
    is_file = isinstance(model, str | os.PathLike) and residual_fusion
    _warn_if_untuned(network.choices, _command(model, reading, shapes, dtype, str(chosen)) if is_file else None)
    return network


def link_model(path: PathLike, device: DeviceInfo, shapes: Shapes, dtype: str | None) -> LinkedModel:
    """What `load_model` would compile on that device."""
    reading = read_model(path, shapes, dtype)
    _fuse_whole(reading, device, True)
    linked = link_graph(reading.graph, reading.output_names, device, device.kind)
    _warn_if_untuned(linked.choices, _command(path, reading, shapes, dtype, device.kind))
    return linked


def _fuse_whole(reading: "ModelReading", device: DeviceInfo, residual_fusion: bool) -> None:
    reading.require_complete()
    fuse(reading.graph, residual_fusion, logged_apart(reading.graph, residual_fusion, device))


def _has_user_nodes(graph: Graph) -> bool:
    return any(node.op == "task" for node in graph.nodes)


def _command(path: PathLike, reading: "ModelReading", shapes: Shapes | None, dtype: str | None, target: str) -> str:
    options = [word for shape in reading.shape_options(shapes or {}) for word in ("--shape", shape)]
    options += ["--dtype", str(dtype)] if dtype else []
    options += ["--import", "YOUR_FILE.py"] * _has_user_nodes(reading.graph)
    return shlex.join(["autotune", "tune", os.fspath(path), *options, "--target", target, *log_option()])


def _warn_if_untuned(choices: dict[Task, Choice], command: str | None) -> None:
    untuned = sum(choice.origin not in ("log", "shipped") for choice in choices.values())
    if untuned and not scopes()[0].collectors:
        remedy = command or "autotune.tune(network.tasks)"
        message = f"{untuned} of the model's {len(choices)} workloads are not tuned. To tune them: {remedy}"
        warnings.warn(message, AutotuneWarning, stacklevel=3)
