"""Writes the files that jobs hand to people."""

import os
from contextlib import suppress
from pathlib import Path

from autotune.spec.errors import AutotuneError


def publish(path: Path, text: str) -> None:
    """Replaces the file in one step, so no reader sees half of it."""
    draft = path.parent / f".{path.name}.{os.getpid()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    except OSError as error:
        raise AutotuneError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
