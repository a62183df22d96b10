"""Keeps the text of a file from acting on a terminal."""

import re

# Control characters but the tab and the line feed, and the marks that reorder a line.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With each such character spelled out, as in \\x1b."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)
