"""Combines partial results across a vector's lanes and a warp's threads, always in the same order."""

from autotune.codegen import ir, ptx
from autotune.codegen.builder import Builder
from autotune.spec.device import DeviceInfo


def warp_part(device: DeviceInfo, threads: int) -> int:
    """How many of a team's threads can meet in registers. The rest takes shared memory."""
    return min(32, threads) if device.kind == "cuda" else 1


def across_lanes(op: str, vector: ir.Value) -> ir.Value:
    values = [ir.lane(vector, position) for position in range(vector.type.lanes)]
    while len(values) > 1:
        half = len(values) // 2
        values = [ir.apply(op, *pair) for pair in zip(values[:half], values[half:], strict=True)]
    return values[0]


def across_warp(b: Builder, op: str, value: ir.Value, threads: int) -> ir.Value:
    """Each of `threads` neighbours ends with the whole result."""
    total = b.variable("total", value)
    while threads := threads // 2:
        b.assign(total, ir.apply(op, total, ptx.FROM_LANE_ACROSS(total, threads)))
    return total
