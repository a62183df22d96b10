"""Knobs are declared by asking for them, so one may depend on those before it and no space is ever listed."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, TypeVar

from autotune.codegen.profile import Illegal, require
from autotune.spec.errors import AutotuneError

KnobValue = int | str | bool
Config = Mapping[str, KnobValue]
Restrictions = Mapping[str, KnobValue | Sequence[KnobValue]]  # the one value, or the values, that a knob may take
Chooser = Callable[[str, Sequence[Any]], Any]  # (knob, its options) -> one of them
_Value = TypeVar("_Value", bound=KnobValue)


class Knobs:
    def __init__(self, choose: Chooser, fixed: Restrictions) -> None:
        self._choose, self._fixed, self._prefix = choose, fixed, ""
        self.values: dict[str, KnobValue] = {}
        self.options: dict[str, Sequence[KnobValue]] = {}
        self.implied: dict[str, KnobValue] = {}  # what a fixed size settles, and a range has a knob for

    def choice(self, name: str, options: Sequence[_Value]) -> _Value:
        """A record that lacks the knob gets the first option, so a new knob lists the old behaviour first."""
        allowed, name = self._fixed.get(self._prefix + name, self._fixed.get(name)), self._prefix + name
        if name in self.values:
            raise AutotuneError(f"the knob {name} is declared twice")
        if allowed is not None:
            options = [
                option for option in options if option in (allowed if isinstance(allowed, list | tuple) else [allowed])
            ]
        if not options:
            raise Illegal(f"no value of {name} fits")
        self.options[name] = options
        value = self.values[name] = self._choose(name, options)
        return value

    @staticmethod
    def require(condition: object, reason: str = "a constraint of the template") -> None:
        """Rules the config out unless `condition` holds."""
        require(condition, reason)

    def under(self, prefix: str) -> "Knobs":
        """The same knobs, for a part whose names all start with `prefix`."""
        part = copy(self)
        part._prefix = prefix
        return part


def parse_value(given: KnobValue) -> KnobValue:
    """As people type a built-in knob's."""
    if not isinstance(given, str):
        return given
    word = given.strip().lower()
    return int(word) if word.isdecimal() and len(word) < 19 else {"true": True, "false": False}.get(word, word)


def exactly(config: Config) -> Chooser:
    def choose(name: str, options: Sequence[Any]) -> Any:
        value = config.get(name, options[0])
        if value not in options:
            raise Illegal(f"{name}={value} is not one of {', '.join(map(str, options[:20]))}")
        return options[options.index(value)]

    return choose


def closest_to(config: Config) -> Chooser:
    def choose(name: str, options: Sequence[Any]) -> Any:
        value = config.get(name, options[0])
        if value in options:
            return options[options.index(value)]
        if isinstance(value, str) or isinstance(options[0], str):
            return options[0]
        return min(options, key=lambda option: abs(math.log((option + 0.5) / (abs(value) + 0.5))))

    return choose


def covering(sizes: Sequence[int], extent: int) -> list[int]:
    """The ascending `sizes` up to the first that covers `extent`: larger tiles would be all waste."""
    return [size for position, size in enumerate(sizes) if position == 0 or sizes[position - 1] < extent]
