"""Reads text files as people save them."""

import io
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from autotune.spec.errors import LogError

LONGEST_LINE = 1 << 20  # characters
# Bytes that are not UTF-8 stand for Latin-1. Byte-order marks, which `cat` leaves anywhere, stand for nothing.
_STRAYS = {0xDC00 + byte: byte for byte in range(0x80, 0xFE)} | dict.fromkeys((0, 0xFEFF, 0xDCFE, 0xDCFF))


class _WithoutNuls(io.BufferedReader):
    def read1(self, size: int = -1) -> bytes:
        block = super().read1(size)
        return block.replace(b"\0", b"") or block[:64]  # nothing would mean the end


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The stripped lines that are neither blank nor `#` comments.

    A tuner appends ASCII to a log that was saved as UTF-16, so a file that has plain text in it, or may have, has no
    one encoding. What we read is ASCII, and UTF-16 is that text among NULs.
    """
    with io.BufferedReader(io.FileIO(path), LONGEST_LINE) as file:
        head = file.peek()
        if head[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) and len(head) < LONGEST_LINE and not re.search(rb"[ -~]{12}", head):
            text: io.TextIOBase = io.TextIOWrapper(file, "utf-16", "replace")  # a byte of a letter may be a line feed's
        else:
            text = io.TextIOWrapper(_WithoutNuls(file), "utf-8", "surrogateescape")
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE and line[-1] != "\n":
                advice = ": save this JSON array indented, or with one record a line" if line[0] == "[" else ""
                raise LogError(f"{path}:{number}: longer than the limit of {LONGEST_LINE} characters a line{advice}")
            line = (line if line.isascii() and "\0" not in line else line.translate(_STRAYS)).strip()
            if line and line[0] != "#":
                yield number, line
