"""The product on the cooperative pipeline, which the simt and mma cores share.

A step covers `tile_k`, in slices. A slice is read into one of two register slots while the other is multiplied, and
the step's barrier falls before its last slice, so neither latency shows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.epilogue import Epilogue
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.long_sums import summing_loop
from autotune.codegen.profile import Profile, register_limit, require
from autotune.codegen.tiles.codes import Coded
from autotune.codegen.tiles.computed import Computed, ComputedTile
from autotune.codegen.tiles.cooperative import CooperativePipeline
from autotune.codegen.tiles.fma import FmaProduct
from autotune.codegen.tiles.mma import MmaProduct
from autotune.codegen.tiles.padded import Origin, PaddedLayout, PaddedTile
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.row_sums import ROW_SUM_REGISTERS, RowSums
from autotune.codegen.tiles.scheduler import TileOrder
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.index import as_index
from autotune.spec.integers import ceil_div, round_up


@dataclass(frozen=True)
class Cooperative(ABC):
    kernel_name: ClassVar[str]
    store_cost: ClassVar[int] = 1  # of a byte of the output, in bytes that are loaded

    problem: Contraction
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    async_copies: bool
    splits: int  # the problem's output then has an axis for them
    band: int

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def slices(self) -> int: ...

    @abstractmethod
    def layouts(self) -> tuple[PaddedLayout, ...]:
        """Of a, of b, and of any factors of b's codes."""

    @abstractmethod
    def core_cost(self, device: DeviceInfo) -> tuple[int, float]:
        """A thread's registers, and a block's cycles for one step. Raises `Illegal`."""

    @abstractmethod
    def product(self, b: Builder, tiles: Sequence[PaddedTile]) -> FmaProduct | MmaProduct: ...

    @property
    def output(self) -> Tensor:
        return self.problem.output

    @property
    def _order(self) -> TileOrder:
        return TileOrder.of(self.problem.extents, self.tile_m, self.tile_n, self.splits, self.band)

    @property
    def _steps(self) -> int:
        return ceil_div(self.problem.k, self.tile_k * self.splits)

    @property
    def traits(self) -> dict[str, int]:
        return self.problem.traits

    def profile(self, device: DeviceInfo) -> Profile:
        p, order, steps, threads = self.problem, self._order, self._steps, self.threads
        registers, cycles = self.core_cost(device)
        tiles = self.layouts()
        require(self.slices % 2 == 0, "an odd number of slices in a step")
        require((self.splits - 1) * steps * self.tile_k < p.k, "a split with no work")
        require(not self.async_copies or device.has_mma, "cp.async needs sm_80")
        require(self.async_copies == any(tile.is_async for tile in tiles), "no operand suits cp.async")
        require(self.stages >= 2 if self.async_copies else self.stages <= 2, "stages that the loader cannot use")
        loaded = [tile for tile in tiles if tile.operand.is_stored]
        if isinstance(p.a, Computed):
            require(self.stages >= 2, "one stage for a computed operand")
            require(self.tile_m % p.a.lines == self.tile_k % p.a.lanes == 0, "a computed piece would span two tiles")
            pieces = self.tile_m // p.a.lines * self.tile_k // p.a.lanes
            cycles += round_up(pieces, threads) * p.a.lines * p.a.lanes * p.a.cycles
            registers += p.a.registers
        if p.row_sums:
            require(self.splits == 1, "a split with only part of a row's sums")
            registers += ROW_SUM_REGISTERS
        turns = sum(tile.turns(threads) * (1 + 2 * tile.operand.is_padded) for tile in loaded)
        require(turns <= 48, "too many loads a thread")
        stores = sum(tile.turns(threads) * (tile.lanes if tile.is_transposed else 1) for tile in loaded)
        outputs = self.tile_m * self.tile_n
        finishing = outputs / 12 + outputs * p.epilogue_instructions / 64 / self.splits
        stored = outputs * SIZES[p.output.dtype] * self.store_cost
        return Profile(
            blocks=order.tiles,
            threads=threads,
            shared_bytes=self.stages * sum(tile.size * SIZES[tile.dtype] for tile in tiles),
            registers=20 + registers + sum(tile.registers(threads) for tile in loaded),
            math_cycles=steps * (cycles + (4 * turns + 2 * stores + 10) * threads / 128) + finishing,
            cache_bytes=steps * sum(tile.lines * tile.k * tile.operand.bytes_per_element for tile in tiles) + stored,
            memory_bytes=p.memory_bytes,
            round_trips=4 + 1.5 * steps / max(1, self.stages - 1),
            useful=p.useful(order.tiles, self.tile_m, self.tile_n, steps * self.tile_k),
            access_bytes=min(tile.lanes * tile.operand.size for tile in loaded),
            busy_warps=6,
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        p, order, steps, zero = self.problem, self._order, self._steps, as_index(0)
        b = Builder(self.kernel_name, device, order.tiles, self.threads, overlap)
        fits_twice = self.profile(device).registers <= register_limit(2 * self.threads) + 8
        if order.tiles > device.compute_units and fits_twice:
            b.function.resident_blocks = 2  # a few more registers would halve the occupancy
        tile = order.tile(b, b.block)
        row, column = tile.row * self.tile_m, tile.column * self.tile_n

        first, layouts, group = tile.split * steps, self.layouts(), p.b.group if isinstance(p.b, Coded) else 1
        origins: dict[str, Origin] = {
            "a": lambda step: (tile.batch, row, (first + step) * layouts[0].k),
            "b": lambda step: (tile.batch, column, (first + step) * layouts[1].k),
            "factors": lambda step: (tile.batch, (first + step) * self.tile_k // group, column * 2),
        }
        tiles = [
            (PaddedTile if own.operand.is_stored else ComputedTile)(b, name, own, self.stages, origins[name])
            for name, own in zip(origins, layouts, strict=False)
        ]
        in_order = tiles if p.a.is_stored else tiles[::-1]  # b is on its way while a is computed
        pipeline, product = CooperativePipeline(b, in_order, self.stages, steps), self.product(b, tiles)
        accumulators = product.accumulators.memory
        is_float32 = accumulators.element.dtype == "float32"
        own = product.accumulators
        sums = RowSums(b, p.row_sums, own.count(0), own.own_rows) if p.row_sums else None
        b.await_inputs()
        product.read(pipeline.fill(), zero, zero)
        with summing_loop(b, "step", steps, 1, accumulators, self.slices * is_float32) as step:
            stage = pipeline.begin(step)
            if sums:
                sums.add(tiles[0].memory, self.tile_k, zero, partial(layouts[0].offset, stage))
            for part in b.unrolled("part", self.slices - 1):
                product.read(stage, part + 1, (part + 1) % 2)
                product.multiply(part % 2)
            if steps > 1:
                product.read(pipeline.advance(step), zero, zero)
            product.multiply(as_index(1))
        b.release_next_kernel("end")
        known = sums.met() if sums else lambda _: {}
        epilogue, result = Epilogue(b, p, tile), product.result().moved(row, column)
        loads_first = accumulators.element.dtype != "float16" and bool(p.epilogue_reads)
        epilogue.finish(result, RegisterTile.by_rows, loads_first, known)
        epilogue.finish_rows(result, known)
        return b
