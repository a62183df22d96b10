"""Prints results: as a table for people, or as JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.spec.terminal import printable

Row = Mapping[str, Any]
Columns = Mapping[str, Callable[[Row], str]]


def cell(key: str, show: Callable[[Any], str] = str) -> Callable[[Row], str]:
    return lambda row: "-" if row[key] is None else show(row[key])


def sizes_cell(key: str) -> Callable[[Row], str]:
    """For a key that only the rows of a range have."""
    from autotune.operators.task import spell_point

    return lambda row: spell_point(row.get(key, {})) or "-"


def print_rows(rows: Sequence[Row], columns: Columns, as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    names = sorted(columns, key=lambda name: name == "workload")  # last, since a model's run to hundreds of characters
    table = [names, *([printable(columns[name](row)).replace("\n", " ") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:  # never wrapped or cut: a workload in it can be copied into a command
        print("  ".join(map(str.ljust, line, widths)).rstrip())
