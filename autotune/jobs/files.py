"""Writes the files that jobs hand to people."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from autotune.spec.drafts import replacing
from autotune.spec.errors import AutotuneError, attempt

Contents = str | Iterable[bytes | memoryview]


def check_replaceable(path: Path, mark: bytes, what: str) -> None:
    """A mixed-up argument must not cost someone a file of their own. Ours have the pattern `mark`."""
    with suppress(OSError):
        if path.is_file() and (held := path.read_bytes().strip()) and not re.search(mark, held):
            raise AutotuneError(f"{path} holds something other than {what}: remove it, or choose another name")


def publish(path: Path, text: str) -> None:
    """Replaces the file in one step, so no reader sees half of it."""
    publish_all({path: text})


def publish_all(files: Mapping[Path, Contents]) -> None:
    """None is replaced until all are written, so a full disk leaves no mixture of old and new."""
    with ExitStack() as drafts:
        for path, contents in files.items():
            drafts.enter_context(attempt(f"write {path}"))
            with drafts.enter_context(replacing(path)).open("wb") as file:
                file.writelines([contents.encode(errors="replace")] if isinstance(contents, str) else contents)
