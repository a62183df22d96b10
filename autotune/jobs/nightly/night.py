"""Runs the jobs of a file, one after another."""

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from filelock import FileLock, Timeout

from autotune.jobs.files import publish
from autotune.jobs.nightly import archive
from autotune.jobs.nightly.job import CountTasks, run_job
from autotune.jobs.nightly.jobs_file import Job, JobsFile
from autotune.jobs.nightly.outcomes import JobOutcome
from autotune.jobs.nightly.summary import Night
from autotune.search.interrupts import interrupted_by_sigterm
from autotune.spec.errors import AutotuneError
from autotune.spec.version import VERSION


def run_night(file: JobsFile, jobs: Sequence[Job], count_tasks: CountTasks, accepts_slower: bool = False) -> Night:
    now, outcomes = datetime.now(UTC), [JobOutcome(job.name) for job in jobs]
    night = Night(now.isoformat(timespec="seconds"), outcomes, False, VERSION, f"{now:%Y%m%dT%H%M%S.%fZ}")

    def save() -> None:
        publish(file.results / "nightly.json", night.as_json())
        publish(file.results / "nightly.md", night.as_markdown())
        archive.keep(file.history, night)

    with _alone(file), interrupted_by_sigterm():
        try:
            archive.rescue(file.history, file.results / "nightly.json")
            for job, outcome in zip(jobs, night.jobs, strict=True):
                outcome.status = "interrupted"
                save()  # what a killed run leaves, in place of last night's results
                _attempt(job, file, count_tasks, outcome, accepts_slower)
            night.is_finished = True
        except KeyboardInterrupt:
            pass
        save()
    return night


def _attempt(job: Job, file: JobsFile, count_tasks: CountTasks, outcome: JobOutcome, accepts_slower: bool) -> None:
    start = time.monotonic()
    try:
        run_job(job, file, count_tasks, outcome, accepts_slower)
        outcome.status = "done"
    except (Exception, SystemExit) as error:  # a job runs its user's Python
        is_expected = isinstance(error, AutotuneError)
        outcome.status, outcome.note = "failed", str(error) if is_expected else f"{type(error).__name__}: {error}"
        print(f"error: {job.name}: {outcome.note if is_expected else traceback.format_exc()}", file=sys.stderr)
    finally:
        outcome.seconds = round(time.monotonic() - start, 1)


@contextmanager
def _alone(file: JobsFile) -> Iterator[None]:
    """The system frees the lock when its holder dies, so none is ever stale."""
    path = file.history / "nightly.lock"
    with ExitStack() as held:
        try:
            for folder in (file.logs, file.history):
                folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path, timeout=0))
        except Timeout:
            raise AutotuneError(f"another nightly run is still going: it holds {path}") from None
        except OSError as error:
            raise AutotuneError(f"cannot write {error.filename}: {error.strerror}") from None
        yield
