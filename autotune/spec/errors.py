"""The exceptions and the warning that users can catch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec

from autotune.spec.terminal import printable


class AutotuneError(Exception):
    """A mistake in what was asked, or a request that cannot be met."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file


class WorkloadError(AutotuneError):
    """A workload string, or the arguments of an operator, describe no valid computation."""


class DeviceError(AutotuneError):
    """A device is missing, or failed a call."""


class DeviceMemoryError(DeviceError):
    """Too little memory or disk space, or a worker was stopped from outside: the surroundings' fault, no kernel's."""


class NoDeviceError(DeviceError):
    """No remote device can be reached, or none is left. What was measured is in the log."""


class CompileError(AutotuneError):
    """The device's compiler rejected a kernel."""


class LogError(AutotuneError):
    """A log cannot be read or written."""


class NoKernelError(AutotuneError):
    """No config of any schedule is legal, or none gave a right result."""


class NotTunedError(AutotuneError):
    """Under `strict=True`, no applied log has the workload for this device."""


class AutotuneWarning(UserWarning):
    """Work goes on, but not as well as it could: an untuned workload, a skipped log line."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file


@contextmanager
def walking_a_definition() -> Iterator[None]:
    """Expressions are walked by recursion."""
    try:
        yield
    except RecursionError:
        advice = "write a long chain of terms as autotune.sum over an axis, or split it into several workloads"
        raise WorkloadError(f"the definition is nested too deeply: {advice}") from None


@contextmanager
def attempt(action: str, kind: type[AutotuneError] = AutotuneError) -> Iterator[None]:
    """An `OSError` becomes one line: "cannot", the action, and the system's reason."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {action}: {error.strerror}") from None


def missing_extra(library: str, extra: str) -> AutotuneError:
    return AutotuneError(f'{library} is not installed: run pip install ".[{extra}]" in a clone of autotune')


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise missing_extra(module, extra)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message about a mistyped `word`."""
    options = list(known)
    close = get_close_matches(word, options, n=1, cutoff=0.5)
    guess = f"did you mean {close[0]!r}? " if close else ""
    return f"{guess}(valid: {', '.join(options)})"


def why_unreadable(start: bytes) -> str:
    """Of a large file, by its first bytes."""
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer: run git lfs pull"
    return "it is cut short, damaged, or in another format"
