"""`autotune.build`: a task bound to one config."""

from functools import lru_cache
from typing import Any

from autotune.language.task import Task
from autotune.ops import dispatch
from autotune.ops.arguments import check_shape, common_dtype, signature_of
from autotune.ops.arrays import Array, Signature, kind_of, signature
from autotune.ops.constant import Constant
from autotune.ops.copies import Layout
from autotune.ops.repeats import GLANCES, remember
from autotune.ops.runner import Runner, runner_for
from autotune.runtime.base import Device
from autotune.runtime.targets import open_device, resolve
from autotune.spec.errors import WorkloadError


class Kernel:
    """Called with the task's inputs in order. For a built-in one: x, w, then any bias and residual.

    With several outputs it returns a tuple, and takes one as `out`.
    """

    def __init__(self, task: Task, device: Device, target: str | None) -> None:
        self.task, self._target = task, target
        self.choice, candidate = dispatch.choose(task, device.info, target or device.info.kind)
        self._program = candidate.plan.program()
        self._compiled = runner_for(device, self._program)
        definition = task.definition
        self._names = [tensor.label for tensor in definition.inputs]
        self._outputs = [(definition.shape_of(tensor), tensor.dtype) for tensor in definition.outputs]
        self._bind = lru_cache(maxsize=16)(self._check)
        self._layouts: dict[Any, Layout] = {}

    def __call__(self, *inputs: Array, out: Any = None, **named: Array) -> Any:
        if named or len(inputs) != len(self._names):
            inputs = self._in_order(inputs, named)
        if self.task.op == "contiguous":
            return self._copy(inputs[0], out)
        dispatch.note_call(self.task)
        given = () if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
        runner = self._bind(tuple(map(signature_of, inputs)), tuple(map(signature, given)))
        like = inputs[0]._array if type(inputs[0]) is Constant else inputs[0]
        kind = kind_of(like)
        for each in given:
            kind.check_out(each)
        if len(self._outputs) == 1:
            return runner.run(
                kind, like, inputs, self._outputs[0][0], given[0] if given else kind.empty_as(*self._outputs[0], like)
            )
        results = [kind.empty_as(shape, dtype, like) for shape, dtype in self._outputs]
        runner.run_into(kind, like, inputs, results)
        for target, result in zip(given, results, strict=False):
            target[...] = result
        return given or tuple(results)

    def _copy(self, view: Array, out: Array) -> Array:
        kind = kind_of(view)
        key = (GLANCES[type(view)](view), kind.strides(view), GLANCES[type(out)](out))
        if not (layout := self._layouts.get(key)):
            if 0 in view.shape:
                raise WorkloadError(f"this kernel is for {self.task}, but the view given is empty")
            layout = remember(self._layouts, key, Layout(view, out, self._target, (self.task, self._program)))
        return layout.copy(kind, view, out)

    def _in_order(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        given = [array for array in inputs if array is not None]
        named = {name: array for name, array in named.items() if array is not None}
        rest = self._names[len(given) :]
        if len(given) > len(self._names) or set(named) != set(rest):
            raise WorkloadError(f"{self.task} takes {', '.join(self._names)}")
        return (*given, *(named[name] for name in rest))

    def _check(self, inputs: tuple[Signature | None, ...], outs: tuple[Signature | None, ...]) -> Runner:
        definition, first = self.task.definition, inputs[0]
        if first is None or None in inputs + outs or len(outs) not in (0, len(self._outputs)):
            raise WorkloadError(f"{self.task} takes {', '.join(self._names)}, and gives {len(self._outputs)} arrays")
        names = [*self._names, *(f"out[{n}]" if len(outs) > 1 else "out" for n in range(len(outs)))]
        common_dtype(dict(zip(names, inputs + outs, strict=True)), may_differ=True)
        for name, tensor, given in zip(names, definition.inputs + definition.outputs, inputs + outs, strict=False):
            if given and (dtype := given[0].dtype_name(given[2])) != tensor.dtype:
                raise WorkloadError(f"{name} is {dtype}, but this kernel needs {tensor.dtype}: cast it")
            check_shape(name, given, definition.shape_of(tensor))
        return runner_for(first[0].device(first[3], self._target), self._program)


def build(task: Task | str, target: str | None = None) -> Kernel:
    """Chooses a config by the logs now in force, and compiles it."""
    chosen = resolve(target)
    return Kernel(Task.parse(task), open_device(chosen), str(chosen))
