"""A task: one computation, named by its canonical workload string."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from autotune.language.definition import Definition
from autotune.operators.attention import ATTENTION
from autotune.operators.contiguous import CONTIGUOUS
from autotune.operators.conv2d import CONV2D
from autotune.operators.conv2d_transpose import CONV2D_TRANSPOSE
from autotune.operators.einsum import EINSUM
from autotune.operators.keys import REQUIRED, Key, Operator, Values, joined, places, ranges
from autotune.operators.matmul import BATCH_MATMUL, DENSE
from autotune.operators.network import NETWORK_OPERATORS
from autotune.operators.quantize import QUANTIZE
from autotune.spec.errors import WorkloadError, suggestion
from autotune.spec.sizes import Sizes, evaluator, factor_of, highest, lowest, variables, varies

_CALLED = (DENSE, BATCH_MATMUL, CONV2D, CONV2D_TRANSPOSE, ATTENTION, CONTIGUOUS, EINSUM, QUANTIZE)
OPERATORS = {operator.name: operator for operator in (*_CALLED, *NETWORK_OPERATORS)}
BUILT_IN = frozenset(OPERATORS)
LONGEST_WORKLOAD = 10_000  # characters
MOST_ELEMENTS = 1 << 40  # of a tensor


class Task:
    """Made by `Task.parse`. Its keys are attributes (`task.m`), and `str(task)` is canonical.

    A key that is a range holds a `Size`. A range is tuned at points, each a task of its own that runs the same kernels.
    """

    def __init__(self, operator: Operator, values: Values, point: Sizes | None = None) -> None:
        self._operator = operator
        self.values, self.point = values, point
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
        sizes = [size for size in task.values.values() if (type(size) is int or varies(size)) and size]
        if (
            math.prod(map(highest, sizes)) * math.prod(task.values["shape"] if task.op == "contiguous" else ())
            > MOST_ELEMENTS
        ):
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
    def ranges(self) -> dict[str, int]:
        """Its variables by name: a key's own, or with the position in a tuple added."""
        own = (self.values[name] for name in self._operator.varying)
        return variables(*(size for value in own for size in (value if isinstance(value, tuple) else [value])))

    def at(self, sizes: Sizes) -> "Task":
        """The fixed task of those sizes in its ranges."""
        self.check(sizes)
        return _parse(self.spelled_at(sizes))

    def spelled_at(self, sizes: Sizes) -> str:
        """`str(self.at(sizes))`, quick enough for a call."""
        parts = [each if isinstance(each, str) else each(sizes) for each in self._spellings]
        return f"{self._operator.name}:{','.join(filter(None, parts))}"

    @cached_property
    def _spellings(self) -> list[str | Callable[[Sizes], str]]:
        own = ((name, key, self.values[name]) for name, key in self._operator.keys.items())
        return [_spelling(name, key, value) for name, key, value in own if value != key.default]

    def holds(self, sizes: Sizes) -> bool:
        return all(holds(size, sizes[name]) for name, size in self.ranges.items())

    def check(self, sizes: Sizes) -> None:
        if sizes.keys() != self.ranges.keys():
            raise WorkloadError(f"{self} has ranges for {list(self.ranges)}, and not for {list(sizes)}")
        for name, size in self.ranges.items():
            if not holds(size, sizes[name]):
                raise WorkloadError(f"{name}={sizes[name]} is outside the range {size} of {self}")

    def sizes_of(self, fixed: "Task") -> Sizes | None:
        """Where in its ranges that task lies, if it does."""
        sizes: dict[str, int] = {}
        for name in self._operator.varying if fixed.op == self.op else ():
            pairs = (self.values[name], fixed.values[name])
            for size, value in zip(*pairs, strict=False) if isinstance(pairs[0], tuple) and pairs[1] else [pairs]:
                sizes |= {each: value for each in variables(size) if holds(size, value)}
        return sizes if sizes and sizes.keys() == self.ranges.keys() and self.at(sizes) == fixed else None

    def pointed(self, point: Sizes) -> "Task":
        return Task(self._operator, self.values, {name: point[name] for name in self.ranges})

    @cached_property
    def whole(self) -> "Task":
        """Without a point."""
        return _parse(self._text) if self.point else self

    @cached_property
    def timed(self) -> "Task":
        """The fixed task that a measurement of it runs."""
        return self.at(self.point or {n: highest(size) for n, size in self.ranges.items()}) if self.ranges else self

    @property
    def title(self) -> str:
        """With its point."""
        return self._text + (f" at {spell_point(self.point)}" if self.point else "")

    @cached_property
    def definition(self) -> Definition:
        if self.point:
            return self.whole.definition
        definition = self._operator.define(self.values)
        for tensor in definition.inputs + definition.outputs:
            if (size := math.prod(map(highest, tensor.shape))) > MOST_ELEMENTS:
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
        is_alike = isinstance(other, Task) and (self._text, self._operator) == (other._text, other._operator)
        return is_alike and self.point == other.point  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Task.pointed, (self.whole, self.point)) if self.point else (Task.parse, (self._text,))


def holds(size: int, value: object) -> bool:
    """Whether a range has that value, or all the values of that range."""
    return lowest(size) <= lowest(value) and highest(value) <= highest(size) and value % factor_of(size) == 0  # type: ignore[operator]


def spell_point(point: Sizes) -> str:
    return ",".join(f"{name}={value}" for name, value in point.items())


def _spelling(name: str, key: Key, value: Any) -> str | Callable[[Sizes], str]:
    is_tuple = isinstance(value, tuple)
    if not variables(*(parts := value if is_tuple else (value,))):
        return f"{name}={key.spell(value)}"
    value_at = evaluator(parts)

    def spell(sizes: Sizes) -> str:
        fixed = value_at(sizes) if is_tuple else value_at(sizes)[0]
        return "" if fixed == key.default else f"{name}={key.spell(fixed)}"

    return spell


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
            if name.endswith(".onnx"):
                raise ValueError("a model is no workload: its workloads are autotune.load_model(path).tasks")
            hint = "; one of your own needs its file imported, as by --import" * name.isidentifier()
            raise ValueError(f"unknown operator {name[:40]!r}: {suggestion(name[:40], OPERATORS)}{hint}")
        operator = OPERATORS[name]
        values = _parse_settings(operator, operator.respell(settings))
        operator.normalize(values)
    except ValueError as error:
        raise WorkloadError(f"in {text.strip()[:200]!r}: {error}") from None
    task = Task(operator, values)
    # Where ranges were merged or moved, each becomes the variable of its new place.
    return _parse(str(task)) if ".." in text and task.ranges != places(operator, values) else task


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
    is_range = re.search(r"[0-9]\.\.|\.\.[0-9]", text) and not re.search("[a-wyz]", text)
    if is_range and name not in operator.varying:
        with suppress(ValueError):  # a user's word may look like one
            return name, operator.keys[name].parse(text)
        others = f"of {operator.name}, only {', '.join(operator.varying)} can" if operator.varying else "none here can"
        raise ValueError(f"{name} cannot be a range: {others}")
    try:
        return name, ranges(name, operator.keys[name], text) if is_range else operator.keys[name].parse(text)
    except ValueError as error:
        raise ValueError(f"bad value {text[:80]!r} for {name}: {error}") from None
