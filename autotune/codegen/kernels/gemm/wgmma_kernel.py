"""The product on the pipeline of specialized warps."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.epilogue import uniform_values
from autotune.codegen.kernels.gemm.wgmma_epilogue import GroupEpilogue, Staging
from autotune.codegen.kernels.gemm.wgmma_operands import Fetcher, Kept, Step, Streamed
from autotune.codegen.kernels.gemm.wgmma_shape import WgmmaShape
from autotune.codegen.long_sums import summing_loop
from autotune.codegen.tiles import wgmma
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.row_sums import RowSums
from autotune.codegen.tiles.scheduler import ClusterScheduler
from autotune.codegen.tiles.specialized import Ring, Warps
from autotune.spec.index import Index, as_index, below, minimum


class WgmmaKernel:
    def __init__(self, s: WgmmaShape, b: Builder, left: Callable[[Builder, Index], Streamed]) -> None:
        self._s, self._b = s, b
        self._scheduler = scheduler = ClusterScheduler(b, s.order, s.pair_m, s.pair_n)
        self._operands = left(b, scheduler.rank), (Kept if s.keeps_b else Streamed)(b, s, "b", scheduler.rank)
        loads = scheduler.rounds * s.steps
        self._ring = Ring(b, s.stages, s.layout.barriers, s.tile_groups, s.pair_m * s.pair_n, loads)
        self._steps = b.index("steps", minimum(s.total_boxes // s.boxes - scheduler.split * s.steps, s.steps))
        self._reuses_stages = s.persistent or s.steps > s.stages
        self._warps = Warps(b, s.groups)
        self._staging = Staging(b, s, self._warps)

    def emit(self) -> None:
        s, warps = self._s, self._warps
        maps = [each for operand in self._operands for each in operand.maps]
        with warps.setting_up(maps, multicasts=s.pair_m * s.pair_n > 1):
            self._ring.set_up()
            self._staging.set_up()
        with warps.consumers() as group:
            self._consume(group)
        with warps.producer():
            self._produce()

    def _produce(self) -> None:
        b, s, ring = self._b, self._s, self._ring
        fetcher = Fetcher(b, s, self._operands, ring, self._steps)
        if s.preload or s.prefetch:
            fetcher.begin(tile := self._scheduler.first())
            if s.prefetch:
                self._staging.prefetch(tile)
        b.await_inputs()
        for done, tile in self._scheduler.tiles():
            with ring.loop(done * s.steps, self._steps) as (number, slot):
                if self._reuses_stages:
                    ring.await_empty(slot)
                fetcher.load(tile, Step(number, slot))

    def _consume(self, group: Index) -> None:
        b, s = self._b, self._s
        if s.takes_turns:
            self._warps.begin_turns(group)
        b.await_inputs()
        takers, uniform = s.groups // s.tile_groups, uniform_values(b, s.problem)
        for done, tile in self._scheduler.tiles(group % takers, takers):
            epilogue = GroupEpilogue(b, s, self._staging, group, tile, uniform)
            rows = partial(wgmma.own_rows, b, s.group_rows)
            sums = RowSums(b, s.problem.row_sums, s.group_rows // 32, rows) if s.problem.row_sums else None
            if 0 < s.chain < s.steps:
                result = self._zeros("totals")
                with summing_loop(b, "chain", (self._steps + s.chain - 1) // s.chain, 1, result.memory) as chain:
                    first = chain * s.chain
                    result.add(self._multiply(group, done, first, minimum(self._steps - first, s.chain), sums))
            else:
                result = self._multiply(group, done, as_index(0), self._steps, sums)
            if s.persistent:
                self._ring.release(done * s.steps + s.steps - 1)
            b.release_next_kernel("end")
            epilogue.finish_tile(result, done // takers, sums)
        with self._warps.leaving():
            self._staging.drain()

    def _multiply(self, group: Index, done: Index, first: Index, steps: Index, sums: RowSums | None) -> RegisterTile:
        b, s, ring, (left, right) = self._b, self._s, self._ring, self._operands
        accumulators = self._zeros("acc")
        if steps.terms:  # zeros that were set on a path around the loop would make ptxas wait for each instruction
            wgmma.pin(accumulators)
        # A turn also keeps a group from waiting for a stage two laps early, which one bit of phase would let pass.
        turn = self._warps.turn(group) if s.takes_turns else nullcontext()
        with turn, ring.loop(done * s.steps + first, steps) as (number, slot):
            step = Step(first + number, slot)
            ring.await_full(step.slot)
            left.multiply(accumulators, step, s.first_row(group), right)
            if sums:
                left.add_rows(sums, step, s.first_row(group))
            if self._reuses_stages and s.steps > 1:
                wgmma.await_previous(b)
                with b.when(below(0, step.number)):
                    ring.release(step.slot.load - 1)
        wgmma.await_all(accumulators)
        return accumulators

    def _zeros(self, name: str) -> RegisterTile:
        return wgmma.accumulators(self._b, name, self._s.problem.a.dtype, self._s.group_rows, self._s.tile_n)
