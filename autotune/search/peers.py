"""What a tuner knows of the others on its log: the records that they add, and the trials that they have begun."""

import fcntl
import hashlib
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from autotune.logs.files import Entry
from autotune.logs.lines import parse_line
from autotune.logs.record import Record
from autotune.runtime.cache import cache_folder


class Peers:
    def __init__(self, log: Path) -> None:
        self._log, self._name, status = log, str(log.resolve()), log.stat()
        self._inode, self._read = status.st_ino, status.st_size
        self._claims: dict[str, ExitStack] = {}

    def news(self) -> list[Entry]:
        """The records that the log has gained since the last call, one's own too."""
        lines: list[bytes] = []
        with suppress(OSError), self._log.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_ino != self._inode or status.st_size < self._read:  # compacted
                self._inode, self._read = status.st_ino, 0
            file.seek(self._read)
            *lines, unfinished = file.read(status.st_size - self._read).split(b"\n")
            self._read = file.tell() - len(unfinished)
        outcomes = (outcome for line in lines for outcome in parse_line(line.decode(errors="replace")))
        return [Entry(outcome, self._log, 0) for outcome in outcomes if isinstance(outcome, Record)]

    def claim(self, trial: str) -> bool:
        """False if another tuner holds it. The system frees a lock when its holder dies, so none is ever stale."""
        self.release(trial)  # one's own, of a trial that was lost
        path = cache_folder() / "claims" / hashlib.sha256(ascii((self._name, trial)).encode()).hexdigest()
        with ExitStack() as held, suppress(OSError):  # a cache that cannot be used only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                fcntl.flock(held.enter_context(path.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            held.callback(path.unlink)
            self._claims[trial] = held.pop_all()
        return True

    def release(self, trial: str) -> None:
        with suppress(KeyError, OSError):
            self._claims.pop(trial).close()

    def close(self) -> None:
        for trial in list(self._claims):
            self.release(trial)
