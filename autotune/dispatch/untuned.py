"""Warns of each untuned workload once, and of many only by their count."""

import os
import sys
import threading
import warnings
from pathlib import Path

from autotune.spec.errors import AutotuneWarning

_NAMED_WORKLOADS = 10  # then warnings only give the count
_COUNTED_WORKLOADS = 100_000


class _UntunedWarnings:
    def __init__(self) -> None:
        self.seen: set[int] = set()
        self._lock = threading.Lock()

    def report(self, key: object, message: str) -> None:
        with self._lock:
            if hash(key) in self.seen or len(self.seen) >= _COUNTED_WORKLOADS:
                return
            self.seen.add(hash(key))
            count = len(self.seen)
        if count > _NAMED_WORKLOADS:
            if count not in (_NAMED_WORKLOADS + 1, 100, 1000, 10_000, _COUNTED_WORKLOADS):
                return
            message = f"{count} untuned workloads have run fallback configs so far; further ones are only counted"
        warnings.warn(message, AutotuneWarning, stacklevel=_frames_in_package())


def _frames_in_package() -> int:
    """So that a warning points at the user's call, also through the code that `torch.compile` generates."""
    packages = (str(Path(__file__).parents[1]), *getattr(sys.modules.get("torch"), "__path__", ()))
    inner, frame, level = (*(each + os.sep for each in packages), "<eval_with_key>"), sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(inner):
        frame, level = frame.f_back, level + 1
    return level


untuned = _UntunedWarnings()
