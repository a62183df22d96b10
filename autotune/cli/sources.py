"""From the command line's SOURCE arguments to tasks."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.language.task import OPERATORS, Task
from autotune.spec.errors import WorkloadError
from autotune.spec.text import numbered_lines


def read_tasks(sources: Iterable[str]) -> list[Task]:
    """The distinct ones, in order."""
    return list(dict.fromkeys(task for source in sources for task in _tasks_of(source)))


def _tasks_of(source: str) -> list[Task]:
    if not os.path.exists(source) and (":" in source or "=" in source or source.lower() in OPERATORS):
        return [Task.parse(source)]
    try:
        tasks = list(_tasks_in(Path(source)))
    except OSError as error:
        raise WorkloadError(f"cannot read the workload file {source}: {error.strerror}") from None
    if not tasks:
        raise WorkloadError(f"{source} holds no workload")
    return tasks


def _tasks_in(path: Path) -> Iterator[Task]:
    for number, line in numbered_lines(path):
        try:
            # Spreadsheets quote a cell that holds commas.
            if workload := line.partition("#")[0].strip("\"', \t\x1a"):
                yield Task.parse(workload)
        except WorkloadError as error:
            raise WorkloadError(f"{path}:{number}: {error}") from None
