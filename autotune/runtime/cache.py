"""Compiled kernels on disk, within a size limit. A cache that cannot be used only costs time."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from autotune.spec.errors import AutotuneError

_SHARDS = 16  # each is trimmed by itself, so a write never lists the whole cache
_DEFAULT_MEGABYTES = 256


def cache_folder() -> Path:
    return Path(os.environ.get("AUTOTUNE_CACHE_DIR") or platformdirs.user_cache_dir("autotune"))


def limit_bytes() -> int:
    text = os.environ.get("AUTOTUNE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise AutotuneError(f"AUTOTUNE_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def cached(compiler: str, source: str, compile: Callable[[], bytes]) -> bytes:
    """`compiler` names everything but the source that the binary depends on."""
    key = hashlib.sha256(f"{compiler}\0{source}".encode()).hexdigest()
    path = cache_folder() / "kernels" / key[0] / key
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            with suppress(OSError):
                os.utime(path)
            return stored[32:]
    binary = compile()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        os.replace(file.name, path)
    with suppress(OSError):
        _trim(path.parent, limit_bytes() // _SHARDS)
    return binary


def _trim(shard: Path, room: int) -> None:
    """Keeps the most recently used files that fit."""
    files = [(entry.stat(), entry.path) for entry in os.scandir(shard)]
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        room -= status.st_size
        if room < 0:
            os.unlink(path)
