"""Weights that do not change between calls."""

import threading
from collections.abc import Callable, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

from autotune.execute.arrays import Array, Kind, kind_of
from autotune.execute.arrays.base import CAPTURE_ADVICE, Span
from autotune.runtime.base import Device, Handle, Stream, as_bytes
from autotune.spec.errors import AutotuneError

_MOST_LAYOUTS = 8
ANYWHERE = "any device"  # in the signature of a constant that stays on the host


class Shared:
    """Memory that calls on any stream read, while its allocator knows only of the `streams`."""

    def __init__(self, handles: dict[str, Handle], stores: list[Any], stream: Stream) -> None:
        self.handles, self.streams, self.stores = handles, {stream}, stores

    def read_on(self, kind: Kind, device: Device, stream: Stream) -> None:
        if stream not in self.streams:
            kind.share(self, self.stores, device)
            self.streams.add(stream)


class Layouts:
    """Keeps the forms that kernels have packed something into."""

    def __init__(self) -> None:
        self._layouts: dict[object, Any] = {}
        self._lasting: set[object] = set()
        self._lock = threading.Lock()

    def _layout(self, key: object, make: Callable[[], Any], supersedes: bool) -> Any:
        """One that `supersedes` is a range's: those made for single sizes go, since they will seldom be used again.

        On CUDA none does. A graph may yet be captured at such a size, and could not pack.
        """
        with self._lock:
            if key not in self._layouts:
                if supersedes:
                    self._lasting = {key, *(self._lasting & self._layouts.keys())}
                    self._layouts = {own: each for own, each in self._layouts.items() if own in self._lasting}
                if len(self._layouts) >= _MOST_LAYOUTS:
                    del self._layouts[next(iter(self._layouts))]
                self._layouts[key] = make()
            return self._layouts[key]


class Constant(Layouts):
    """A snapshot of an array. A dense one that nobody will write to `is_snapshot` already.

    A NumPy array that `stays_on_host` serves calls on any kind of array, and is on a device only while that reads it.
    """

    def __init__(self, array: Array, is_snapshot: bool = False, stays_on_host: bool = False) -> None:
        super().__init__()
        self._kind, self._stays_on_host = kind_of(array), stays_on_host
        self._stores: MutableMapping[Any, Any] = WeakValueDictionary() if stays_on_host else {}
        self._kind.signature(array)  # refuses what operators would
        self._array = array if is_snapshot else self._kind.snapshot(array)
        self._kind.await_array(self._array)  # any stream may use it next
        self._signature = self._kind.signature(self._array)
        self._signature = (*self._signature[:3], ANYWHERE) if stays_on_host else self._signature
        kind = self._kind
        stream = kind.stream(self._array, kind.device(self._signature[3], None)) if kind.is_cuda else None
        self._shared = Shared({}, [] if stays_on_host else [self._array], stream)
        self._glance = (self._signature[1], Constant, self._signature[::2], self._signature[3])

    def _store_on(self, kind: Kind, like: Array, device: Device, stream: Stream) -> Any:
        """One for all its layouts."""
        if (store := self._stores.get((kind, device))) is not None:
            return store
        if self._stays_on_host and kind.is_on_device:
            if kind.is_capturing(stream):
                raise AutotuneError(CAPTURE_ADVICE)
            store = kind.scratch(self._array.nbytes, like, device)
            device.synchronize(stream)  # whose kernels may still use that memory
            device.upload(kind.handle(store), as_bytes(self._array))
        else:
            store = self._kind.constant_store(self._array, device, stream)
        self._stores[kind, device] = store
        return store

    def _as_input(self, kind: Kind, like: Array, device: Device, stream: Stream) -> Array:
        """For a kernel that expects an array that may change."""
        if not self._stays_on_host:
            self._shared.read_on(kind, device, stream)
            return self._array
        kept = self._layout(
            (kind, device), lambda: Shared({}, [self._store_on(kind, like, device, stream)], stream), False
        )
        kept.read_on(kind, device, stream)
        return Span(kind.handle(kept.stores[0]), 0, kept)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> Any:
        return self._array.dtype
