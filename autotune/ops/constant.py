"""`autotune.constant`."""

import json

from autotune.execute.arrays import Array
from autotune.execute.constant import Constant
from autotune.ops.quantized import Quantized
from autotune.ops.tickets import enrol


def constant(w: Array) -> Constant | Quantized:
    """A snapshot of `w`, for the `weight=constant` form of an operator: packing it is then done only once."""
    if isinstance(w, Constant | Quantized):
        return w
    snapshot = Constant(w)
    if snapshot._kind.library == "PyTorch":
        enrol(snapshot, json.dumps([snapshot.shape, snapshot._kind.dtype_name(snapshot.dtype)]))
    return snapshot
