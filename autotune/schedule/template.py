"""`@autotune.template`: a user's own kernel becomes a schedule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autotune.codegen.kernels.source import Source, SourceStage, launch_for
from autotune.codegen.plan import Stage
from autotune.codegen.profile import Illegal
from autotune.operators.task import OPERATORS, Task
from autotune.operators.workload import Workload
from autotune.runtime.targets import KINDS
from autotune.schedule.knobs import Config, Knobs
from autotune.schedule.registry import Schedule, register
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError, suggestion

Template = Callable[[Task, Knobs], Source | Sequence[Source]]
_TARGETS = (*KINDS, "opencl:cpu", "opencl:gpu")


def template(workload: Workload | str, target: str) -> Callable[[Template], Template]:
    """Registers `function(task, knobs)` as a schedule, named after it, of a workload or a built-in operator.

    The function returns a `Source`, or several that run in order. `target` is the language of their text.
    """
    op = workload.name if isinstance(workload, Workload) else str(workload).lower()
    if op not in OPERATORS:
        raise AutotuneError(f"there is no workload {op!r}: {suggestion(op, OPERATORS)}")
    if target not in _TARGETS:
        raise AutotuneError(f"unknown target {target!r} for a template: {suggestion(str(target), _TARGETS)}")

    def applies(task: Task, device: DeviceInfo) -> bool:
        return not task.ranges and target in (device.kind, f"{device.kind}:{'cpu' if device.is_cpu else 'gpu'}")

    def add(function: Template) -> Template:
        name = f"{op}.{function.__name__}"

        def stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
            definition = task.definition
            for tensor in () if device.has_float64 else definition.inputs + definition.outputs:
                if tensor.dtype in ("float64", "complex128"):
                    raise Illegal(f"the device has no float64 (cl_khr_fp64), which {tensor.label} needs")
            launches = [launch_for(source, definition) for source in _sources(name, function, task, knobs)]
            numbers = tuple(_number(name, knobs.values[knob], options) for knob, options in knobs.options.items())
            return [SourceStage(definition, launch, numbers) for launch in launches]

        def suggest(task: Task, device: DeviceInfo) -> Iterator[Config]:
            yield {}  # every knob's first option

        # Nothing has checked it yet, so it runs untuned only where nothing else can.
        register(Schedule(name, op, applies, stages, suggest, may_be_default=False, is_generated=False))
        return function

    return add


def _sources(name: str, function: Template, task: Task, knobs: Knobs) -> list[Source]:
    try:
        returned = function(task, knobs)
    except (Illegal, AutotuneError):
        raise
    except Exception as error:
        raise AutotuneError(
            f"the template {name} raised {type(error).__name__}: {error}, with {knobs.values}"
        ) from error
    sources: list[Any] = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not sources or not all(isinstance(source, Source) for source in sources):
        raise AutotuneError(f"the template {name} must return an autotune.Source, or a list of them")
    if not knobs.values:
        knobs.choice("variant", (0,))  # a record needs a knob
    return sources


def _number(name: str, value: Any, options: Sequence[Any]) -> float:
    if type(value) not in (int, bool, str):
        raise AutotuneError(f"the options of {name}'s knobs must be int, bool or str, not {type(value).__name__}")
    return options.index(value) if isinstance(value, str) else value
