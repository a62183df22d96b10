"""Reads text files as people save them."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from autotune.spec.errors import AutotuneError

LONGEST_LINE = 1 << 20  # bytes
_BLOCK = LONGEST_LINE // 2  # so that only a line that spans blocks can be too long
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class LongLineError(AutotuneError):
    """The file is most likely not the text that it was taken for."""


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The stripped lines that are neither blank nor `#` comments.

    Encodings are undone line by line, because a file joined with `cat`, or appended to by another
    program, can change encoding halfway. What we read is ASCII, so UTF-16 is that text among NULs.
    """
    number, unfinished = 0, b""
    with path.open("rb") as file:
        for block in _blocks(file):
            lines = _split(unfinished + block)
            if len(lines[0]) > LONGEST_LINE:
                raise LongLineError(f"{path}:{number + 1}: the line is longer than the limit of {LONGEST_LINE} bytes")
            unfinished = lines.pop()
            for raw in lines:
                number += 1
                line = (raw.decode() if raw.isascii() else _decode(raw)).strip()
                if line and line[0] != "#":
                    yield number, line


def _split(text: bytes) -> list[bytes]:
    """The last piece is unfinished. It keeps a final CR, which may be half of a CRLF."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n")
        text = text[:-1].replace(b"\r", b"\n") + text[-1:]
    return text.split(b"\n")


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    block = file.read(_BLOCK)
    # Where it is plainly all UTF-16, decode it: one byte of a character in a comment can look like a line's end.
    if block.startswith(_WIDE_MARKS) and len(block) < _BLOCK and not re.search(rb"[ -~]{12}", block):
        with suppress(UnicodeError):
            block = block.decode("utf-16").encode()
    while block:
        yield block.replace(b"\0", b"")
        block = file.read(_BLOCK)
    yield b"\n"


def _decode(raw: bytes) -> str:
    for mark in (codecs.BOM_UTF8, *_WIDE_MARKS):
        raw = raw.replace(mark, b"")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")
