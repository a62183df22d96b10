"""What the knobs of attention's cores have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.kernels.attention.work import Tiling
from autotune.codegen.kernels.map import Map, last_long_axis
from autotune.codegen.plan import Stage
from autotune.schedule.knobs import Config, Knobs
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, power_of_two_in
from autotune.spec.sizes import highest, lowest, varies

SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_PART_BYTES = 1 << 28


@dataclass(frozen=True)
class Core:
    name: str
    applies: Callable[[Attention, DeviceInfo], bool]
    stages: Callable[[Attention, DeviceInfo, Knobs], list[Stage]]
    suggest: Callable[[Attention, DeviceInfo], Iterable[Config]]


def has_fixed_widths(problem: Attention) -> bool:
    return all(not varies(axis.extent) and axis.extent <= 256 for axis in (problem.depth, problem.column))


def choose_heads(problem: Attention, knobs: Knobs, rows: int) -> int:
    """As a tile's rows, the heads that share their keys read them once."""
    fitting = [count for count in range(1, min(rows, problem.group) + 1) if problem.group % count == 0]
    return knobs.choice("heads", sorted({1, fitting[-1]}))


def choose_tiling(problem: Attention, device: DeviceInfo, knobs: Knobs, queries: int, keys: int, heads: int) -> Tiling:
    tiles, steps = lowest(Tiling(problem, queries, keys, heads, 1, False).tiles), ceil_div(problem.key.extent, keys)
    most = min(highest(steps), 8 * device.compute_units // tiles)
    fitting = (n for n in SPLITS if n <= most and 4 * n * lowest(problem.output.size) <= _MOST_PART_BYTES)
    splits = knobs.choice("split_kv", [1, *fitting])
    is_uneven = bool(problem.ends) and highest(problem.query.extent) > queries
    order = knobs.choice("order", ("heads", "longest") if is_uneven else ("heads",))
    return Tiling(problem, queries, keys, heads, splits, order == "longest")


def filling_splits(problem: Attention, device: DeviceInfo, rows: int) -> list[int]:
    """None, and those that give each compute unit two or four tiles of that many rows."""
    tiles = ceil_div(highest(problem.output.size) // problem.column.extent, rows)
    return sorted({1, *(min(SPLITS[-1], n * device.compute_units // tiles or 1) for n in (2, 4))})


def with_merge(tiling: Tiling, device: DeviceInfo, core: Stage) -> list[Stage]:
    """The merge has little to do and waits for memory, so its threads are many."""
    if not tiling.parts:
        return [core]
    merged = tiling.parts.merged
    tile, along = [1] * len(merged.shape), last_long_axis(merged)
    tile[along] = power_of_two_in(merged.shape[along], device.vector_lanes if device.is_cpu else 2)
    return [core, Map(merged, tuple(tile), 1 if device.is_cpu else min(64, device.max_threads)).bounded(device)]
