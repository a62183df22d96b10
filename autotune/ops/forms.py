"""What an operator's calls share where their arrays differ only in shape and strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from autotune.dispatch.scope import scopes
from autotune.execute.arrays import Array, Kind, Signature
from autotune.ops.families import Family
from autotune.runtime.base import Device


class Form(NamedTuple):
    kind: Kind
    device: Device
    target: str
    has_gradients: bool
    is_collected: bool
    keys: dict[str, Any]
    families: dict[Any, Family]

    @staticmethod
    def of(first: Signature, given: Sequence[Array], target: str | None, keys: dict[str, Any]) -> "Form":
        """The `first` of the `given` arrays names their library and device."""
        kind, _, _, where = first
        device, has_gradients = kind.device(where, target), any(getattr(each, "requires_grad", False) for each in given)
        return Form(kind, device, target or device.info.kind, has_gradients, bool(scopes()[0].collectors), keys, {})
