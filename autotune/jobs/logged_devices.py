"""Describes a device that a log names but that is not here, well enough to rebuild its kernels."""

import re
from contextlib import suppress

from autotune.logs.record import Target
from autotune.runtime import targets
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import DeviceError

# The first pattern that matches a whole word of the name gives the compute capability.
_FAMILIES = {
    r"G?H[128]00|H20": 90,
    r"G?B200": 100,
    r"RTX 50[5-9]0|RTX PRO \d+ Blackwell": 120,
    r"L4|L40S?|RTX 40[5-9]0|Ada": 89,
    r"A[18]00|A30": 80,
    r"A2|A10G?|A16|A40|RTX 30[5-9]0|RTX A\d+": 86,
    r"T4|RTX 20[6-8]0|Quadro RTX|TITAN RTX": 75,
}
_SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for a block


def describe_logged(model: Target) -> DeviceInfo:
    """This machine's own description where it has that model."""
    with suppress(DeviceError):
        here = map(targets.describe, targets.targets_of(model.kind))
        if found := next(filter(model.is_model_of, here), None):
            return found
    absent = f"{model.device} is not present here"
    if model.kind != "cuda":
        raise DeviceError(f"{absent}, and only its driver knows an OpenCL device's limits: run this on its machine")
    capability = next((each for name, each in _FAMILIES.items() if re.search(rf"\b({name})\b", model.device)), None)
    if not capability:
        raise DeviceError(f"{absent}, and its name gives no known compute capability: run this on its machine")
    if model.compute_units < 1:
        raise DeviceError(f"{absent}, and its records lack compute_units: run this on its machine")
    # Cache, clock and bandwidth steer only estimates, never the code of a config. These are typical of a card.
    return DeviceInfo(
        kind="cuda",
        name=model.device,
        compute_units=model.compute_units,
        max_threads=1024,
        shared_bytes=_SHARED_KB[capability] << 10,
        cache_bytes=model.compute_units * (384 << 10),
        clock_hz=1.9e9,
        bytes_per_second=model.compute_units * (2.5e10 if capability in (80, 90, 100) else 8e9),
        capability=capability,
        driver=model.driver,
    )
