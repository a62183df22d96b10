"""The map stage: each thread computes a small tile of a tensor straight from its definition.

It serves packing, transposes, Winograd's transforms, depthwise windows and the end of a split sum.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.overwrites import unless_in_place
from autotune.codegen.lowering import Lowering, Point, in_vectors, lane_index
from autotune.codegen.profile import MOST_STATEMENTS, Profile, require
from autotune.language.expr import Access, Axis, Call, Expr, Reduce, Tensor, accesses, reductions, volume
from autotune.language.linear import address, linear, linear_indices
from autotune.language.tables import table_factor
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Index, below, inside, unflatten
from autotune.spec.integers import ceil_div, dense_strides, round_up
from autotune.spec.sizes import highest, lowest, varies

_MOST_UNROLLED = 4096  # scalar operations; beyond it, compiling takes seconds
_LONGEST_PLAIN_SUM = 64  # terms that are written out, where there is no knob for it


def last_long_axis(tensor: Tensor) -> int:
    return max((axis for axis, extent in enumerate(tensor.shape) if extent > 1), default=len(tensor.shape) - 1)


@dataclass(frozen=True)
class Map:
    output: Tensor
    tile: tuple[int, ...]  # a thread's elements on each axis; on the vector axis they are one vector
    threads: int
    patch: tuple[int, ...] = ()  # neighbouring threads cover this many tiles on each axis
    widen: int = 1  # scalar loads come from aligned vectors this wide
    rolled_axes: int = 0
    half_sums: bool = False
    vector_along: int | None = None  # by default, the last axis with more than one element

    @property
    def _along(self) -> int:
        return last_long_axis(self.output) if self.vector_along is None else self.vector_along

    @property
    def _counts(self) -> list[int]:
        return [ceil_div(extent, span) for extent, span in zip(self.output.shape, self.tile, strict=True)]

    @property
    def _grid(self) -> list[int]:
        """Patches on each axis, then the tiles in a patch."""
        patch = self.patch or (1,) * len(self.tile)
        return [*map(ceil_div, self._counts, patch), *patch]

    def _tiles_per_thread(self, device: DeviceInfo) -> int:
        """A CPU's work-item walks whole inner axes, so that their indices need no division."""
        tiles, grid = 1, list(map(highest, self._grid))
        if device.is_cpu:
            enough = min(256, ceil_div(math.prod(grid), 8 * device.compute_units))
            while tiles < enough:
                count = grid.pop()
                tiles *= count if tiles * count <= 4 * enough else ceil_div(enough, tiles)
        return tiles

    def bounded(self, device: DeviceInfo) -> "Map":
        """With more of its window left as loops, where writing it out would take an OpenCL compiler seconds."""
        window = next((node for node in reductions(self.output.body) if not table_factor(node)), None)
        if device.kind != "opencl" or window is None or self.rolled_axes >= len(window.axes):
            return self
        spans = dict(zip(self.output.axes, self.tile, strict=True))
        spans |= {axis: axis.extent if at >= self.rolled_axes else 1 for at, axis in enumerate(window.axes)}
        if _statements(window, spans, self.output.axes[self._along]) <= MOST_STATEMENTS:
            return self
        return replace(self, rolled_axes=self.rolled_axes + 1).bounded(device)

    def profile(self, device: DeviceInfo) -> Profile:
        lanes, elements = self.tile[self._along], math.prod(self.tile)
        operations, unrolled, loaded, distinct, widened = _work(self.output, self.tile, self.rolled_axes)
        require(unrolled <= _MOST_UNROLLED * (lanes if device.is_cpu else 1), "too much unrolled code")
        require(not varies(unrolled), "a reduction whose length varies cannot be unrolled")
        tiles, size = math.prod(self._grid), SIZES[self.output.dtype]
        per_block = self.threads * self._tiles_per_thread(device)
        access = min(16, lanes * size) if not device.is_cpu else lanes * size
        instructions = (loaded + elements * size) / access * 4 + 30
        if device.is_cpu:
            cycles = (operations / min(lanes, device.vector_lanes) + instructions) / 2
        else:
            cycles = ((operations + widened) / (1 + self.half_sums) + instructions * 2) / 128
        total_bytes = self.output.nbytes + sum(min(t.nbytes, distinct * tiles) for t in self.output.sources)
        return Profile(
            blocks=self.blocks(device),
            threads=self.threads,
            shared_bytes=0,
            registers=min(255, 24 + elements + min(elements, 64)),
            math_cycles=cycles * per_block,
            cache_bytes=(elements * size + math.sqrt(distinct * total_bytes / tiles / 2)) * per_block,
            memory_bytes=total_bytes,
            round_trips=1.5 * operations / unrolled,
            useful=self.output.size / (tiles * elements),
            access_bytes=access,
        )

    @property
    def traits(self) -> dict[str, int]:
        own = {"lanes": self.tile[self._along], "vectors": self._counts[self._along], "elements": math.prod(self.tile)}
        return own | _work(self.output, self.tile, self.rolled_axes)._asdict()

    def blocks(self, device: DeviceInfo) -> int:
        return ceil_div(math.prod(self._grid), self.threads * self._tiles_per_thread(device))

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        b = Builder(f"map_{self.output.name}", device, self.blocks(device), self.threads, overlap)
        b.await_inputs()
        self.compute(b, b.block)
        b.release_next_kernel("end")
        return b

    def compute(self, b: Builder, block: Index) -> None:
        grid, serial, rank = self._grid, self._tiles_per_thread(b.device), len(self.tile)
        tiles = math.prod(grid)
        with b.loop("turn", serial, unroll=1) as turn:
            position = (block * self.threads + b.thread) * serial + turn
            with b.when(below(position, tiles)):
                digits = unflatten(
                    position if position.high < lowest(tiles) else b.index("tile", position, tiles), grid
                )
                at = [digits[axis] * grid[rank + axis] + digits[rank + axis] for axis in range(rank)]
                with b.when(inside(at, self._counts)):
                    self._tile(b, [b.index(f"tile{axis}", at[axis], count) for axis, count in enumerate(self._counts)])

    def _tile(self, b: Builder, at: list[Index]) -> None:
        output, along = self.output, self._along

        def vectors(start: Index, lanes: int) -> None:
            spans = [[first * span + step for step in range(span)] for first, span in zip(at, self.tile, strict=True)]
            spans[along] = [start + lane_index(lanes)]
            points = [dict(zip(output.axes, indices, strict=True)) for indices in itertools.product(*spans)]
            with b.when(unless_in_place(b, output, output.axes[along], points)):
                write(points, lanes)

        def write(points: list[Point], lanes: int) -> None:
            assert output.body is not None
            sum_dtype = "float16" if self.half_sums else "float32"
            lowering = Lowering(b, lanes, widen=self.widen, rolled_axes=self.rolled_axes, sum_dtype=sum_dtype)
            # All loads come first: a store could alias them, so the compiler would not move them up itself.
            is_copy = isinstance(output.body, Access) and output.body.tensor.dtype == output.dtype
            values = lowering.values(output.body, points, output.dtype if is_copy else None)
            for point, value in zip(points, values, strict=True):
                lowering.write(output[output.axes], point, value)

        in_vectors(b, at[along] * self.tile[along], self.tile[along], output.shape[along], vectors)


