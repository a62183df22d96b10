from contextlib import suppress
from typing import Any

from autotune.cli.options import AsJson
from autotune.cli.output import cell, print_rows
from autotune.spec.errors import DeviceError


def devices(as_json: AsJson = False) -> None:
    """List the targets, and say why a missing one is missing."""
    from autotune.runtime import targets

    default = None
    with suppress(DeviceError):
        default = targets.resolve(None)
    rows: list[dict[str, Any]] = []

    def add_missing(name: str, error: DeviceError) -> None:
        rows.append({"target": name, "device": None, "compute_units": None, "available": False, "note": str(error)})

    for kind in targets.KINDS:
        try:
            found = targets.targets_of(kind)
        except DeviceError as error:
            add_missing(kind, error)
            continue
        for target in found:
            try:
                info = targets.describe(target)
            except DeviceError as error:
                add_missing(str(target), error)
                continue
            note = info.driver + ("; the default" if target == default else "")
            rows.append(
                {
                    "target": str(target),
                    "device": info.name,
                    "compute_units": info.compute_units,
                    "available": True,
                    "note": note,
                }
            )
    print_rows(
        rows, {name.replace("_", " "): cell(name) for name in ("target", "device", "compute_units", "note")}, as_json
    )
