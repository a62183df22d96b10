"""Reads parts of a history's log that is too long to read whole: a year of 500 workloads can take 10 GB.

It relies on how a night writes: one record a line, in the order of time.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from autotune.logs.files import Entry
from autotune.logs.lines import parse_line
from autotune.logs.record import Record
from autotune.spec.errors import AutotuneWarning
from autotune.spec.text import LONGEST_LINE

MOST_BYTES = 32_000_000
_BLOCK, _LEAST_SPLIT = 1 << 18, 1 << 14
_CONFIRMED, _TRIAL = b'"confirmed": true', b'"confirmed": false'
_AS_WRITTEN = msgspec.json.Decoder(Record)


def is_long(path: Path) -> bool:
    """One that another program has saved in its own way does not count, and is read whole."""
    with path.open("rb") as file:
        return path.stat().st_size > MOST_BYTES and file.read(12) == b'{"version": '


def latest(path: Path) -> list[Entry]:
    with path.open("rb") as file:
        _go_to_line(file, max(0, path.stat().st_size - MOST_BYTES))
        parsed = [each for line in file for each in _parsed(line)]
    if faults := [each for each in parsed if isinstance(each, str)]:
        message = f"{path}: skipped {len(faults)} of its latest lines. The first: {faults[0]}"
        warnings.warn(message, AutotuneWarning, stacklevel=2)
    return [Entry(each, path, 0) for each in parsed if isinstance(each, Record)]


def confirmations(path: Path, is_known: Callable[[float, float], bool]) -> Iterator[Record]:
    """It leaps over long stretches between two times for which `is_known` holds."""
    block = bytearray(_BLOCK)  # one for all reads: fresh memory would take longer than the search in it
    with path.open("rb") as file:
        for start, end in _unknown(file, 0, os.fstat(file.fileno()).st_size, is_known):
            while start < end:
                file.seek(start)
                size = file.readinto(memoryview(block)[: end - start])
                size = block.rfind(b"\n", 0, size) + 1 or size
                start = start + size if size else end
                lines = _confirmed_lines(block, size)
                try:
                    yield from _AS_WRITTEN.decode_lines(lines)
                except msgspec.DecodeError:
                    yield from (
                        each for line in lines.splitlines() for each in _parsed(line) if isinstance(each, Record)
                    )


def _parsed(line: bytes) -> list[Record | str]:
    text = line.decode(errors="replace").strip()
    return parse_line(text) if text and text[0] != "#" else []


def _confirmed_lines(block: bytearray, size: int) -> bytes:
    """They come in runs, each of which ends before the next trial's line."""
    runs, end = [], 0
    while (found := block.find(_CONFIRMED, end, size)) >= 0:
        trial = block.find(_TRIAL, line_end := block.find(b"\n", found, size) + 1 or size, size)
        end = size if trial < 0 else block.rfind(b"\n", line_end - 1, trial) + 1
        runs.append(block[block.rfind(b"\n", 0, found) + 1 : end])
    return b"".join(runs)


def _go_to_line(file: BinaryIO, offset: int) -> int:
    """The first that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline(LONGEST_LINE)
    return file.tell()


def _time_at(file: BinaryIO, offset: int) -> float | None:
    file.seek(offset)
    return next((each.result.time for each in _parsed(file.readline(LONGEST_LINE)) if isinstance(each, Record)), None)


def _unknown(
    file: BinaryIO, start: int, end: int, is_known: Callable[[float, float], bool]
) -> Iterator[tuple[int, int]]:
    first, last = _time_at(file, start), _time_at(file, end)
    if first and last and is_known(first, last):
        return
    # Halving pays only while some of the stretch may be known.
    has_known = not first or not last or is_known(first, first) or is_known(last, last)
    if (
        end - start > (_LEAST_SPLIT if has_known else 16 * _BLOCK)
        and (middle := _go_to_line(file, (start + end) // 2)) < end
    ):
        yield from _unknown(file, start, middle, is_known)
        yield from _unknown(file, middle, end, is_known)
    else:
        yield start, end
