"""`autotune.build`: a task bound to one config."""

from functools import lru_cache

from autotune.language.contiguous import view_of
from autotune.language.task import Task
from autotune.ops import dispatch
from autotune.ops.arguments import check_shape, common_dtype, signature_of
from autotune.ops.arrays import Array, Signature, kind_of, signature
from autotune.ops.constant import Constant
from autotune.ops.copies import Layout
from autotune.ops.runner import Runner, runner_for
from autotune.runtime.base import Device
from autotune.runtime.targets import Target, open_device, resolve
from autotune.spec.errors import WorkloadError
from autotune.spec.program import Program


class Kernel:
    """Called with the task's inputs in order: x, w, then the bias and the residual where it has them."""

    def __init__(self, choice: dispatch.Choice, program: Program, target: Target) -> None:
        self.task, self.choice = choice.task, choice
        self._program, self._target = program, target
        self._names = [tensor.name for tensor in self.task.definition.inputs]
        self._compiled = runner_for(open_device(target), program)
        self._bind = lru_cache(maxsize=16)(self._check)

    def __call__(self, *inputs: Array, out: Array = None, **named: Array) -> Array:
        if named or len(inputs) != len(self._names):
            inputs = self._in_order(inputs, named)
        shape, device, runner = self._bind(tuple(map(signature_of, inputs)), signature(out))
        like = inputs[0]
        if any(type(array) is Constant for array in (like, *inputs[2:])):
            raise WorkloadError("only w can be a constant")
        kind = kind_of(like)
        if out is not None:
            kind.check_out(out)
        if self.task.op == "contiguous":
            layout = Layout(like, out, str(self._target))
            span = kind.span(like, layout.lowest, layout.end, device)
            if (task := layout.task(span.offset)) != self.task:
                raise WorkloadError(f"this kernel is for {self.task}, but the view given is {task}")
            inputs = (span,)
        return runner.run(kind, like, inputs, shape, out)

    def _in_order(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        given = [array for array in inputs if array is not None]
        named = {name: array for name, array in named.items() if array is not None}
        rest = self._names[len(given) :]
        if len(given) > len(self._names) or set(named) != set(rest):
            raise WorkloadError(f"{self.task} takes {', '.join(self._names)}")
        return (*given, *(named[name] for name in rest))

    def _check(
        self, inputs: tuple[Signature | None, ...], out: Signature | None
    ) -> tuple[tuple[int, ...], Device, Runner]:
        definition, first = self.task.definition, inputs[0]
        if first is None or None in inputs:
            raise WorkloadError(f"{self.task} takes {', '.join(self._names)}, and none may be None")
        dtype = common_dtype(dict(zip(self._names, inputs, strict=True)) | {"out": out})
        if self.task.op == "contiguous":
            shape = view_of(self.task.values)[0]
            check_shape("the view", first, shape)
        else:
            if dtype != self.task.dtype:
                raise WorkloadError(f"the arrays are {dtype}, but this kernel is for {self.task.dtype}")
            shape = definition.shape_of(definition.output)
            for tensor, given in zip(definition.inputs, inputs, strict=True):
                check_shape(tensor.name, given, definition.shape_of(tensor))
        check_shape("out", out, shape)
        device = first[0].device(first[3], str(self._target))
        return shape, device, runner_for(device, self._program)


def build(task: Task | str, target: str | None = None) -> Kernel:
    """Chooses a config by the logs now in force, and compiles it."""
    chosen = resolve(target)
    choice, candidate = dispatch.choose(Task.parse(task), open_device(chosen).info, str(chosen))
    return Kernel(choice, candidate.plan.program(), chosen)
