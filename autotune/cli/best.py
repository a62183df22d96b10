import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import AsJson, Logs
from autotune.cli.output import cell, print_rows, sizes_cell
from autotune.spec.durations import format_seconds


def best(
    logs: Logs,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the records as a compact log.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the best record for each workload and device, and where each config of a range hands over."""
    from autotune.dispatch.points import handovers
    from autotune.logs.compact import best_records, compact
    from autotune.logs.files import read_logs
    from autotune.logs.record import Record

    if output:
        print(f"Wrote {compact(logs, output)} records to {output}", file=sys.stderr)
        if not as_json:
            return
    covers: dict[object, list[Record]] = defaultdict(list)
    with best_records(read_logs([output] if output else logs)) as winners:
        for record in winners:
            covers[record.input.workload, record.input.definition, record.input.target.model].append(record)
    rows = [
        {
            "workload": record.input.workload,
            **({"up_to": record.input.at} if record.input.at else {}),
            "kind": record.input.target.kind,
            "device": record.input.target.device,
            "schedule": record.config.schedule,
            "knobs": record.config.knobs,
            "seconds": record.seconds,
            "confirmed": record.result.confirmed,
        }
        for own in covers.values()
        for record in handovers(own, lambda each: each.input.at, lambda each: each.config.key)
    ]
    columns = {
        "time": cell("seconds", format_seconds),
        **{name: cell(name) for name in ("kind", "device", "schedule", "workload")},
    }
    if any("up_to" in row for row in rows):
        columns["up to"] = sizes_cell("up_to")
    print_rows(rows, columns, as_json)
