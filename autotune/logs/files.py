"""Reads and writes log files."""

import fcntl
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from autotune.logs.lines import joined, line_of, parse_line
from autotune.logs.record import FORMAT_VERSION, RANGE_VERSION, Record
from autotune.logs.tvm import is_tvm_log, is_tvm_record, retuning_advice
from autotune.spec.drafts import replacing
from autotune.spec.errors import AutotuneWarning, LogError, attempt
from autotune.spec.text import numbered_lines

PathLike = str | os.PathLike[str]

_SUFFIXES = (".log", ".jsonl")
_MOST_WARNINGS = 10  # for a file
# How our records start, of any format version. No other program's "version" is taken for one.
_HEAD = re.compile(r'\[?\{\s*"version":\s*\d+,\s*"input":\s*\{\s*"workload"')
_HEADS_AS_WRITTEN = [f'{{"version": {each}, "input": {{"workload"' for each in (FORMAT_VERSION, RANGE_VERSION)]


class Entry(NamedTuple):
    record: Record
    path: Path
    line: int

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


def log_files(paths: Iterable[PathLike]) -> list[Path]:
    """A folder stands for the .log and .jsonl files under it."""
    files = []
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise LogError(f"a log is named by a path, not by {type(given).__name__}")
        path = Path(given).expanduser()
        if not path.exists():
            raise LogError(f"the log {path} does not exist")
        inside = (file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
        files += sorted(inside) if path.is_dir() else [path]
    return files


def read_logs(paths: Iterable[PathLike], damaged: set[Path] | None = None) -> Iterator[Entry]:
    """Workloads come out canonical. A line that cannot be used is skipped with a warning, and its file `damaged`."""
    paths = list(paths)
    for path in log_files(paths):
        is_named = any(path == Path(given).expanduser() for given in paths)
        with attempt(f"read the log {path}", LogError):
            yield from _read(path, is_named, set() if damaged is None else damaged)


def _read(path: Path, is_named: bool, damaged: set[Path]) -> Iterator[Entry]:
    skipped, has_own, has_tvm = 0, False, False
    for number, line in joined(numbered_lines(path)):
        for outcome in parse_line(line):
            if isinstance(outcome, Record):
                has_own = True
                yield Entry(outcome, path, number)
            elif is_tvm_record(line):
                has_tvm = True
            elif (skipped := skipped + 1) <= _MOST_WARNINGS:
                warnings.warn(f"{path}:{number}: skipped: {outcome}", AutotuneWarning, stacklevel=2)
    if has_tvm and is_named and not has_own:
        raise LogError(retuning_advice(path))
    if has_tvm:
        warnings.warn(retuning_advice(path), AutotuneWarning, stacklevel=2)
    if skipped or has_tvm:
        damaged.add(path)
    if skipped > _MOST_WARNINGS:
        warnings.warn(f"{path}: {skipped - _MOST_WARNINGS} more lines were skipped", AutotuneWarning, stacklevel=2)


def check_is_log(path: Path, is_replaced: bool = True) -> None:
    """Before writing: a mixed-up argument must not cost someone a file. What is replaced must be empty or a log."""
    with attempt(f"read the log {path}", LogError):
        if not path.is_file() or not path.stat().st_size:
            return
        if is_tvm_log(path):
            raise LogError(f"{path} is an AutoTVM log, which is only read: name another file")
        has_record, stray = False, 0
        for number, line in joined(numbered_lines(path)):
            is_cut = any(head.startswith(line) for head in _HEADS_AS_WRITTEN)
            if _HEAD.match(line) or is_cut or Record in map(type, parse_line(line)):
                has_record = True
            else:
                stray = stray or number
            if has_record and (stray or not is_replaced):
                break
        if stray and not has_record:
            raise LogError(f"{path} holds something other than a tuning log: name another file")
        if stray and is_replaced:
            raise LogError(f"{path}:{stray}: this is no record, and would be lost: name another output")
        # All of a C header or of some notes may pass for comments.
        if is_replaced and not any(Record in map(type, parse_line(line)) for _, line in joined(numbered_lines(path))):
            raise LogError(f"{path} is not empty, and no record can be read from it: remove it, or name another output")


@contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """The log, open for appending. Other writers wait, also while it is being replaced."""
    while True:
        with path.open("a+b") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


class LogWriter:
    """Appends whole lines, also beside other processes."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        with attempt(f"write the log {self.path}", LogError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("ab").close()
        check_is_log(self.path, is_replaced=False)

    def append(self, record: Record) -> None:
        with attempt(f"write the log {self.path}", LogError), locked(self.path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            after_cut_line = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * after_cut_line + line_of(record))


def write_log(path: PathLike, records: Iterable[Record]) -> int:
    """Replaces the file in one step, so no reader sees half of it. Returns the number of records."""
    path = Path(path).expanduser().resolve()
    with attempt(f"write the log {path}", LogError), replacing(path) as draft:
        with draft.open("wb") as file:
            count = sum(file.write(line_of(record)) > 0 for record in records)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, draft)
    return count
