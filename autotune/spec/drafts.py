"""Replaces a file in one step, so that no reader sees half of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the file's place if the block ends well."""
    draft = path.parent / f".{path.name}.{threading.get_native_id()}.tmp"  # no other process has that id either
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
