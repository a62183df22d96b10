"""A hub: a folder of best records, one file for each device model."""

import os
import re
from functools import lru_cache
from importlib import resources
from pathlib import Path

from autotune.logs.best import LogIndex
from autotune.logs.files import read_logs
from autotune.logs.record import Target
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import LogError

_LONGEST_NAME = 120


def hub_file(folder: Path, target: Target) -> Path:
    """As in `cuda-nvidia-h100-80gb-hbm3-132cu.jsonl`. The compute units tell a slice of a card from the whole."""
    words = re.findall("[a-z0-9]+", re.sub(r"\((r|tm)\)", "", f"{target.kind} {target.device}".lower()))
    return folder / f"{'-'.join(words)[:_LONGEST_NAME]}-{target.compute_units}cu.jsonl"


def shipped_logs(device: DeviceInfo) -> LogIndex:
    """The files of the device's kind: another model's lend what its own lacks. Each is read only once."""
    return _shipped(shipped_folder(), device.kind)


def shipped_folder() -> Path | None:
    return _folder(os.environ.get("AUTOTUNE_SHIPPED_LOGS"))


@lru_cache(maxsize=16)
def _folder(setting: str | None) -> Path | None:
    if setting == "":
        return None
    folder = Path(setting or str(resources.files("autotune.tuning_logs"))).expanduser()
    if not folder.is_dir():
        raise LogError(f"the folder of shipped logs {folder} does not exist")
    return folder


@lru_cache(maxsize=16)
def _shipped(folder: Path | None, kind: str) -> LogIndex:
    return LogIndex(read_logs(sorted(folder.glob(f"{kind}-*.jsonl"))) if folder else ())
