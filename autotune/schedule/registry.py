"""Schedules, and where the built-in ones are found."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from autotune.codegen.plan import Stage
from autotune.language.task import Task
from autotune.schedule.knobs import Config, Knobs
from autotune.spec.device import DeviceInfo


@dataclass(frozen=True, eq=False)
class Schedule:
    """A named way to compute an operator: a function from knob values to stages."""

    name: str
    op: str
    applies: Callable[[Task, DeviceInfo], bool]
    stages: Callable[[Task, DeviceInfo, Knobs], Sequence[Stage]]
    # Sound configs, which need only be near legal ones. The search starts from them, and the default
    # config is the one with the best estimate.
    suggest: Callable[[Task, DeviceInfo], Iterable[Config]]
    may_be_default: bool = True

    def matches(self, pattern: str) -> bool:
        """A pattern is a whole name, or the part before or after its dot."""
        return pattern in (self.name, *self.name.split("."))


@cache
def all_schedules() -> tuple[Schedule, ...]:
    """Those that the modules of `autotune.templates` list as `SCHEDULES`."""
    package = importlib.import_module("autotune.templates")
    modules = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    return tuple(schedule for module in sorted(modules) for schedule in importlib.import_module(module).SCHEDULES)
