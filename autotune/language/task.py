"""A task: one computation, named by its canonical workload string."""

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from autotune.language.contiguous import CONTIGUOUS
from autotune.language.conv2d import CONV2D
from autotune.language.definition import Definition
from autotune.language.einsum import EINSUM
from autotune.language.keys import REQUIRED, Operator, Values, joined
from autotune.language.matmul import BATCH_MATMUL, DENSE
from autotune.language.network import NETWORK_OPERATORS
from autotune.spec.errors import WorkloadError, suggestion

OPERATORS = {
    operator.name: operator for operator in (DENSE, BATCH_MATMUL, CONV2D, CONTIGUOUS, EINSUM, *NETWORK_OPERATORS)
}
BUILT_IN = frozenset(OPERATORS)
LONGEST_WORKLOAD = 10_000  # characters
MOST_ELEMENTS = 1 << 40  # of a tensor


class Task:
    """Made by `Task.parse`. Its keys are attributes (`task.m`), and `str(task)` is canonical."""

    def __init__(self, operator: Operator, values: Values) -> None:
        self._operator = operator
        self.values = values
        spelled = (
            f"{name}={key.spell(values[name])}" for name, key in operator.keys.items() if values[name] != key.default
        )
        self._text = f"{operator.name}:{','.join(spelled)}"

    @staticmethod
    def parse(workload: "str | Task") -> "Task":
        if isinstance(workload, Task):
            return workload
        if not isinstance(workload, str):
            raise WorkloadError(f"a workload is a string or a Task, not {type(workload).__name__}")
        task = _parse(workload)
        sizes = [size for size in task.values.values() if type(size) is int and size]
        if math.prod(sizes) * math.prod(task.values["shape"] if task.op == "contiguous" else ()) > MOST_ELEMENTS:
            _ = task.definition  # it is slow to build, but tells whether a tensor really is too large
        return task

    @property
    def op(self) -> str:
        return self._operator.name

    @property
    def digest(self) -> str:
        """Of a user's definition. Empty for a built-in operator."""
        return "" if self.op in BUILT_IN else self.definition.digest

    @cached_property
    def definition(self) -> Definition:
        definition = self._operator.define(self.values)
        for tensor in definition.inputs + definition.outputs:
            if (size := math.prod(tensor.shape)) > MOST_ELEMENTS:
                raise WorkloadError(f"in {self._text[:200]!r}: {tensor.name} has {size} elements, and the most is 2^40")
        return definition

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["values"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Task.parse({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and (self._text, self._operator) == (other._text, other._operator)

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Task.parse, (self._text,)


def register(operator: Operator) -> None:
    """A user's operator replaces an earlier one of its name, as when a notebook cell runs again."""
    if operator.name in BUILT_IN:
        raise WorkloadError(f"{operator.name} is a built-in operator: give the workload another name")
    OPERATORS[operator.name] = operator
    _parse.cache_clear()


def task_of(op: str, keys: Mapping[str, Any]) -> Task:
    """From Python values. None stands for a key's default."""
    spelled = {name: joined(v) if isinstance(v, tuple | list) else str(v) for name, v in keys.items() if v is not None}
    for name, text in spelled.items():
        if "," in text:
            raise WorkloadError(f"bad value {text!r} for {name}")
    return _parse(f"{op}:{','.join(f'{name}={text}' for name, text in spelled.items())}")


@lru_cache(maxsize=1024)
def _parse(text: str) -> Task:
    name, _, settings = "".join(text.lower().split()).partition(":")
    try:
        if len(text) > LONGEST_WORKLOAD:
            raise ValueError(f"it has {len(text)} characters, and the most is {LONGEST_WORKLOAD}")
        if name not in OPERATORS:
            hint = "; one of your own needs its file imported, as by --import" * name.isidentifier()
            raise ValueError(f"unknown operator {name[:40]!r}: {suggestion(name[:40], OPERATORS)}{hint}")
        operator = OPERATORS[name]
        values = _parse_settings(operator, operator.respell(settings))
        operator.normalize(values)
    except ValueError as error:
        raise WorkloadError(f"in {text.strip()[:200]!r}: {error}") from None
    return Task(operator, values)


def _parse_settings(operator: Operator, settings: str) -> Values:
    given: Values = {}
    for setting in filter(None, settings.split(",")):
        name, value = _parse_setting(operator, setting)
        if name in given:
            raise ValueError(f"{name} is given twice")
        given[name] = value
    values = _defaults(operator) | given
    if missing := [name for name, value in values.items() if value is REQUIRED]:
        raise ValueError(f"{operator.name} needs {', '.join(missing)}")
    return values


@lru_cache(maxsize=64)
def _defaults(operator: Operator) -> Values:
    return {name: key.default for name, key in operator.keys.items()}


@lru_cache(maxsize=4096)  # a log's workloads share most of their settings
def _parse_setting(operator: Operator, setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals:
        raise ValueError(f"{setting[:80]!r} is not key=value (tuples are written with x, as in kernel=1x7)")
    if name not in operator.keys:
        raise ValueError(f"{operator.name} has no key {name[:80]!r}: {suggestion(name[:80], operator.keys)}")
    try:
        return name, operator.keys[name].parse(text)
    except ValueError as error:
        raise ValueError(f"bad value {text[:80]!r} for {name}: {error}") from None
