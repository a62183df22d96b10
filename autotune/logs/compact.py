"""The best records of logs of any size, in one pass.

A late revocation can make any earlier record the best, so none may be dropped. Records therefore wait in a temporary
file, and only a few numbers of each stay in memory. Those tell which few of them `best.ranked` has to see.
"""

import itertools
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from autotune.logs.best import best_of
from autotune.logs.files import Entry, PathLike, check_is_log, locked, log_files, read_logs, write_log
from autotune.logs.record import Record
from autotune.spec.errors import LogError, attempt

_CONFIRMED, _TRIAL, _REVOCATION = range(3)
_FIELDS = {"group": "q", "config": "q", "time": "d", "seconds": "d", "start": "q", "size": "I", "kind": "B"}
_ROW = struct.Struct(f"={''.join(_FIELDS.values())}")
_KEPT_IN_MEMORY, _BATCH = 8 << 20, 1 << 16  # bytes

_Positions = NDArray[np.intp]


def compact(logs: Sequence[PathLike], output: Path) -> int:
    """Writes the best records, and says how many. Where `output` is one of the logs, its tuners wait meanwhile."""
    output = output.expanduser()
    if output.exists() and not output.is_file():
        raise LogError(f"cannot write the log {output}: it is not a plain file")
    check_is_log(output)
    is_in_place = output.exists() and any(map(output.samefile, log_files(logs)))
    damaged: set[Path] = set()
    with (
        attempt(f"write the log {output}", LogError),
        locked(output) if is_in_place else nullcontext(),
        best_records(read_logs(logs, damaged)) as records,
    ):
        if is_in_place and any(map(output.samefile, damaged)):
            raise LogError(f"{output} has lines that could not be read, and would lose them: name another output")
        first = list(itertools.islice(records, 1))
        if damaged and not first:
            raise LogError(f"no record could be read, so {output} is not written")
        return write_log(output, itertools.chain(first, records))


@contextmanager
def best_records(entries: Iterable[Entry]) -> Iterator[Iterator[Record]]:
    """For each workload and device model, in the order that they first appear. Entering reads all the entries."""
    decode = msgspec.msgpack.Decoder(Record).decode
    with tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY) as store:
        with attempt(f"write a temporary file in {tempfile.gettempdir()}", LogError):
            rows = _stored(entries, store)

        def fetch(position: int) -> Record:
            store.seek(rows["start"][position])
            return decode(store.read(rows["size"][position]))

        yield filter(None, (_best(list(map(fetch, group))) for group in _contenders(rows)))


def _best(records: list[Record]) -> Record | None:
    nowhere = Path()
    best = best_of(Entry(record, nowhere, 0) for record in records)
    if best and best.result.confirmed and sum(record.result.confirmed for record in records) > 1:
        best.result.round = best.result.round or int(best.result.time * 1e6)  # alone, it must still show that it won
    return best


def _stored(entries: Iterable[Entry], store: IO[bytes]) -> NDArray[Any]:
    """Groups and configs are told apart by 64-bit hashes of their text."""
    rows, pending, written = bytearray(), bytearray(), 0
    encode, encode_key = msgspec.msgpack.Encoder().encode_into, msgspec.msgpack.Encoder(order="deterministic").encode
    target, model = None, 0
    for record, _, _ in entries:
        given, result, start = record.input, record.result, len(pending)
        if result.status == "ok":
            kind, seconds = _CONFIRMED if result.confirmed else _TRIAL, record.seconds
        elif record.revokes:
            kind, seconds = _REVOCATION, 0
        else:
            continue
        encode(record, pending, -1)
        if given.target != target:
            target, model = given.target, hash(given.target.model)
        group = hash((given.workload, given.definition, model, (given.at and given.point) or None))
        config = hash(encode_key(record.config)) ^ group
        rows += _ROW.pack(group, config, result.time, seconds, written + start, len(pending) - start, kind)
        if start > _BATCH:
            written += store.write(pending)
            pending.clear()
    store.write(pending)
    store.flush()
    return np.frombuffer(rows, np.dtype(list(_FIELDS.items())))


def _contenders(rows: NDArray[Any]) -> Iterator[_Positions]:
    """For each group, its records but for the trials that neither could win nor part two comparisons."""
    kinds, groups = rows["kind"], rows["group"]
    is_kept = kinds != _TRIAL
    is_kept[_fastest_trials(rows)] = True
    order = np.lexsort((rows["time"], groups))
    order = order[kinds[order] != _REVOCATION]
    is_kept[order[:-1][kinds[order[1:]] == _CONFIRMED]] = True
    kept = np.flatnonzero(is_kept)
    all_groups, appearances = np.unique(groups, return_index=True)
    places = appearances[np.searchsorted(all_groups, groups[kept])]
    kept, ends = kept[np.argsort(places, kind="stable")], np.cumsum(np.unique(places, return_counts=True)[1])
    return (kept[start:end] for start, end in itertools.pairwise(itertools.chain([0], ends)))


def _fastest_trials(rows: NDArray[Any]) -> _Positions:
    """Of each group, among those that no revocation of their config follows."""
    order = np.lexsort((rows["time"], rows["config"]))
    kinds = rows["kind"][order]
    revoked = _has_at_or_after(rows["config"][order], np.flatnonzero(kinds == _REVOCATION))
    trials = np.sort(order[~revoked & (kinds == _TRIAL)])
    trials = trials[np.lexsort([rows[name][trials] for name in ("time", "seconds", "group")])]
    return trials[np.unique(rows["group"][trials], return_index=True)[1]]


def _has_at_or_after(configs: NDArray[np.int64], marked: _Positions) -> NDArray[np.bool_]:
    """For each of the sorted `configs`, whether the next marked position holds the same config."""
    found = np.zeros(len(configs), bool)
    if len(marked):
        reach = marked[-1] + 1
        found[:reach] = configs[:reach] == np.repeat(configs[marked], np.diff(marked, prepend=-1))
    return found
