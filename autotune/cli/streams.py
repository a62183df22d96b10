"""Stdout and stderr while a command runs."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from autotune.spec.errors import AutotuneError
from autotune.spec.terminal import printable


class _Guarded:
    """Lets no escape code through. After a write has failed, it drops the rest."""

    def __init__(self, stream: TextIO | None, holds_results: bool) -> None:
        self._stream, self._holds_results = stream or io.StringIO(), holds_results
        if isinstance(stream, io.TextIOWrapper):  # under cron, a name may have letters that the locale lacks
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        start = int(text.startswith("\r"))  # as a progress bar is drawn again
        if text:  # Click tries a stream out with nothing, and would swallow the error
            with self._failing_once():
                self._stream.write(text[:start] + printable(text[start:]))
        return len(text)

    def flush(self) -> None:
        with self._failing_once():
            self._stream.flush()

    @contextmanager
    def _failing_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:  # or Python would try again as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
            # A broken pipe is a reader, such as `head`, that has had enough.
            if self._holds_results and not isinstance(error, BrokenPipeError):
                raise AutotuneError(f"cannot write to stdout: {error.strerror}") from None


@contextmanager
def guarded_streams() -> Iterator[None]:
    with redirect_stdout(_Guarded(sys.stdout, True)), redirect_stderr(_Guarded(sys.stderr, False)):
        yield
