from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import options
from autotune.cli.output import cell, print_rows, sizes_cell
from autotune.spec.durations import format_seconds
from autotune.spec.errors import AutotuneError


def tune(
    sources: options.Sources,
    target: options.TargetName = None,
    trials: Annotated[int, typer.Option(help="For each workload, counting those already in the log.")] = 96,
    time_budget: Annotated[str | None, typer.Option(help="For the whole run, as in 90s, 10m or 1h30m.")] = None,
    log: Annotated[Path, typer.Option(help="The log to append to and resume from.")] = Path("autotune.log"),
    seed: Annotated[int, typer.Option(help="For the search and the test inputs.")] = 0,
    schedule: Annotated[
        list[str] | None, typer.Option(help="Only this schedule, template or core. Repeatable.")
    ] = None,
    knob: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Hold a knob fixed. Repeatable.")] = None,
    tuner: Annotated[str, typer.Option(help="xgb, random or grid.")] = "xgb",
    early_stopping: Annotated[
        int | None, typer.Option(help="End a workload after this many trials with no gain.")
    ] = None,
    timeout: Annotated[str, typer.Option(help="Seconds for one trial.")] = "10",
    warm_start: Annotated[
        list[Path] | None, typer.Option(help="A log for the cost model to learn from. Repeatable.")
    ] = None,
    imports: options.Imports = None,
    shapes: options.InputShapes = None,
    dtype: options.ModelDtype = None,
    rpc: options.Servers = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, or 'local' for all devices here.")
    ] = None,
    device: options.DeviceName = None,
    device_wait: Annotated[str, typer.Option(help="How long to wait when no remote device is there.")] = "60",
    tls_ca: options.TlsAuthority = None,
    insecure: options.Insecure = False,
    as_json: options.AsJson = False,
) -> None:
    """Search for the fastest kernels, and log every trial."""
    from autotune.cli.sources import read_tasks
    from autotune.search import tune as search

    failure = None
    try:
        results = search.tune(
            read_tasks(sources, imports, shapes, dtype),
            target,
            trials,
            log,
            seed,
            time_budget=time_budget,
            tuner=tuner,
            schedule=schedule,
            knobs=dict(map(_parse_knob, knob or ())),
            early_stopping=early_stopping,
            timeout=timeout,
            warm_start=warm_start or (),
            rpc=rpc,
            cluster=cluster,
            device=device,
            device_wait=device_wait,
            tls_ca=tls_ca,
            insecure=insecure,
        )
    except search.PartlyTunedError as error:
        results, failure = error.results, error
    rows = [
        {
            "workload": str(result.task),
            **({"up_to": result.task.point} if result.task.point else {}),
            "schedule": result.schedule or None,
            "knobs": result.knobs,
            "seconds": None if result.error else result.seconds,
            "gflops": None if result.error else result.task.timed.definition.flops / result.seconds / 1e9 or None,
            "gain": result.default_seconds and result.default_seconds / result.seconds,
            "trials": result.trials if result.cover or not whole.cover else None,  # a range's, in its last row
            "error": result.error,
        }
        for whole in results
        for result in (*whole.cover[:-1], replace(whole, task=whole.cover[-1].task) if whole.cover else whole)
    ]
    columns = {
        "time": cell("seconds", format_seconds),
        "GFLOP/s": cell("gflops", "{:,.1f}".format),
        "over default": cell("gain", "{:.2f}x".format),
        **{name: cell(name) for name in ("trials", "schedule", "workload")},
    }
    if any(result.cover for result in results):
        columns["up to"] = sizes_cell("up_to")
    print_rows(rows, columns, as_json)
    if failure:
        raise failure


def _parse_knob(setting: str) -> tuple[str, int | str | bool]:
    from autotune.schedule.knobs import parse_value

    name, equals, text = "".join(setting.lower().split()).partition("=")
    if not equals:
        raise AutotuneError(f"--knob takes NAME=VALUE, not {setting!r}")
    return name, parse_value(text)
