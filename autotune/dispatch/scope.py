"""The logs in force, and who is collecting tasks."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache

from autotune.logs.best import LogIndex
from autotune.logs.files import PathLike, read_logs
from autotune.operators.task import Task
from autotune.runtime.targets import Target
from autotune.spec.errors import LogError
from autotune.spec.program import Program


@dataclass(frozen=True, eq=False)
class Scope:
    """Applied logs, the innermost first."""

    logs: tuple[LogIndex, ...] = ()
    strict: bool = False
    collectors: tuple["Collected", ...] = ()
    is_whole: bool = False  # the process's own logs do not follow
    file: str | None = None  # the innermost log that is no folder


_context = ContextVar("autotune_logs", default=Scope())  # noqa: B039 - it is immutable
_process = Scope()
Scopes = tuple[Scope, Scope]


def scopes() -> Scopes:
    """Those in force. They are compared by identity, so a cache keyed on them follows any change."""
    return _context.get(), _process


def log_option() -> list[str]:
    """For a tuning command whose results the logs in force would have."""
    file = next(filter(None, (scope.file for scope in scopes())), None)
    return [f"--log={file}"] if file else []


def _paths(logs: tuple[PathLike, ...]) -> list[PathLike]:
    return [path for log in logs for path in (log if isinstance(log, list | tuple) else [log])]


def _index(logs: tuple[PathLike, ...]) -> LogIndex:
    return LogIndex(read_logs(_paths(logs)))


def _file(logs: tuple[PathLike, ...]) -> str | None:
    return next((os.fspath(path) for path in _paths(logs) if os.path.isfile(path)), None)


@contextmanager
def apply_best(*logs: PathLike, strict: bool = False) -> Iterator[None]:
    """Within the block, in this thread or async task, operators use the best records of these files or folders.

    With `strict`, a workload that no log has for the device raises `NotTunedError`.
    """
    if not logs:
        raise LogError("apply_best needs at least one log")
    outer = _context.get()
    applied, file = (_index(logs), *outer.logs), _file(logs) or outer.file
    with _entered(replace(outer, logs=applied, strict=strict or outer.strict, file=file)):
        yield


# Of one network. Given a target, each task's finalists and whether time is up, it says which are faster in their place.
Finals = Callable[[Target, Mapping[Task, Sequence[Program]], Callable[[], bool]], Mapping[Task, int]]
Rivals = Callable[[], Counter[Task]]  # likewise: the tasks on both sides of each of its joins


class TaskCounts(Counter[Task]):
    """With what `tune` needs of the networks that they come from. A copy has only the counts."""

    finals: tuple[Finals, ...] = ()
    rivals: tuple[Rivals, ...] = ()

    def add_network(self, finals: tuple[Finals, ...], rivals: tuple[Rivals, ...]) -> None:
        self.finals, self.rivals = (*dict.fromkeys(self.finals + finals),), (*dict.fromkeys(self.rivals + rivals),)


class Collected(list[Task]):
    """Distinct tasks, in the order of their first call. `tune` weighs them by their `counts`."""

    def __init__(self, calls: Iterable[Task] = (), takes_ranges: bool = False) -> None:
        self.counts, self.takes_ranges = TaskCounts(calls), takes_ranges
        super().__init__(self.counts)


@contextmanager
def collect(ranges: bool = False) -> Iterator[Collected]:
    """Gathers the tasks that this thread or async task runs within the block. Untuned ones give no warning.

    With `ranges`, a layer that `torch.compile` gave symbolic sizes counts as its range, and not as each size.
    """
    outer, tasks = _context.get(), Collected(takes_ranges=ranges)
    with _entered(replace(outer, collectors=(*outer.collectors, tasks))):
        yield tasks


def note_call(fixed: Task, whole: Task | None = None) -> None:
    for tasks in _context.get().collectors:
        task = whole if whole and tasks.takes_ranges else fixed
        if task not in tasks.counts:
            tasks.append(task)
        tasks.counts[task] += 1


def note_network(finals: tuple[Finals, ...], rivals: tuple[Rivals, ...]) -> None:
    for tasks in _context.get().collectors:
        tasks.counts.add_network(finals, rivals)


@contextmanager
def _entered(scope: Scope) -> Iterator[None]:
    token = _context.set(scope)
    try:
        yield
    finally:
        _context.reset(token)


@contextmanager
def with_logs_of(earlier: Scopes) -> Iterator[None]:
    """For what was bound to the logs of another time, and still has kernels to choose."""
    context, process = earlier
    logs, file = (*context.logs, *process.logs), context.file or process.file
    with _entered(Scope(logs, context.strict, _context.get().collectors, is_whole=True, file=file)):
        yield


def use_logs(*logs: PathLike) -> None:
    """Applies logs to the whole process, in place of those from any earlier call."""
    global _process
    _process = Scope((_index(logs),), file=_file(logs))


@lru_cache(maxsize=1)
def _environment_logs(setting: str) -> LogIndex:
    return _index(tuple(filter(None, setting.split(os.pathsep))))


def logs_for_calls() -> tuple[LogIndex, ...]:
    return *_applied(), _environment_logs(os.environ.get("AUTOTUNE_LOGS", ""))


def logs_in_force() -> tuple[LogIndex, ...]:
    """For a tuner. Those of the environment are read apart, so that a later call still finds what it adds to them."""
    with suppress(LogError):  # it may be about to write them
        return *_applied(), _environment_logs.__wrapped__(os.environ.get("AUTOTUNE_LOGS", ""))
    return _applied()


def _applied() -> tuple[LogIndex, ...]:
    context, process = scopes()
    return context.logs if context.is_whole else context.logs + process.logs
