"""A hub: a folder of best records, one file for each device model."""

import re
from pathlib import Path

from autotune.logs.record import Target

_LONGEST_NAME = 120


def hub_file(folder: Path, target: Target) -> Path:
    """As in `cuda-nvidia-h100-80gb-hbm3-132cu.jsonl`. The compute units tell a slice of a card from the whole."""
    words = re.findall("[a-z0-9]+", re.sub(r"\((r|tm)\)", "", f"{target.kind} {target.device}".lower()))
    return folder / f"{'-'.join(words)[:_LONGEST_NAME]}-{target.compute_units}cu.jsonl"
