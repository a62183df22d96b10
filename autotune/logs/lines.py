"""From a line of a log to its records, and back."""

import json
import re
from functools import lru_cache
from typing import Any

import msgspec

from autotune.language.task import Task
from autotune.logs.record import FORMAT_VERSION, Config, Input, Record, Result, Target
from autotune.schedule.registry import templates
from autotune.spec.errors import WorkloadError

DEEPEST = 32  # a record as we write it nests three deep

_AS_WRITTEN = msgspec.json.Decoder(Record)
_PARTS: dict[str, type[msgspec.Struct]] = {"input": Input, "target": Target, "config": Config, "result": Result}
_CASELESS = ("kind", "status", "confirmed", "definition")
# Where `cat` has joined a file with no final newline to the next. A quote inside a string is escaped.
_RECORD_START = re.compile(r'(?=\{\s*"version")', re.IGNORECASE)
_PLAIN_SIZES = re.compile(
    "(dense:m=#,n=#,k=#|batch_matmul:b=#,m=#,n=#,k=#|conv2d:n=#,h=#,w=#,ci=#,co=#)(?=,|$)".replace(
        "#", "[1-9][0-9]{0,5}"
    )
)
_MOST_FORMS = 10_000
_canonical_forms: set[tuple[str, str]] = set()  # an operator, and what follows its sizes
_TOO_DEEP = f"nested more than {DEEPEST} deep"


def line_of(record: Record) -> bytes:
    """ASCII, so that no re-encoding of the file can harm it."""
    return json.dumps(msgspec.to_builtins(record)).encode() + b"\n"


def parse_line(line: str) -> list[Record | str]:
    """Each record in it, or what is wrong with one."""
    whole = _parse(line)
    if isinstance(whole, Record):
        return [whole]
    pieces = (re.sub(r'\}[\s,]*(#[^"]*)?$', "}", piece) for piece in _RECORD_START.split(line) if piece)
    outcomes = list(map(_parse, pieces))
    return outcomes if any(isinstance(outcome, Record) for outcome in outcomes) else [whole]


def _parse(text: str) -> Record | str:
    try:
        record = _AS_WRITTEN.decode(text)
        if record.version != FORMAT_VERSION:
            return _wrong_version(record.version)
    except msgspec.DecodeError:
        if isinstance(tidied := _parse_edited(text), str):
            return tidied
        record = tidied
        if not record.input.definition and _is_built_in((config := record.config.tidied()).schedule):
            record.config = config
    if not record.input.definition:  # a user's workload need not be imported for its records to be kept
        try:
            record.input.workload = _canonical(record.input.workload)
        except WorkloadError as error:
            return str(error)
    return record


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


def _wrong_version(version: int) -> str:
    if version > FORMAT_VERSION:
        return f"format version {version} needs a later release of autotune"
    return f"unknown format version {version}"


class _Versioned(msgspec.Struct):
    version: int


def _parse_edited(text: str) -> Record | str:
    """Slower, for what other programs and people write: other letter case, quoted numbers, further keys."""
    try:
        tree = msgspec.json.decode(text)
        if _is_deeper(tree, DEEPEST):
            return _TOO_DEEP
        tree = _tidied(tree, Record)
        if (version := msgspec.convert(tree, _Versioned, strict=False).version) != FORMAT_VERSION:
            return _wrong_version(version)
        return msgspec.convert(tree, Record, strict=False)
    except RecursionError:
        return _TOO_DEEP
    except msgspec.ValidationError as error:
        return str(error)[:300]
    except msgspec.DecodeError:
        return "not a whole JSON record"


def _is_built_in(schedule: str) -> bool:
    return schedule.startswith("sketch.") or any(each.name == schedule and each.is_generated for each in templates())


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not depth or any(_is_deeper(each, depth - 1) for each in (value.values() if type(value) is dict else value))


def _tidied(tree: Any, struct: type[msgspec.Struct]) -> Any:
    if not isinstance(tree, dict):
        return tree
    fields = {}
    for key, value in tree.items():
        if (name := key.strip().lower()) not in struct.__struct_fields__ or value is None:
            continue
        if name in fields:
            raise msgspec.ValidationError(f"`{name}` is given twice")
        if name in _PARTS:
            value = _tidied(value, _PARTS[name])
        elif isinstance(value, str):
            value = value.strip().lower() if name in _CASELESS else value.strip()
        # PowerShell, for one, writes a list of one as its element.
        fields[name] = [value] if name == "seconds" and not isinstance(value, list) else value
    return fields
