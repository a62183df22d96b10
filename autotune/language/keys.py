"""The keys of a workload string, and how their values are spelled."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.language.definition import Definition
from autotune.spec.errors import suggestion

Values = dict[str, Any]
REQUIRED = object()
_WHOLE = re.compile(r"[+-]?[0-9]{1,18}(\.0)?")  # not 1.000, which is a thousand in some countries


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


def integers(text: str, least: int | None) -> tuple[int, ...]:
    parts = text.replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    if not all(map(_WHOLE.fullmatch, parts)):
        raise ValueError("expected whole numbers, joined by 'x' where there are several")
    values = tuple(int(part.partition(".")[0]) for part in parts)
    if least is not None and min(values) < least:
        raise ValueError(f"must be at least {least}")
    return values


def joined(values: Sequence[int]) -> str:
    return "x".join(map(str, values))


def integer(default: Any = REQUIRED, least: int = 1) -> Key:
    def parse(text: str) -> int:
        value, *others = integers(text, least)
        if others:
            raise ValueError("expected one number")
        return value

    return Key(parse, default)


def pair(default: Any = REQUIRED) -> Key:
    def parse(text: str) -> tuple[int, ...]:
        values = integers(text, 1)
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


DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    "bf16": "bfloat16",
}