class _Work(NamedTuple):
    """For one tile."""

    operations: int  # scalar ones, that run
    unrolled: int  # that are written out in the code
    loaded: int  # bytes; the turns of a rolled loop share none
    distinct: int  # bytes
    widened: int  # loaded elements that are converted to float32


@lru_cache(maxsize=4096)
def _work(output: Tensor, tile: tuple[int, ...], rolled_axes: int) -> _Work:
    assert output.body is not None
    sums = reductions(output.body)[::-1]
    spans = dict(zip(output.axes, tile, strict=True)) | {axis: axis.extent for node in sums for axis in node.axes}
    arithmetic = sum(isinstance(node, Call) for node in output.body.walk(sums[0] if sums else None))
    elements, rolled = math.prod(tile), volume(sums[0].axes[:rolled_axes]) if sums else 1
    terms = sum(node.length for node in sums)
    in_one_turn = spans | dict.fromkeys(sums[0].axes[:rolled_axes] if sums else (), 1)
    in_loop = accesses(sums[0]) if sums else []
    loaded = distinct = widened = 0
    for access in accesses(output.body):
        size = SIZES[access.tensor.dtype]
        distinct += size * math.prod(_distinct(index, spans) for index in access.indices)
        count = math.prod(_distinct(index, in_one_turn) for index in access.indices) * (
            rolled if access in in_loop else 1
        )
        loaded, widened = loaded + size * count, widened + count * (size == 2 and access is not output.body)
    others = 1 + min(arithmetic, 8)
    written = (
        sum(node.length for node in sums[1:]) // highest(rolled) + volume(sums[0].axes[rolled_axes:]) if sums else 0
    )
    written = written if varies(terms) else terms // rolled
    return _Work(elements * (others + terms), elements * (others + written), loaded, distinct, widened)


def _statements(window: Reduce, spans: dict[Axis, int], along: Axis) -> int:
    """In one turn of its loops. A read that is not contiguous along the vector takes a load for each lane."""
    count = math.prod(spans.values()) // spans[along] * max(1, sum(map(_is_arithmetic, window.walk())))
    for read in accesses(window):
        forms = linear_indices(read)
        is_vector = forms and address(forms, dense_strides(read.tensor.shape)).steps.get(along) == 1
        count += math.prod(_distinct(index, spans) for index in read.indices) // (spans[along] if is_vector else 1)
    return count


def _is_arithmetic(node: Expr) -> bool:
    return isinstance(node, Call) and not node.is_index


def _distinct(index: Expr, spans: dict[Axis, int]) -> int:
    """About how many values an index takes in a tile."""
    combinations = math.prod(spans.get(axis, 1) for axis in index.free_axes)
    if form := linear(index):
        return min(combinations, 1 + sum(abs(step) * (spans.get(axis, 1) - 1) for axis, step in form.steps.items()))
    return 1 if isinstance(index, Call) and index.op == "floordiv" else combinations


@lru_cache(maxsize=1024)
def plain_map(output: Tensor, device: DeviceInfo, turned_axis: int | None = None) -> Map:
    """A sound config for a stage that has no knobs. A transposing one reads along `turned_axis`."""
    along = last_long_axis(output)
    lanes = device.vector_lanes if device.is_cpu else 16 // SIZES[output.dtype]
    tile, patch = [1] * len(output.shape), [1] * len(output.shape)
    turned = turned_axis is not None and turned_axis != along
    if turned_axis is not None and turned:
        lanes = 8 if device.is_cpu else 4
        tile[turned_axis] = lanes if output.shape[turned_axis] % lanes == 0 else 1
        patch[turned_axis] = 1 if device.is_cpu else 4
    while output.shape[along] % lanes and (lanes > output.shape[along] or not device.is_cpu):
        lanes //= 2
    tile[along] = lanes
    threads = 1 if device.is_cpu else min(128, device.max_threads, round_up(highest(output.size), 32))
    widen = tile[turned_axis] if turned_axis is not None and turned else 1
    rolled = max((len(node.axes) for node in reductions(output.body) if node.length > _LONGEST_PLAIN_SUM), default=0)
    return Map(output, tuple(tile), threads, tuple(patch), widen, rolled)
