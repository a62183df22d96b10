import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import AppliedLogs, AsJson, Imports, InputShapes, ModelDtype, Sources, TargetName
from autotune.cli.output import cell, print_rows
from autotune.spec.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.dispatch.choice import Choice


def export(
    sources: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    log: AppliedLogs = None,
    target: TargetName = None,
    device: Annotated[
        str | None, typer.Option(help="Part of the name of a model in the logs. A CUDA one need not be present.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="For the files and C functions of a single workload, or with --whole.")
    ] = None,
    imports: Imports = None,
    shapes: InputShapes = None,
    dtype: ModelDtype = None,
    as_json: AsJson = False,
    whole: Annotated[bool, typer.Option("--whole", help="One launcher for an ONNX model, and its weights.")] = False,
) -> None:
    """Write the chosen kernels as source, with what it takes to launch them."""
    from autotune.cli.sources import is_model, parse_shapes, read_tasks
    from autotune.dispatch.choice import choose_program
    from autotune.dispatch.scope import apply_best
    from autotune.jobs.export.bundle import bundle, check_name, name_of
    from autotune.jobs.export.device import device_for
    from autotune.jobs.export.whole import name_of_model, whole_bundle
    from autotune.jobs.files import Contents, check_replaceable, publish_all
    from autotune.networks.network import link_model
    from autotune.search.tune import DEFAULT_LOG

    if whole and (len(sources) != 1 or not is_model(sources[0])):
        raise AutotuneError("--whole takes one SOURCE, which is an ONNX model")
    tasks = read_tasks([], imports) if whole else read_tasks(sources, imports, shapes, dtype)
    logs = log or list(Path().glob(DEFAULT_LOG))
    if name is not None:
        check_name(name)
        if len(tasks) > 1:
            raise AutotuneError(f"--name goes with one workload, or with --whole, but there are {len(tasks)}")
    chosen = device_for(logs, target, device)
    print(f"Exporting for {chosen.name} ({chosen.kind}) to {output}", file=sys.stderr)
    rows = []
    files: dict[Path, Contents] = {}  # all are made before any is written

    def add(own_name: str, own: Mapping[str, Contents], choices: Iterable["Choice"]) -> None:
        files.update((output / file, contents) for file, contents in own.items())
        for choice in choices:
            schedule = ", ".join(dict.fromkeys(each for _, each, _ in choice.cover)) or choice.schedule
            about = {"name": own_name, "origin": choice.origin, "schedule": schedule, "workload": str(choice.task)}
            rows.append(about | {"files": [str(output / file) for file in own]})

    with apply_best(*logs) if logs else nullcontext():
        if whole:
            linked, own_name = (
                link_model(sources[0], chosen, parse_shapes(shapes), dtype),
                name or name_of_model(sources[0]),
            )
            add(own_name, whole_bundle(own_name, Path(sources[0]).name, linked, chosen), linked.choices.values())
        for task in tasks:
            choice, program = choose_program(task, chosen, chosen.kind)
            own_name = name or name_of(task)
            add(own_name, bundle(own_name, choice, program, chosen), [choice])
    for path in files:
        # A formatter may have broken the heading's line.
        check_replaceable(path, rb'Exported\W+by\W+autotune|"compile_options"', "an exported kernel")
    publish_all(files)
    print_rows(rows, {column: cell(column) for column in ("name", "origin", "schedule", "workload")}, as_json)
