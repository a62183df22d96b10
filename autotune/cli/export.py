import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import AsJson, Imports, InputShapes, ModelDtype, Sources, TargetName
from autotune.cli.output import cell, print_rows
from autotune.spec.errors import AutotuneError


def export(
    sources: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    log: Annotated[
        list[Path] | None, typer.Option(help="Logs to take configs from. Default: autotune.log, if present.")
    ] = None,
    target: TargetName = None,
    device: Annotated[
        str | None, typer.Option(help="Part of the name of a model in the logs. A CUDA one need not be present.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="For the files and C functions of a single workload.")] = None,
    imports: Imports = None,
    shapes: InputShapes = None,
    dtype: ModelDtype = None,
    as_json: AsJson = False,
) -> None:
    """Write the chosen kernels as source, with what it takes to launch them."""
    from autotune.cli.sources import read_tasks
    from autotune.jobs.export.bundle import bundle, check_name, name_of
    from autotune.jobs.export.device import device_for
    from autotune.jobs.files import publish
    from autotune.ops.dispatch import apply_best, choose
    from autotune.search.tune import DEFAULT_LOG

    tasks, logs = read_tasks(sources, imports, shapes, dtype), log or list(Path().glob(DEFAULT_LOG))
    if name is not None:
        check_name(name)
        if len(tasks) > 1:
            raise AutotuneError(f"--name goes with one workload, but there are {len(tasks)}")
    chosen = device_for(logs, target, device)
    print(f"Exporting for {chosen.name} ({chosen.kind}) to {output}", file=sys.stderr)
    rows = []
    texts: dict[str, str] = {}  # all are made before any is written
    with apply_best(*logs) if logs else nullcontext():
        for task in tasks:
            choice, candidate = choose(task, chosen, chosen.kind)
            own_name = name or name_of(task)
            texts |= (own := bundle(own_name, choice, candidate.plan))
            about = {"name": own_name, "origin": choice.origin, "schedule": choice.schedule, "workload": str(task)}
            rows.append(about | {"files": [str(output / file) for file in own]})
    for file, text in texts.items():
        publish(output / file, text)
    print_rows(rows, {column: cell(column) for column in ("name", "origin", "schedule", "workload")}, as_json)
