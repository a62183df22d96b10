"""Picks the one device model of a run from those on offer."""

from collections.abc import Iterable
from dataclasses import dataclass

from autotune.measure.remote.wire import Offer
from autotune.runtime.targets import KINDS, parts_of
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError, DeviceError, suggestion


def model_of(device: DeviceInfo) -> str:
    """Equal for devices whose times a log would compare."""
    return f"{device.name} ({device.kind}, {device.compute_units} units)"


@dataclass(frozen=True)
class Wanted:
    """`name` is any part of a model's description."""

    target: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        kind, which = parts_of(self.target)
        if self.target is not None and (kind not in KINDS or not (which in ("", "cpu", "gpu") or which.isdecimal())):
            raise AutotuneError(f"unknown target {self.target!r}: {suggestion(str(self.target), KINDS)}")

    def accepts(self, offer: Offer) -> bool:
        kind, which = parts_of(self.target)
        return (
            kind in ("", offer.device.kind)
            and which in ("", "cpu" if offer.device.is_cpu else "gpu", offer.target.partition(":")[2])
            and (self.name or "").lower() in model_of(offer.device).lower()
        )

    def choose(self, offers: Iterable[Offer]) -> DeviceInfo:
        offered = list(offers)
        models = {model_of(offer.device): offer.device for offer in offered if self.accepts(offer)}
        if len(models) > 1:
            names = "; ".join(sorted(models))
            raise AutotuneError(f"times from different device models cannot be mixed: pick one with --device: {names}")
        if not models:
            names = "; ".join(sorted({f"{model_of(offer.device)} as {offer.target}" for offer in offered}))
            raise DeviceError(f"no device matches {' '.join(filter(None, (self.target, self.name)))}; found: {names}")
        return models.popitem()[1]
