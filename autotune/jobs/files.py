"""Writes the files that jobs hand to people."""

from pathlib import Path

from autotune.spec.drafts import replacing
from autotune.spec.errors import AutotuneError


def publish(path: Path, text: str) -> None:
    """Replaces the file in one step, so no reader sees half of it."""
    try:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise AutotuneError(f"cannot write {path}: {error.strerror}") from None
