"""`autotune.build`: a task bound to one config."""

from functools import lru_cache
from typing import Any

import numpy as np

from autotune.dispatch.choice import choose_program
from autotune.dispatch.scope import note_call
from autotune.execute.arguments import Port, check_ports, in_order, signature_of
from autotune.execute.arrays import Array, Signature, kind_of, signature
from autotune.execute.constant import Constant
from autotune.execute.executor import Executor, executor_for
from autotune.execute.shapes import Shapes
from autotune.operators.task import Task
from autotune.ops.copies import Layout
from autotune.ops.quantized import Quantized
from autotune.ops.repeats import GLANCES, remember
from autotune.ops.tickets import enrol
from autotune.runtime.base import Device
from autotune.runtime.targets import open_device, resolve
from autotune.spec.errors import WorkloadError
from autotune.spec.scalars import scalar_bytes

_HOST = np.empty(0)  # a call with no array at all gives NumPy's


class Kernel:
    """Called with the task's inputs in order. For a built-in one: x, w, then any bias and residual.

    With several outputs it returns a tuple, and takes one as `out`. That of a range finds its sizes in the inputs'
    shapes, and takes by name any that they do not tell. A scalar is passed as a number, and an output that updates an
    input is that input.
    """

    def __init__(self, task: Task, device: Device, target: str | None) -> None:
        self.task, self._target = task, target
        self.choice, self._program = choose_program(task, device.info, target or device.info.kind)
        self._compiled = executor_for(device, self._program)
        definition = task.definition
        self._inputs = [Port(each.label, definition.shape_of(each), each.dtype) for each in definition.inputs]
        self._outputs = [
            Port(f"out[{n}]" if len(definition.outputs) > 1 else "out", definition.shape_of(each), each.dtype)
            for n, each in enumerate(definition.outputs)
        ]
        self._scalars = [at for at, each in enumerate(definition.inputs) if each.by_value]
        self._arrays = [port for at, port in enumerate(self._inputs) if at not in self._scalars]
        self._updates = {n: definition.inputs.index(t.updates) for n, t in enumerate(definition.outputs) if t.updates}
        self._shapes = Shapes(task, task.ranges, self._arrays, self._outputs)
        self._executors: dict[Any, Executor] = {}  # for arrays that have passed, whatever their shapes
        self._bind = lru_cache(maxsize=512 if task.ranges else 16)(self._check)
        self._layouts: dict[Any, Layout] = {}
        results = tuple((each.dtype, each.updates.label if each.updates else "") for each in definition.outputs)
        enrol(
            self, (tuple((each.label, each.by_value) for each in definition.inputs), results, (*self._shapes.unseen,))
        )

    def __call__(self, *inputs: Array, out: Any = None, **named: Array) -> Any:
        numbers = tuple(named.pop(name, None) for name in self._shapes.unseen) if self._shapes.unseen else ()
        if named or len(inputs) != len(self._inputs):
            inputs, named = self._with_parts(inputs, named)
            inputs = tuple(in_order(self.task, self._inputs, inputs, named))
        if self.task.op == "contiguous":
            return self._copy(inputs[0], out)
        note_call(self.task)
        given = () if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
        arrays = inputs
        if self._scalars:
            inputs, arrays = self._with_scalars(inputs)
        executor, outputs = self._bind(tuple(map(signature_of, arrays)), tuple(map(signature, given)), numbers)
        like = arrays[0] if arrays else given[0] if given else _HOST
        like = like._array if type(like) is Constant else like
        kind = kind_of(like)
        for each in given:
            kind.check_out(each)
        if self._updates:
            self._check_updated(inputs, given)
        elif len(outputs) == 1:
            _, shape, dtype = outputs[0]
            return executor.run(kind, like, inputs, shape, given[0] if given else kind.empty_as(shape, dtype, like))
        results = executor.run_new(kind, like, inputs, outputs)
        for target, result in zip(given, results, strict=False):
            if target is not result:
                kind.assign(target, result)
        return results[0] if len(results) == 1 else given or tuple(results)

    def _traced(self, *inputs: Array, out: Any = None, **named: Array) -> Any:
        from autotune.ops import torch_kernel

        return torch_kernel.traced(self, inputs, out, named)

    __call__._torchdynamo_inline = _traced  # type: ignore[attr-defined]  # Dynamo reads this in its place

    def _with_scalars(self, inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        """The inputs with each scalar as its bytes, and the arrays alone."""
        passed = list(inputs)
        for at in self._scalars:
            passed[at] = scalar_bytes(self._inputs[at].name, inputs[at], self._inputs[at].dtype)
        return tuple(passed), tuple([each for at, each in enumerate(inputs) if at not in self._scalars])

    def _check_updated(self, inputs: tuple[Any, ...], outs: tuple[Array, ...]) -> None:
        names: dict[int, str] = {}
        for number, at in self._updates.items():
            array, name = inputs[at], self._inputs[at].name
            if type(array) is Constant:
                raise WorkloadError(f"{name} is updated in place, so it cannot be a constant")
            if outs and outs[number] is not array:
                raise WorkloadError(f"{name} is updated in place, so {self._outputs[number].name} can only be {name}")
            if names.setdefault(id(array), name) != name:
                raise WorkloadError(f"{names[id(array)]} and {name} are both updated, so they cannot be one array")
            kind_of(array).check_out(array, name)

    def _with_parts(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> tuple[Any, dict[str, Array]]:
        """A quantized weight is several inputs."""
        if type(named.get("w")) is Quantized:
            named = named | dict(zip(("w", "scales", "zeros"), named["w"]._parts_for(self.task), strict=False))
        parts = (each._parts_for(self.task) if type(each) is Quantized else [each] for each in inputs)
        return [part for each in parts for part in each], named

    def _copy(self, view: Array, out: Array) -> Array:
        kind = kind_of(view)
        key = (kind.strides(view), GLANCES[type(view)](view), signature(out))
        if not (layout := self._layouts.get(key)):
            if 0 in view.shape:
                raise WorkloadError(f"this kernel is for {self.task}, but the view given is empty")
            layout = remember(self._layouts, key, Layout(view, out, self._target, (self.task, self._program)))
        return layout.copy(kind, view, out)

    def _check(
        self, inputs: tuple[Signature | None, ...], outs: tuple[Signature | None, ...], numbers: tuple[Any, ...]
    ) -> tuple[Executor, list[Port]]:
        if None in inputs + outs or len(outs) not in (0, len(self._outputs)):
            names = ", ".join(port.name for port in self._inputs)
            raise WorkloadError(f"{self.task} takes {names}, and gives {len(self._outputs)} arrays")
        first = next(filter(None, inputs + outs), kind_of(_HOST).signature(_HOST))
        shapes = [each[1] for each in inputs + outs if each]
        sizes = self._shapes.sizes(shapes, dict(zip(self._shapes.unseen, numbers, strict=True)) if numbers else {})
        ports, form = self._shapes.ports(sizes), tuple([(each[0], each[2:]) for each in inputs + outs if each])
        executor = self._executors.get(form)
        if not executor or shapes != [port.shape for port in ports[: len(shapes)]]:
            check_ports("this kernel", ports, inputs + outs)
            executor = remember(
                self._executors, form, executor_for(first[0].device(first[3], self._target), self._program)
            )
        return executor.at(sizes) if sizes else executor, ports[len(inputs) :]


def build(task: Task | str, target: str | None = None) -> Kernel:
    """Chooses a config by the logs now in force, and compiles it."""
    chosen = resolve(target)
    return Kernel(Task.parse(task), open_device(chosen), str(chosen))
