import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import AsJson
from autotune.cli.output import cell, print_rows
from autotune.spec.durations import format_seconds
from autotune.spec.errors import LogError


def best(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Log files, or folders of them.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the records as a compact log.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the best record for each workload and device."""
    from autotune.logs.best import LogIndex
    from autotune.logs.files import check_is_log, read_logs, write_log

    skipped: set[Path] = set()
    records = [entry.record for entry in LogIndex(read_logs(logs, skipped)).best()]
    if output:
        check_is_log(output)
        if output.exists() and any(output.samefile(path) for path in skipped):
            raise LogError(f"{output} has lines that could not be read, and would lose them: name another output")
        write_log(output, records)
        print(f"Wrote {len(records)} records to {output}", file=sys.stderr)
        if not as_json:
            return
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
