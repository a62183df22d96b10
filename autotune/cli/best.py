import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import AsJson
from autotune.cli.output import cell, print_rows
from autotune.spec.durations import format_seconds


def best(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Log files, or folders of them.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the records as a compact log.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the best record for each workload and device."""
    from autotune.logs.compact import best_records, compact
    from autotune.logs.files import read_logs

    if output:
        print(f"Wrote {compact(logs, output)} records to {output}", file=sys.stderr)
        if not as_json:
            return
    with best_records(read_logs([output] if output else logs)) as winners:
        records = list(winners)
    rows = [
        {
            "workload": record.input.workload,
            "kind": record.input.target.kind,
            "device": record.input.target.device,
            "schedule": record.config.schedule,
            "knobs": record.config.knobs,
            "seconds": record.seconds,
            "confirmed": record.result.confirmed,
        }
        for record in records
    ]
    columns = {
        "time": cell("seconds", format_seconds),
        **{name: cell(name) for name in ("kind", "device", "schedule", "workload")},
    }
    print_rows(rows, columns, as_json)
