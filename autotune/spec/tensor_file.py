"""A safetensors file of byte strings, written and read one at a time.

Its last tensor holds the CRC-32 of the header and of each other tensor, which the format itself has no place for.
"""

import os
import threading
import weakref
import zlib
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from autotune.spec.drafts import replacing
from autotune.spec.errors import AutotuneError, attempt, why_unreadable

_CHECKSUMS, _METADATA = "checksums", "__metadata__"
_LONGEST_HEADER = 100_000_000  # the format's own limit
_Offset = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[_Offset, _Offset]


def write_tensors(path: Path, metadata: Mapping[str, str], sizes: Mapping[str, int], contents: Iterable[Any]) -> None:
    """`contents` gives the bytes of each name in `sizes`, in their order."""
    sizes = {**sizes, _CHECKSUMS: 4 * (1 + len(sizes))}
    places = zip(sizes.items(), pairwise(accumulate(sizes.values(), initial=0)), strict=True)
    text = msgspec.json.encode({_METADATA: metadata} | {name: _Entry("U8", [n], ends) for (name, n), ends in places})
    text += b" " * (-len(text) % 8)
    with attempt(f"write {path}"), replacing(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        checksums = [zlib.crc32(text)]
        for data in contents:
            file.write(data)
            checksums.append(zlib.crc32(data))
        file.write(np.array(checksums, "<u4").tobytes())
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the name on an empty file


class TensorFile:
    """It stays open, so the path may be deleted or replaced. `check` comes after `metadata` and before any `read`."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with attempt(f"read {path}"):
            self._file = path.open("rb")
            weakref.finalize(self, self._file.close)
            self._size, start = os.fstat(self._file.fileno()).st_size, self._file.read(64)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or length > _LONGEST_HEADER:
            raise AutotuneError(f"{path} is not a safetensors file: {why_unreadable(start)}")
        self._start, self._header = 8 + length, self._bytes(8, 8 + length).tobytes()
        try:
            entries = msgspec.json.decode(self._header, type=dict[str, Any])
            self.metadata = msgspec.convert(entries.pop(_METADATA, {}), dict[str, str])
            self._entries = msgspec.convert(entries, dict[str, _Entry])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.damaged(f"its header cannot be read ({error})") from None
        self._checksums: dict[str, int] = {}

    def damaged(self, how: str) -> AutotuneError:
        return AutotuneError(f"{self._path} is damaged or was altered: {how}. Copy or save it again")

    def check(self) -> None:
        """Its length and its header."""
        if _CHECKSUMS not in self._entries:
            raise self.damaged("it has no checksums")
        stored = self._tensor(_CHECKSUMS).tobytes()
        if len(stored) != 4 * len(self._entries) or stored[:4] != zlib.crc32(self._header).to_bytes(4, "little"):
            raise self.damaged("its header does not match its checksum")
        if excess := self._size - self._start - self._entries[_CHECKSUMS].data_offsets[1]:
            raise self.damaged(f"{excess:,} bytes follow its end")
        self._checksums = dict(zip(self._entries, np.frombuffer(stored, "<u4")[1:].tolist(), strict=False))

    def read(self, name: str) -> NDArray[np.uint8]:
        if name not in self._checksums:
            raise self.damaged(f"it has no tensor {name!r}")
        data = self._tensor(name)
        if zlib.crc32(data.data) != self._checksums[name]:
            raise self.damaged(f"{name!r} does not match its checksum")
        return data

    def _tensor(self, name: str) -> NDArray[np.uint8]:
        start, end = self._entries[name].data_offsets
        return self._bytes(self._start + min(start, end), self._start + end)

    def _bytes(self, start: int, end: int) -> NDArray[np.uint8]:
        with attempt(f"read {self._path}"), self._lock:
            if end <= (size := self._file.seek(0, os.SEEK_END)):
                self._file.seek(start)
                if self._file.readinto((data := np.empty(end - start, np.uint8)).data) == end - start:
                    return data
        raise AutotuneError(f"{self._path} is cut short: it has {size:,} bytes, and its header says at least {end:,}")
