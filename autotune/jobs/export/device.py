"""Which device to export for: one that is here, or one that the logs name."""

from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from autotune.jobs.logged_devices import describe_logged
from autotune.logs.files import Entry, read_logs
from autotune.logs.record import Target
from autotune.runtime.targets import describe, parts_of, resolve
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import DeviceError


def device_for(logs: list[Path], target: str | None, name: str | None) -> DeviceInfo:
    """`name` is part of a model's name, in `logs` or else in the shipped logs."""
    here, reason = None, ""
    try:
        here = describe(resolve(target))
    except DeviceError as error:
        reason = f"{error}. "
    if here and target and not name:
        return here
    kind = parts_of(target)[0]

    def matching(entries: Iterable[Entry]) -> list[Target]:
        models = {entry.record.input.target.model: entry.record.input.target for entry in entries}
        return [m for m in models.values() if kind in ("", m.kind) and (name or "").lower() in _label(m).lower()]

    models = matching(read_logs(logs))
    if here and not name and (not models or any(model.is_model_of(here) for model in models)):
        return here
    if name and not models:
        models = matching(read_logs([str(files("autotune.tuning_logs"))]))
    if len(models) == 1:
        return describe_logged(models[0])
    if models:
        labels = "; ".join(sorted(map(_label, models)))
        or_kind = ", or its kind with --target" * (len({model.kind for model in models}) > 1)
        raise DeviceError(f"choose a device with --device and a part of: {labels}{or_kind}")
    if name:
        raise DeviceError(f"no log has a device whose name contains {name!r}")
    raise DeviceError(f"{reason}To export without the device, give --log with records of it, or --device")


def _label(model: Target) -> str:
    return f"{model.device} ({model.kind}, {model.compute_units} compute units)"
