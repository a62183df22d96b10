"""Reads a jobs file."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec

from autotune.measure.placement import DEFAULT_DEVICE_WAIT
from autotune.search.tune import DEFAULT_TIMEOUT
from autotune.search.tuners import TUNERS
from autotune.spec.durations import parse_seconds
from autotune.spec.errors import AutotuneError, attempt, suggestion

MOST_BYTES = 1 << 20
MOST_NESTING = 8

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_Texts = tuple[_Text, ...]
_DURATIONS = ("time_budget", "timeout", "device_wait")
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^\\]|\\.)*?(?:"{3,5}|\Z)|\'\'\'.*?(?:'{3,5}|\Z)|"(?:[^"\\\n]|\\[^\n])*"?|'[^'\n]*'?|#[^\n]*''', re.DOTALL
)
_JOB_HEADER = re.compile(r"^[ \t]*\[\[[ \t]*job[ \t]*\]\]", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Job:
    """The fields are the keys of a [[job]] table."""

    name: _Text
    sources: Annotated[_Texts, msgspec.Meta(min_length=1)]
    target: _Text | None = None
    new_trials: Annotated[int, msgspec.Meta(ge=0)] = 64
    time_budget: float | None = None
    vendor: bool = True
    imports: _Texts = ()
    shapes: _Texts = ()
    dtype: _Text | None = None
    tuner: _Text = "xgb"
    timeout: float = DEFAULT_TIMEOUT
    rpc: _Texts = ()
    cluster: _Text | None = None
    device: _Text | None = None
    device_wait: float = DEFAULT_DEVICE_WAIT
    tls_ca: _Text | None = None
    insecure: bool = False


@dataclass(frozen=True)
class JobsFile:
    folder: Path  # which its paths are relative to
    logs: Path
    history: Path
    results: Path
    jobs: tuple[Job, ...]


_FILE_KEYS: dict[str, Any] = {"logs": _Text, "history": _Text, "results": _Text, "job": list[dict[str, Any]]}
_JOB_KEYS = get_type_hints(Job, include_extras=True)


def read_jobs(path: Path) -> JobsFile:
    text = _text_of(path)
    _check_nesting(path, text)
    try:
        document = tomllib.loads(_JOB_HEADER.sub("[[job]]", text))
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", place)
        raise AutotuneError(f"{path}:{line[1] if line else len(text.splitlines())}: not TOML: {cause}") from None
    starts = [0, *(text.count("\n", 0, header.start()) for header in _JOB_HEADER.finditer(text))]
    lines = text.split("\n")
    top = _Table(path, lines, 0)
    settings = top.values(document, _FILE_KEYS, required=("logs", "job"))
    jobs: dict[str, Job] = {}
    for number, given in enumerate(settings["job"], 1):
        table = _Table(path, lines, starts[min(number, len(starts) - 1)])
        job = Job(**table.values(given, _JOB_KEYS, required=("name", "sources")))
        if job.tuner not in TUNERS:
            raise table.error("tuner", f"unknown tuner {job.tuner!r}: {suggestion(job.tuner, TUNERS)}")
        if jobs.setdefault(job.name.lower(), job) is not job:
            raise table.error("name", f"two jobs are named {job.name!r}")
    if not jobs:
        raise top.error("job", "there is no [[job]]")

    folder = path.absolute().parent
    places = {key: top.folder(key, folder, value) for key, value in settings.items() if key != "job"}
    logs = places["logs"]
    history = places.get("history", logs.parent / f"{logs.name}-history")
    if history.is_relative_to(logs):
        raise top.error("history", "history must lie outside logs, which holds only the best records")
    return JobsFile(folder, logs, history, places.get("results", history), tuple(jobs.values()))


def _text_of(path: Path) -> str:
    with attempt(f"read the jobs file {path}"), path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise AutotuneError(f"{path} is larger than {MOST_BYTES >> 20} MB: list many workloads in a workload file")
    # Bytes of some other encoding are harmless in a comment, and are refused in a value.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _check_nesting(path: Path, text: str) -> None:
    """Before parsing, which recurses on brackets and takes quadratic time on dotted keys."""
    bare = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    depth = 0
    for number, line in enumerate(bare.split("\n"), 1):
        depths = list(accumulate((1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", line)), initial=depth))
        depth = depths[-1]
        if max(*depths, line.count(".")) > MOST_NESTING:
            raise AutotuneError(f"{path}:{number}: nested more than {MOST_NESTING} levels deep")


def _canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


class _Table:
    """Checks one table's values. The parser keeps no line numbers, so an error looks for its key in the text."""

    def __init__(self, path: Path, lines: list[str], start: int) -> None:
        self._path, self._lines, self._start = path, lines, start

    def error(self, key: str, cause: str) -> AutotuneError:
        later = enumerate(self._lines[self._start :], self._start)
        named = (at for at, line in later if _canonical(re.split(r"[=.]", line)[0].strip("[]\"' \t")) == key)
        return AutotuneError(f"{self._path}:{next(named, self._start) + 1}: {cause}")

    def values(self, given: Mapping[str, Any], types: Mapping[str, Any], required: Sequence[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for spelled, value in given.items():
            key = _canonical(spelled)
            if key not in types:
                if key in _FILE_KEYS | _JOB_KEYS:
                    raise self.error(key, f"{key} belongs {'above the first' if key in _FILE_KEYS else 'in a'} [[job]]")
                raise self.error(key, f"unknown key {spelled[:40]!r}: {suggestion(key[:40], types)}")
            if key in values:
                raise self.error(key, f"{key} is given twice")
            try:
                values[key] = _converted(key, value, types[key])
            except (msgspec.ValidationError, AutotuneError) as error:
                hint = "; each job starts with [[job]]" if key == "job" else ""
                raise self.error(key, f"bad value for {key}: {error}{hint}") from None
        if missing := [key for key in required if key not in values]:
            cause = "there is no [[job]]" if missing[0] == "job" else f"the key {missing[0]} is missing"
            raise AutotuneError(f"{self._path}:{self._start + 1}: {cause}")
        return values

    def folder(self, key: str, base: Path, given: str) -> Path:
        try:
            return (base / Path(given).expanduser()).resolve()
        except (OSError, RuntimeError) as error:
            raise self.error(key, f"bad value for {key}: {error}") from None


def _converted(key: str, value: Any, wanted: Any) -> Any:
    if key in _DURATIONS:
        return parse_seconds(key.replace("_", " "), value if type(value) is float else str(value))
    value = [_stripped(each) for each in value] if isinstance(value, list) else _stripped(value)
    if isinstance(value, str) and key in ("sources", "imports", "shapes", "rpc"):
        value = [value]
    return msgspec.convert(value.lower() if key == "tuner" and isinstance(value, str) else value, wanted, strict=False)


def _stripped(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if "\N{REPLACEMENT CHARACTER}" in value:
        raise AutotuneError("it is not UTF-8: save the file as that")
    if re.search(r"[\x00-\x1f]", value := value.strip()):
        raise AutotuneError(f"{value[:80]!r} holds a control character: write paths with / and not \\")
    return value
