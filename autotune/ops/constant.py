"""Weights that do not change between calls."""

import threading
from collections.abc import Callable
from typing import Any

from autotune.ops.arrays import Array, kind_of

_MOST_LAYOUTS = 8


class Layouts:
    """Keeps the forms that kernels have packed something into."""

    def __init__(self) -> None:
        self._layouts: dict[object, Any] = {}
        self._lock = threading.Lock()

    def _layout(self, key: object, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._layouts:
                if len(self._layouts) >= _MOST_LAYOUTS:
                    self._await_readers()
                    del self._layouts[next(iter(self._layouts))]
                self._layouts[key] = make()
            return self._layouts[key]

    def _await_readers(self) -> None:
        """Before a layout goes."""


class Constant(Layouts):
    """A snapshot of an array."""

    def __init__(self, array: Array) -> None:
        super().__init__()
        self._kind = kind_of(array)
        self._kind.signature(array)  # refuses what operators would
        self._array = self._kind.snapshot(array)
        self._kind.await_array(self._array)  # any stream may use it next
        self._signature = self._kind.signature(self._array)
        self._glance = (Constant, self._signature)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> Any:
        return self._array.dtype

    def _await_readers(self) -> None:
        self._kind.await_array(self._array)


def constant(w: Array) -> Constant:
    """A snapshot of `w`, for the `weight=constant` form of an operator: packing it is then done only once."""
    return w if isinstance(w, Constant) else Constant(w)
