"""Runs the layers that a compiled graph calls by number."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.language.task import Task
from autotune.measure.local import usable_cores
from autotune.networks.graph import Node
from autotune.networks.products import channels_last, product_task
from autotune.networks.torch.weights import Weights
from autotune.ops import dispatch
from autotune.ops.arrays import Kind, kind_of
from autotune.ops.arrays.base import CAPTURE_ADVICE
from autotune.ops.constant import Constant
from autotune.ops.runner import Runner, runner_for
from autotune.runtime.base import Device
from autotune.runtime.targets import Target, open_device
from autotune.spec.errors import AutotuneError
from autotune.spec.program import Program

_MOST_BOUND = 4096  # pairs of a layer and a shape


def geometry(product: Node) -> list[int]:
    """What a result's shape depends on: its channels, then each side's stride and how much longer the input is."""
    w, settings = product.inputs[1].shape, product.settings
    numbers = [w[0]]
    for axis, taps in enumerate(w[2:], 4 - len(w)):
        padding = settings["pad"][axis] + settings["pad"][axis + 2]
        numbers += [settings["stride"][axis], (taps - 1) * settings["dilation"][axis] + 1 - padding]
    return numbers


def _result_shape(x: Any, geometry: Sequence[int]) -> tuple[int, ...]:
    sides = zip(x.shape[1:-1], geometry[1::2], geometry[2::2], strict=True)
    return x.shape[0], *((side - reach) // stride + 1 for side, stride, reach in sides), geometry[0]


def _task(product: Node, x: Sequence[int]) -> Task:
    return product_task(product, x, product.inputs[1].shape, product.output.dtype)


class Placed(NamedTuple):
    product: Node
    device: Any


class _Bound(NamedTuple):
    task: Task
    runner: Runner
    kind: Kind
    shape: tuple[int, ...]


class Layers:
    def __init__(self, products: list[Placed], weights: Weights, target: str | None) -> None:
        self._products, self._weights, self._target = products, weights, target
        self._logs: dispatch.Scopes | None = None
        self._bound: dict[object, _Bound] = {}
        self._programs: dict[Task, Program] = {}

    def around(self, graph: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls the graph, whose layers then find their weights."""
        if self._logs is None:
            self._bind_all()
        constants = self._weights.current(arguments, self._constants)
        token = _running.set((self, constants))
        try:
            return graph(*arguments)
        finally:
            _running.reset(token)

    def _bind_all(self) -> None:
        """A run under collect() is there to be tuned, so the logs of a later one count."""
        self._bound.clear()
        self._programs.clear()
        self._logs = None if dispatch.scopes()[0].collectors else dispatch.scopes()
        programs = set()
        for product, where in self._products:
            if where.type == "cuda" and all(isinstance(length, int) for length in product.inputs[0].shape):
                device = open_device(Target("cuda", where.index))
                programs.add((device, self._program(_task(product, product.inputs[0].shape), device)))
        with ThreadPoolExecutor(usable_cores()) as threads:  # else they would compile one by one, as they are called
            list(threads.map(lambda pair: runner_for(*pair), programs))

    def _program(self, task: Task, device: Device) -> Program:
        if not (program := self._programs.get(task)):  # read once, since another thread may clear them
            with dispatch.with_logs_of(self._logs or dispatch.scopes()):
                _, candidate = dispatch.choose(task, device.info, self._target or device.info.kind)
            program = self._programs[task] = candidate.plan.program()
        return program

    def _constants(self) -> list[tuple[Constant | None, Any]]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise AutotuneError(CAPTURE_ADVICE)

        def on_device(placed: Placed, position: int) -> Any:
            product, value = placed.product, placed.product.inputs[position]
            if value is None or not value.data:
                return None
            array = value.array()
            array = array.transpose(channels_last(array.ndim)) if array.ndim > 2 else array
            return (
                torch.from_numpy(np.array(array, order="C")).to(getattr(torch, product.output.dtype)).to(placed.device)
            )

        pairs = [(on_device(each, 1), on_device(each, 2)) for each in self._products]
        return [(None if w is None else Constant(w), bias) for w, bias in pairs]

    def run(self, number: int, geometry: list[int], inputs: Sequence[Any]) -> Any:
        x = inputs[0]
        task, runner, kind, shape = self._bound.get((number, x.shape)) or self._bind(number, geometry, x)
        dispatch.note_call(task)
        return runner.run(kind, x, inputs, shape, None)

    def _bind(self, number: int, geometry: list[int], x: Any) -> _Bound:
        product, kind = self._products[number].product, kind_of(x)
        task, device = _task(product, (x.shape[0], x.shape[-1], *x.shape[1:-1])), kind.device(x.device, self._target)
        if len(self._bound) >= _MOST_BOUND:
            self._bound.clear()
            self._programs.clear()
        bound = _Bound(task, runner_for(device, self._program(task, device)), kind, _result_shape(x, geometry))
        return self._bound.setdefault((number, x.shape), bound)


_running: ContextVar[tuple[Layers, list[tuple[Constant | None, Any]]]] = ContextVar("autotune_layers")


def _layer(x: Any, w: Any, bias: Any, residual: Any, number: int, geometry: list[int]) -> Any:
    """Channels are last. `w` and `bias` are given only where they are not constant."""
    layers, constants = _running.get()
    own_w, own_bias = constants[number]
    inputs = (x, own_w or w, bias if own_bias is None else own_bias, residual)
    return layers.run(number, geometry, [each for each in inputs if each is not None])


_library = torch.library.Library("autotune", "DEF")
_library.define("layer(Tensor x, Tensor? w, Tensor? bias, Tensor? residual, int number, int[] geometry) -> Tensor")
_library.impl("layer", _layer, "CompositeExplicitAutograd")
torch.library.register_fake(
    "autotune::layer",
    lambda x, w, bias, residual, number, geometry: x.new_empty(_result_shape(x, geometry)),
    lib=_library,
)
