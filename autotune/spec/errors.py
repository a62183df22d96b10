"""The exceptions and the warning that users can catch."""

from collections.abc import Iterable
from difflib import get_close_matches


class AutotuneError(Exception):
    """A mistake in what was asked, or a request that cannot be met."""


class WorkloadError(AutotuneError):
    """A workload string, or the arguments of an operator, describe no valid computation."""


class DeviceError(AutotuneError):
    """A device is missing, or failed a call."""


class DeviceMemoryError(DeviceError):
    """The device has too little free memory."""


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


def missing_extra(library: str, extra: str) -> AutotuneError:
    return AutotuneError(f'{library} is not installed: run pip install ".[{extra}]" in a clone of autotune')


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message about a mistyped `word`."""
    options = list(known)
    close = get_close_matches(word, options, n=1, cutoff=0.5)
    guess = f"did you mean {close[0]!r}? " if close else ""
    return f"{guess}(valid: {', '.join(options)})"
