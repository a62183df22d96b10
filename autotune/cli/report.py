import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Imports
from autotune.spec.errors import AutotuneError, missing_extra


def report(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Log files, or folders of them.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page to write.")],
    imports: Imports = None,
) -> None:
    """Write one self-contained page of results."""
    if output.suffix.lower() not in (".html", ".htm"):  # a mixed-up argument must not cost someone their log
        raise AutotuneError(f"the page's name must end in .html, and {output} does not")
    for library in ("jinja2", "matplotlib"):
        if not find_spec(library):
            raise missing_extra(library, "report")

    from autotune.cli.sources import read_tasks
    from autotune.jobs.files import publish
    from autotune.jobs.report.page import render

    read_tasks([], imports)
    publish(output, render(logs))
    print(f"Wrote {output}", file=sys.stderr)
