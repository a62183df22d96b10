"""Reads text files as people save them."""

import codecs
from collections.abc import Iterator
from pathlib import Path

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The stripped lines that are neither blank nor `#` comments.

    Encodings are undone line by line, because a file joined with `cat`, or appended to by another
    program, can change encoding halfway. What we read is ASCII, so UTF-16 is that text among NULs.
    """
    with path.open("rb") as file:
        number = 0
        for chunk in file:
            for raw in chunk.replace(b"\0", b"").splitlines():
                number += 1
                line = (raw.decode() if raw.isascii() else _decode(raw)).strip()
                if line and not line.startswith("#"):
                    yield number, line


def _decode(raw: bytes) -> str:
    for mark in _BYTE_ORDER_MARKS:
        raw = raw.replace(mark, b"")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")
