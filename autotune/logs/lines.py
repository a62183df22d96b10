"""From the lines of a log to its records, and back."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from autotune.logs.record import FORMAT_VERSION, RANGE_VERSION, Input, Record
from autotune.operators import keys
from autotune.operators.task import Task, holds, spell_point
from autotune.schedule.registry import templates
from autotune.spec.errors import WorkloadError
from autotune.spec.sizes import Sizes, variables

_AS_WRITTEN = msgspec.json.Decoder(Record)
_CASELESS = ("kind", "status", "definition", "source")
# Where `cat` has joined a file with no final newline to the next. A quote inside a string is escaped.
_RECORD_START = re.compile(r'(?=\{\s*"version")', re.IGNORECASE)
_PLAIN_SIZES = re.compile(
    "(dense:m=#,n=#,k=#|batch_matmul:b=#,m=#,n=#,k=#|conv2d:n=#,h=#,w=#,ci=#,co=#)(?=,|$)".replace(
        "#", "[1-9][0-9]{0,5}"
    )
)
_OWN_RANGE = re.compile(r"(\w+)=(-?\d+\.\.-?\d+(?:/\d+)?)(?=,|$)")
_MOST_FORMS = 10_000
_canonical_forms: set[tuple[str, str]] = set()  # an operator, and what follows its sizes


def line_of(record: Record) -> bytes:
    """ASCII, so that no re-encoding of the file can harm it."""
    return json.dumps(msgspec.to_builtins(record)).encode() + b"\n"


def joined(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """With a pretty-printed record on the line that it starts on, and without the brackets of an array of them."""
    held: list[str] = []
    first = depth = 0
    for number, line in lines:
        if held and (not depth or line.startswith('{"')):  # the latter after a record that was cut
            yield first, "".join(held)
            held, depth = [], 0
        if held or line in ("{", "[{"):
            first = first if held else number
            held.append(line)
            depth += line.endswith("{") - line.startswith("}")
        elif line not in ("[", "]", "[]"):
            yield number, line
    if held:
        yield first, "".join(held)


def parse_line(line: str) -> list[Record | str]:
    """Each record in it, or what is wrong with one."""
    whole = _parse(line)
    if isinstance(whole, Record):
        return [whole]
    pieces = [re.sub(r'\}[\s,]*(#[^"]*)?$', "}", piece) for piece in _RECORD_START.split(line) if piece]
    with suppress(msgspec.DecodeError, RecursionError):  # an array, or a line of one
        pieces = [bytes(raw).decode() for raw in msgspec.json.decode(f"[{line.strip('[], ')}]", type=list[msgspec.Raw])]
    outcomes = list(map(_parse, pieces))
    return outcomes if any(isinstance(outcome, Record) for outcome in outcomes) else [whole]


def _parse(text: str) -> Record | str:
    try:
        record = _decoded(text)
        if not record.input.definition:  # a user's workload need not be imported for its records to be kept
            record.input.workload = _canonical(record.input.workload)
        if record.input.at or ".." in record.input.workload:
            record.input.at = _checked_point(record.input)
        return record
    except WorkloadError as error:
        return str(error)
    except msgspec.ValidationError as error:
        return str(error)[:300]
    except msgspec.DecodeError:
        return "not a whole JSON record"
    except RecursionError:
        return "nested too deep"


def _checked_point(given: Input) -> dict[str, int]:
    """In the workload's order, which breaks ties between points."""
    ranges = _own_ranges(given.workload) if given.definition else Task.parse(given.workload).ranges
    at = {name.strip().lower(): value for name, value in given.at.items()}
    if at.keys() != ranges.keys() or len(at) < len(given.at):
        found = f"`at` is {spell_point(given.at)[:200]}" if at else "`at` is missing"
        wanted = f"needs a size for {', '.join(ranges)}" if ranges else "is no range"
        raise WorkloadError(f"{found}, but {given.workload[:200]} {wanted}")
    for name, size in ranges.items():
        if not holds(size, at[name]):
            raise WorkloadError(f"`at` has {name}={at[name]}, outside the range {size} of {given.workload[:200]}")
    return {name: at[name] for name in ranges}


@lru_cache(maxsize=1024)
def _own_ranges(workload: str) -> Sizes:
    """From the text of a user's workload, which need not be imported."""
    key, settings = keys.integer(least=-(1 << 62)), _OWN_RANGE.findall("".join(workload.lower().split()))
    try:
        return variables(*(keys.ranges(name, key, text) for name, text in settings))
    except ValueError as error:
        raise WorkloadError(f"in {workload[:200]!r}: {error}") from None


@lru_cache(maxsize=1 << 15)
def _canonical(workload: str) -> str:
    """Parsing costs more than the rest of a line, so it is skipped where only the sizes are new."""
    sizes = _PLAIN_SIZES.match(workload)
    form = (workload.partition(":")[0], workload[sizes.end() :]) if sizes else None
    if form in _canonical_forms:
        return workload
    canonical = str(Task.parse(workload))
    if form and canonical == workload and len(_canonical_forms) < _MOST_FORMS:
        _canonical_forms.add(form)
    return canonical


class _Versioned(msgspec.Struct):
    version: int


def _decoded(text: str) -> Record:
    """It is slower for what other programs and people write: other letter case, quoted numbers, further keys."""
    with suppress(msgspec.DecodeError):
        record = _AS_WRITTEN.decode(text)
        if record.version == FORMAT_VERSION or (record.version == RANGE_VERSION and record.input.at):
            return record
    tree = _tidied(msgspec.json.decode(text), Record)
    version, given = msgspec.convert(tree, _Versioned, strict=False).version, tree.get("input")
    is_of_range = isinstance(given, dict) and ("at" in given or ".." in str(given.get("workload")))
    if version != FORMAT_VERSION and not (version == RANGE_VERSION and is_of_range):
        cause = "needs a later release of autotune" if version > FORMAT_VERSION else "is unknown"
        raise msgspec.ValidationError(f"format version {version} {cause}")
    record = msgspec.convert(tree, Record, strict=False)
    config, built_in = record.config.tidied(), (each.name for each in templates() if each.is_generated)
    if not record.input.definition and (config.schedule.startswith("sketch.") or config.schedule in built_in):
        record.config = config
    return record


def _tidied(value: Any, kind: Any, name: str = "") -> Any:
    """Led by the record's own types. msgspec converts the rest."""
    if isinstance(value, dict) and hasattr(kind, "__struct_fields__"):
        types, fields = kind.__annotations__, {}
        for key, each in value.items():
            if (name := key.strip().lower()) in fields and each is not None:
                raise msgspec.ValidationError(f"`{name}` is given twice")
            if name in types and each is not None:
                fields[name] = _tidied(each, types[name], name)
        return fields
    if isinstance(value, str):
        value = value.strip().lower() if name in _CASELESS else value.strip()
    # PowerShell, for one, writes a list of one as its element.
    return [value] if name == "seconds" and not isinstance(value, list) else value
