"""Knobs are declared by asking for them, so one may depend on those before it and no space is ever listed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from autotune.codegen.profile import Illegal, require

KnobValue = int | str | bool
Config = Mapping[str, KnobValue]
Chooser = Callable[[str, Sequence[Any]], Any]  # (knob, its options) -> one of them
_Value = TypeVar("_Value", bound=KnobValue)


class Knobs:
    require = staticmethod(require)

    def __init__(self, choose: Chooser, fixed: Config) -> None:
        self._choose, self._fixed = choose, fixed
        self.values: dict[str, KnobValue] = {}
        self.options: dict[str, Sequence[KnobValue]] = {}

    def choice(self, name: str, options: Sequence[_Value]) -> _Value:
        """A record that lacks the knob gets the first option, so a new knob lists the old behaviour first."""
        if name in self._fixed:
            options = [option for option in options if option == self._fixed[name]]
        if not options:
            raise Illegal(f"no value of {name} fits")
        self.options[name] = options
        value = self.values[name] = self._choose(name, options)
        return value


def exactly(config: Config) -> Chooser:
    def choose(name: str, options: Sequence[Any]) -> Any:
        value = config.get(name, options[0])
        if value not in options:
            raise Illegal(f"{name}={value} is not one of {', '.join(map(str, options))}")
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
