"""Arguments that several commands share."""

from typing import Annotated

import typer

Sources = Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Workload strings, or files of them.")]
TargetName = Annotated[
    str | None,
    typer.Option(
        "--target", help="cuda, cuda:1, opencl, opencl:cpu, opencl:gpu or opencl:1. Default: the best present."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
