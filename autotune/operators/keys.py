"""The keys of a workload string, and how their values are spelled."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.language.definition import Definition
from autotune.spec.dtypes import parse_float_type
from autotune.spec.errors import suggestion
from autotune.spec.sizes import between, highest, lowest, varies

Values = dict[str, Any]
REQUIRED = object()
MAX_RANK = 8
_WHOLE = re.compile(r"[+-]?[0-9]{1,18}(\.0)?")  # not 1.000, which is a thousand in some countries
_RANGE = re.compile(r"(?P<low>[^./]+)(\.\.(?P<high>[^./]+)(/(?P<unit>[0-9]{1,9}))?)?")


@dataclass(frozen=True)
class Key:
    parse: Callable[[str], Any]  # raises ValueError, saying what it expects
    default: Any = REQUIRED
    spell: Callable[[Any], str] = str


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    keys: Mapping[str, Key]
    normalize: Callable[[Values], None]  # checks the values together and leaves one spelling of each computation
    define: Callable[[Values], Definition]
    respell: Callable[[str], str] = str  # rewrites the settings before they are parsed
    varying: tuple[str, ...] = ()  # the keys that take a range


DTYPE = {"dtype": Key(parse_float_type, "float32")}


def integers(text: str, least: int | None) -> tuple[int, ...]:
    parts = text.replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    if not all(map(_WHOLE.fullmatch, parts)):
        raise ValueError("expected whole numbers, joined by 'x' where there are several")
    values = tuple(int(part.partition(".")[0]) for part in parts)
    if least is not None and min(values) < least:
        raise ValueError(f"must be at least {least}")
    return values


def ranges(name: str, key: Key, text: str) -> Any:
    """A value with `low..high` for a number, or `low..high/unit` for the multiples of a unit."""
    parts = [_RANGE.fullmatch(part) for part in text.replace("\N{MULTIPLICATION SIGN}", "x").split("x")]
    if not (found := [part for part in parts if part]) or len(found) < len(parts):
        raise ValueError("expected a range such as 1..512, with both its ends")
    lows, highs = (key.parse("x".join(part[end] or part["low"] for part in found)) for end in ("low", "high"))
    if not isinstance(lows, tuple):
        return _range(name, lows, highs, found[0]["unit"])
    ends = enumerate(zip(lows, highs, found, strict=True))
    return tuple(_range(f"{name}{at}", low, high, part["unit"]) for at, (low, high, part) in ends)


def _range(name: str, low: int, high: int, step: str | None) -> int:
    unit = int(step or 1)
    if low > high:
        raise ValueError(f"the range is reversed: write {high}..{low}")
    if not unit or low % unit or high % unit:
        raise ValueError(f"the ends of the range must be multiples of {unit}")
    return between(name, low, high, unit)


def places(operator: Operator, values: Values) -> dict[str, int]:
    """The sizes among the values, each under the name that a range in its place has."""
    found: dict[str, int] = {}
    for name in operator.varying:
        value = values[name]
        found |= {f"{name}{at}": each for at, each in enumerate(value)} if isinstance(value, tuple) else {name: value}
    return {name: size for name, size in found.items() if varies(size)}


def joined(values: Sequence[int]) -> str:
    return "x".join(map(str, values))


def integer(default: Any = REQUIRED, least: int = 1) -> Key:
    def parse(text: str) -> int:
        value, *others = integers(text, least)
        if others:
            raise ValueError("expected one number")
        return value

    return Key(parse, default)


def numbers(least: int | None, default: Any = REQUIRED) -> Key:
    return Key(lambda text: integers(text, least), default, joined)


def parse_real(text: str) -> float:
    if math.isnan(value := float(text)):
        raise ValueError("expected a number")
    return value


def parse_finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError("expected a finite number")
    return value


def pair(default: Any = REQUIRED, least: int = 1) -> Key:
    def parse(text: str) -> tuple[int, ...]:
        values = integers(text, least)
        if len(values) > 2:
            raise ValueError("expected one number, or height x width")
        return (values[0], values[-1])

    return Key(parse, default, lambda value: joined(value[:1] if value[0] == value[1] else value))


def one_of(options: tuple[str, ...], default: str | None = None, aliases: Mapping[str, str] | None = None) -> Key:
    def parse(text: str) -> str | None:
        text = (aliases or {}).get(text, text)
        if text == "none" and default is None:
            return None
        if text not in options:
            raise ValueError(suggestion(text, options))
        return text

    return Key(parse, default)


def flag() -> Key:
    word = one_of(("true", "false"), "false", {"1": "true", "yes": "true", "0": "false", "no": "false"})
    return Key(lambda text: word.parse(text) == "true", False, lambda value: str(value).lower())


def check_signs(values: Values, *names: str) -> None:
    """Those keys, where given, are strides."""
    for name in names:
        if any(lowest(stride) < 0 <= highest(stride) for stride in values[name] or ()):
            raise ValueError(f"a range in {name} must be negative throughout, or nowhere")


def check_ranks(values: Values, *names: str) -> None:
    """Those keys, where given, have a number for each axis of `shape`."""
    rank = len(values["shape"])
    if rank > MAX_RANK:
        raise ValueError(f"shape has {rank} axes, and the most is {MAX_RANK}")
    for name in names:
        if values[name] is not None and len(values[name]) != rank:
            raise ValueError(f"{name} must have one number for each of the {rank} axes")
