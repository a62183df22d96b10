import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Imports, Logs
from autotune.spec.errors import AutotuneError, require_extra


def report(
    logs: Logs,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page to write.")],
    imports: Imports = None,
    nights: Annotated[int, typer.Option(min=1, help="Of a nightly history, show each job's latest so many.")] = 400,
    all_trials: Annotated[
        bool, typer.Option("--all-trials", help="Read every trial of a long nightly history, however long it takes.")
    ] = False,
) -> None:
    """Write one self-contained page of results."""
    if output.suffix.lower() not in (".html", ".htm"):  # a mixed-up argument must not cost someone their log
        raise AutotuneError(f"the page's name must end in .html, and {output} does not")
    require_extra("report", "jinja2", "matplotlib")

    from autotune.cli.sources import read_tasks
    from autotune.jobs.files import check_replaceable, publish
    from autotune.jobs.report.page import render

    check_replaceable(output, b"<title>Tuning report", "a tuning report")
    read_tasks([], imports)
    publish(output, render(logs, nights, all_trials))
    print(f"Wrote {output}", file=sys.stderr)
