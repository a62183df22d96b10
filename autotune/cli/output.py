"""Prints results: as a table for people, or as JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
Columns = Mapping[str, Callable[[Row], str]]


def cell(key: str, show: Callable[[Any], str] = str) -> Callable[[Row], str]:
    return lambda row: "-" if row[key] is None else show(row[key])


def print_rows(rows: Sequence[Row], columns: Columns, as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(show(row)) for show in columns.values()))
    # Never wrapped or cut: a workload in the table can be copied into a command.
    console = Console(width=10_000)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())  # its padding would wrap in a narrow terminal
