"""Schedules, and where the built-in ones are found."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from autotune.codegen.plan import Stage
from autotune.operators.task import Task
from autotune.schedule.knobs import Config, Knobs
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError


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
    is_generated: bool = True  # and so knows of dependent launch
    rules: tuple[str, ...] = ()  # that derived it, for a sketch
    experiments: Callable[[Task, DeviceInfo], Iterable[Config]] = lambda *_: ()  # suggestions that are no default

    def matches(self, pattern: str) -> bool:
        """A pattern is a whole name, or one of its words."""
        return pattern in (self.name, *re.split("[.+:]", self.name))


_users: dict[str, Schedule] = {}


def register(schedule: Schedule) -> None:
    """Replaces an earlier one of its name, as when a notebook cell runs again."""
    if any(schedule.name == built_in.name for built_in in _built_in()):
        raise AutotuneError(f"{schedule.name} is a built-in schedule: give the template another name")
    _users[schedule.name] = schedule


def templates() -> tuple[Schedule, ...]:
    return *_built_in(), *_users.values()


@cache
def _built_in() -> tuple[Schedule, ...]:
    """Those that the modules of `autotune.templates` list as `SCHEDULES`."""
    package = importlib.import_module("autotune.templates")
    modules = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    return tuple(schedule for module in sorted(modules) for schedule in importlib.import_module(module).SCHEDULES)
