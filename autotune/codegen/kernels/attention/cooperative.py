"""Attention on the cooperative pipeline, which the simt and mma cores share.

With one stage, keys and values take turns: each is loaded while the other is multiplied.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.loader import ZERO, SideLayout, SideTile, load_tiles, sides_of
from autotune.codegen.kernels.attention.softmax import weighing
from autotune.codegen.kernels.attention.stage import Tiled
from autotune.codegen.profile import Profile, require
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles.cooperative import CooperativePipeline
from autotune.codegen.tiles.fma import RowProduct, StagedTile
from autotune.codegen.tiles.mma import MmaProduct
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Index, below
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import estimate

_MOST_TURNS = 64  # of a thread, to load a tile


class Cost(NamedTuple):
    registers: int  # of a thread
    cycles: float  # of a block, for a step's two products
    shared_bytes: int = 0  # besides the tiles of q, k and v


class Products(NamedTuple):
    scores: MmaProduct | RowProduct
    sums: MmaProduct | RowProduct
    weights: StagedTile | None = None  # if they go through shared memory


@dataclass(frozen=True)
class Cooperative(Tiled, ABC):
    kernel_name: ClassVar[str]

    threads: int
    stages: int
    async_copies: bool
    lazy: bool

    @property
    @abstractmethod
    def padded(self) -> tuple[str, int, int]:
        """The shared tiles' type, their depth and their columns."""

    @abstractmethod
    def core_cost(self, device: DeviceInfo) -> Cost:
        """Raises `Illegal`."""

    @abstractmethod
    def products(self, b: Builder, queries: SideTile, keys: SideTile, values: SideTile) -> Products: ...

    @cached_property
    def layouts(self) -> tuple[SideLayout, ...]:
        dtype, depth, columns = self.padded
        shapes = (self.rows, depth), (self.tile_kv, depth), (columns, self.tile_kv)
        return tuple(
            SideLayout(side, lines, k, dtype, not side.panel, 8, self.async_copies and not side.access.data_indices)
            for side, (lines, k) in zip(sides_of(self.problem, columns), shapes, strict=True)
        )

    def profile(self, device: DeviceInfo) -> Profile:
        p, threads, cost, (queries, *streams) = self.problem, self.threads, self.core_cost(device), self.layouts
        turns = [each.turns(threads) for each in streams]
        held = [
            0 if each.is_async else n * ceil_div(each.lanes * each.operand.size, 4)
            for n, each in zip(turns, streams, strict=True)
        ]
        require(max(turns) <= _MOST_TURNS, "too many loads a thread")
        require(self.async_copies == any(each.is_async for each in streams), "no operand suits cp.async")
        require(self.stages <= 2 or all(each.is_async for each in streams), "stages that the loader cannot use")
        steps, columns = self.tiling.steps()[0], p.column.extent
        # A thread's instructions, besides the products.
        softmax = (
            self.rows * (self.tile_kv * (6 + p.score_instructions) + columns * (0.3 if self.lazy else 1)) / threads
        )
        other = softmax + (5 if self.async_copies else 7) * sum(turns) + 60 + 20 * (self.stages == 1)
        ends = 8 * queries.turns(threads) + 6 * self.rows * columns / threads + 150
        elements = queries.size + self.stages * sum(each.size for each in streams)
        own_rows = min(self.rows, estimate(p.query.extent) * self.heads)
        return Profile(
            blocks=self.tiling.tiles,
            threads=threads,
            shared_bytes=elements * SIZES[queries.dtype] + cost.shared_bytes,
            registers=cost.registers + (max(held) if self.stages == 1 else sum(held)) + min(16, sum(turns) // 2),
            math_cycles=(steps * (cost.cycles + other * max(32, threads) / 128) + ends * max(32, threads) / 128)
            * self.unevenness(2 * device.compute_units),
            cache_bytes=(steps * self.tile_kv + 3 * own_rows) * self.key_bytes,
            memory_bytes=p.memory_bytes,
            round_trips=3 + 1.5 * steps / (self.stages - 1 or 0.5),
            useful=self.useful,
            access_bytes=min(each.lanes * each.operand.size for each in streams),
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        b = Builder(self.kernel_name, device, self.tiling.tiles, self.threads, overlap)
        b.function.resident_blocks = 1  # or ptxas may spill, to keep within a smaller number of registers
        b.await_inputs()
        work, is_single = self.tiling.work(b, b.block), self.tiling.most_steps == 1
        queries, keys, values = load_tiles(b, work, self.layouts, self.stages)
        scores, sums, weights = self.products(b, queries, keys, values)
        softmax = weighing(b, work, sums.accumulators, scores.accumulators.memory.element.lanes, self.lazy)
        pipeline = CooperativePipeline(b, (keys, values), self.stages, work.steps)

        def weigh(step: Index, stage: Index) -> None:
            scores.accumulators.map(lambda _: ir.Literal(0))
            scores.add_all(stage)
            softmax.absorb(scores.accumulators, step, is_single)
            if not is_single:
                softmax.rescale()
            if weights:
                weights.write(scores.accumulators)

        queries.load_once()
        if self.stages == 1:
            keys.start(ZERO, ZERO)
            with b.loop("step", work.steps, unroll=1) as step:
                self._arrive(b, keys)
                values.start(step, ZERO)
                weigh(step, ZERO)
                self._arrive(b, values)
                with b.when(below(step + 1, work.steps)):
                    keys.start(step + 1, ZERO)
                sums.add_all(ZERO)
        else:
            pipeline.fill()
            with b.loop("step", work.steps, unroll=1) as step:
                weigh(step, stage := pipeline.begin(step))
                if weights:
                    b.barrier()
                sums.add_all(stage)
                pipeline.advance(step)
        b.release_next_kernel("end")
        softmax.finish()
        return b

    def _arrive(self, b: Builder, tile: SideTile) -> None:
        tile.finish(ZERO)
        if self.async_copies:
            b.emit(ptx_ampere.COMMIT_COPIES())
            b.emit(ptx_ampere.await_copies(0)())
        b.barrier()
