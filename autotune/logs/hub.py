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
    """The device model's own file or, if it has none, those of its kind. They are read once, when first needed."""
    return _shipped(os.environ.get("AUTOTUNE_SHIPPED_LOGS"), Target.of(device))


@lru_cache(maxsize=16)
def _shipped(setting: str | None, target: Target) -> LogIndex:
    if setting == "":
        return LogIndex(())
    folder = Path(setting or str(resources.files("autotune.tuning_logs"))).expanduser()
    if not folder.is_dir():
        raise LogError(f"the folder of shipped logs {folder} does not exist")
    own = hub_file(folder, target)
    return LogIndex(read_logs([own] if own.exists() else sorted(folder.glob(f"{target.kind}-*.jsonl"))))
