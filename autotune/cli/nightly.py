from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.cli.options import AsJson
from autotune.spec.durations import parse_seconds
from autotune.spec.errors import AutotuneError, suggestion


def nightly(
    jobs_file: Annotated[Path, typer.Argument(metavar="JOBS.toml")],
    job: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this job. Repeatable.")] = None,
    new_trials: Annotated[int | None, typer.Option(min=0, help="In place of each job's own. 0 only checks.")] = None,
    time_budget: Annotated[str | None, typer.Option(help="For each job, in place of its own.")] = None,
    no_vendor: Annotated[bool, typer.Option("--no-vendor", help="Do not time the vendor libraries.")] = False,
    accept_slower: Annotated[
        bool, typer.Option("--accept-slower", help="Publish the present time of any best that has become slower.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Tune unattended, and keep a hub of best records up to date."""
    from autotune.cli.sources import read_tasks
    from autotune.jobs.nightly.jobs_file import read_jobs
    from autotune.jobs.nightly.night import run_night

    file = read_jobs(jobs_file)
    known = {each.name.lower(): each for each in file.jobs}
    names = list(dict.fromkeys(name.strip().lower() for name in job or known))
    if unknown := [name for name in names if name not in known]:
        raise AutotuneError(f"{jobs_file} has no job {unknown[0]!r}: {suggestion(unknown[0], known)}")
    changes: dict[str, Any] = {"vendor": False} if no_vendor else {}
    if new_trials is not None:
        changes["new_trials"] = new_trials
    if time_budget is not None:
        changes["time_budget"] = parse_seconds("time budget", time_budget)
    night = run_night(file, [replace(known[name], **changes) for name in names], read_tasks, accept_slower)
    print(night.as_json() if as_json else night.as_markdown(), end="")
    raise typer.Exit(130 if not night.is_finished else int(any(each.needs_attention for each in night.jobs)))
