"""Every night's results, one file each in the history. They end in .json, which no reader of logs opens in a folder."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec

from autotune.jobs.files import publish
from autotune.jobs.nightly.summary import Night
from autotune.spec.errors import AutotuneError, attempt

FOLDER, PATTERN = "nights", "nightly*.json"


def keep(history: Path, night: Night) -> None:
    name = night.run or f"{night.start:%Y%m%dT%H%M%SZ}"
    publish(history / FOLDER / f"nightly-{name}.json", night.as_json())


def rescue(history: Path, results: Path) -> None:
    """Keeps the last results of a release that kept none itself, before they are replaced."""
    with suppress(AutotuneError):
        if not (night := read_night(results)).run:
            keep(history, night)


def read_night(path: Path) -> Night:
    with attempt(f"read {path}"):
        data = path.read_bytes()
    try:
        night = msgspec.convert(json.loads(data), Night, strict=False)
        _ = night.start
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        raise AutotuneError(f"{path} does not hold a night's results: {str(error)[:300]}") from None
    return night
