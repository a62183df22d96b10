"""The best record of a task that still builds."""

import warnings
from contextlib import suppress

from autotune.codegen.kernels.source import source_digest
from autotune.codegen.profile import Illegal
from autotune.logs.best import LogIndex, ranked
from autotune.logs.files import Entry
from autotune.logs.record import Config, Record
from autotune.schedule.space import Candidate, Space
from autotune.spec.errors import AutotuneWarning

_MOST_RECORD_WARNINGS = 5
_CHECKED_RECORDS = 128  # beyond the one that is used, so that stale ones are reported


def unedited(space: Space, entries: list[Entry]) -> list[Entry]:
    """Less the records of hand-written kernels that have changed since. Older records name no text to compare."""
    digests = {}
    for key, record in {e.record.config.key: e.record for e in entries if e.record.config.source}.items():
        with suppress(Illegal):
            digests[key] = source_digest(restored(space, record).plan.stages)
    if not digests:
        return entries

    def is_stale(config: Config) -> bool:
        return config.source not in ("", digests.get(config.key, config.source))

    edited = {entry.record.config.schedule for entry in entries if is_stale(entry.record.config)}
    configs = ((entry, entry.record.config) for entry in entries)
    return [entry for entry, own in configs if (not is_stale(own) if own.source else own.schedule not in edited)]


def from_logs(space: Space, logs: tuple[LogIndex, ...], most_warnings: int = _MOST_RECORD_WARNINGS) -> Candidate | None:
    for log in logs:
        best, skipped = None, 0
        entries = unedited(space, logged := log.entries(space.task, space.device))
        if most_warnings and len(entries) < len(logged):
            left = {entry.record.config.schedule for entry in entries}
            for name, entry in {each.record.config.schedule: each for each in logged}.items():
                if name not in left:
                    message = f"{entry.place}: skipped: {name} has been edited since it was tuned"
                    warnings.warn(message, AutotuneWarning, stacklevel=2)
        for position, entry in enumerate(ranked(entries)):
            if best and position >= _CHECKED_RECORDS:
                break
            try:
                candidate = restored(space, entry.record)
                best = best or candidate
            except Illegal as reason:
                if (skipped := skipped + 1) <= most_warnings:
                    warnings.warn(f"{entry.place}: skipped: {reason}", AutotuneWarning, stacklevel=2)
        if best:
            return best
    return None


def restored(space: Space, record: Record) -> Candidate:
    try:
        return space.restore(record.config.schedule, record.config.knobs)
    except Illegal:
        tidy = record.config.tidied()  # only now: a user's template may mean "TILE" or "8" as written
        return space.restore(tidy.schedule, tidy.knobs)
