"""Attention on the pipeline of specialized warps."""

from contextlib import nullcontext

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.softmax import weighing
from autotune.codegen.kernels.attention.weighing import Weighing
from autotune.codegen.kernels.attention.wgmma_shape import Side, WgmmaShape
from autotune.codegen.kernels.attention.work import Work
from autotune.codegen.lowering import Point
from autotune.codegen.tiles import wgmma
from autotune.codegen.tiles.atoms import OPERAND
from autotune.codegen.tiles.registers import Fragment
from autotune.codegen.tiles.specialized import Ring, Warps
from autotune.codegen.tiles.swizzled import Lines, SwizzledTile
from autotune.spec.index import Index, as_index, below
from autotune.spec.integers import ceil_div, round_up

ZERO = as_index(0)


class Stream:
    """A tensor's tiles, through a ring of their own. A stage has a tile for each of its `shares`."""

    def __init__(
        self, b: Builder, s: WgmmaShape, side: Side, stages: int, shares: int, offsets: tuple[int, int]
    ) -> None:
        self._b, self._is_refilled, self.side, self._boxes = b, s.has_producer, side, shares * side.count
        shape, name = (stages * self._boxes, side.lines, side.width), side.boxes.access.tensor.name
        self.tile = SwizzledTile(b, f"{name}_tiles", s.problem.dtype, shape, offsets[0])
        self.ring = Ring(b, stages, offsets[1], s.groups)

    def fetch(self, load: Index, points: list[Point]) -> None:
        side, slot = self.side, self.ring.slot(load)
        if self._is_refilled:
            self.ring.await_empty(slot)
        full = self.ring.expect(slot, self._boxes * side.boxes.nbytes)
        for share, point in enumerate(points):
            for box in self._b.unrolled("box", side.count):
                target = self.tile.line(slot.stage * self._boxes + share * side.count + box, ZERO)
                side.boxes.copy(self._b, "load", point | {side.boxes.spans[0][0]: box * side.width}, target, full)

    def arrived(self, load: Index) -> Index:
        """The first box of its stage."""
        self.ring.await_full(slot := self.ring.slot(load))
        return slot.stage * self._boxes

    def release(self, load: Index) -> None:
        if self._is_refilled:
            self.ring.release(load)


class WgmmaKernel:
    def __init__(self, s: WgmmaShape, b: Builder) -> None:
        self._s, self._b, (q, k, v, self._out), layout = s, b, s.sides, s.layout
        rings = layout.barriers + 16 * s.query_stages
        self._queries = Stream(b, s, q, s.query_stages, s.groups, (0, layout.barriers))
        self._keys = Stream(b, s, k, s.stages, 1, (layout.keys, rings))
        self._values = Stream(b, s, v, s.stages, 1, (layout.values, rings + 16 * s.stages))
        shape = (s.groups * self._out.count * s.tma_store, s.group_rows, self._out.width)
        self._staging = SwizzledTile(b, "staging", s.output.dtype, shape, layout.staging)
        self._warps = Warps(b, s.groups)

    def emit(self) -> None:
        b, s, warps, streams = self._b, self._s, self._warps, (self._queries, self._keys, self._values)
        with warps.setting_up([side.boxes.parameter(b) for side in s.sides[: 3 + s.tma_store]], multicasts=False):
            for stream in streams:
                stream.ring.set_up()
        if not s.has_producer:
            with b.when(below(b.thread, 1)):
                self._produce()
        with warps.consumers() as group:
            self._consume(group)
        if s.has_producer:
            with warps.producer():
                self._produce()

    def _produce(self) -> None:
        b, s, key = self._b, self._s, self._s.problem.key
        b.await_inputs()
        loads = b.counter("loads")
        for done, work in s.tiling.rounds(b):
            self._queries.fetch(done, [work.share(as_index(n), s.group_queries).point(ZERO) for n in range(s.groups)])
            with b.loop("step", work.steps, unroll=1) as step:
                for stream in (self._keys, self._values):
                    stream.fetch(loads.value + step, [work.site | {key: work.key(step)}])
            loads.add(work.steps if s.persistent else ZERO)

    def _consume(self, group: Index) -> None:
        b, s, warps = self._b, self._s, self._warps
        if s.takes_turns:
            warps.begin_turns(group)
        b.await_inputs()
        loads = b.counter("loads")
        for done, whole in s.tiling.rounds(b):
            work = whole.share(group, s.group_queries)
            softmax = _Tile(self, group, work, done, loads.value if s.persistent else ZERO).attend()
            loads.add(work.steps if s.persistent else ZERO)
            b.release_next_kernel("end")
            self._store(group, work, softmax)
        if s.tma_store:
            with b.when(warps.is_leader):
                warps.await_stores()

    def _store(self, group: Index, work: Work, softmax: Weighing) -> None:
        b, s, warps, staging, out = self._b, self._s, self._warps, self._staging, self._out
        if not s.tma_store:
            return softmax.finish()

        def stage(each: Fragment, value: ir.Value) -> None:
            b.store(staging.memory, staging.offset(group * out.count, each.row, each.column), value)

        if s.persistent:
            with b.when(warps.is_leader):
                warps.await_stores()
            warps.sync(group)
        softmax.finish(stage)
        with warps.storing(group):
            for box in b.unrolled("box", out.count):
                point = work.point(ZERO) | {s.problem.column: box * out.width}
                out.boxes.copy(b, "store", point, staging.line(group * out.count + box, ZERO))


class _Tile:
    """One group's pass over the keys."""

    def __init__(self, kernel: WgmmaKernel, group: Index, work: Work, done: Index, loads: Index) -> None:
        b, s, p = kernel._b, kernel._s, kernel._s.problem
        self._b, self._s, self._warps, self._group = b, s, kernel._warps, group
        self._queries, self._keys, self._values = kernel._queries, kernel._keys, kernel._values
        self._work, self._done, self._loads = work, done, loads
        self._scores = wgmma.accumulators(b, "scores", p.dtype, s.group_rows, s.tile_kv)
        self._sums = wgmma.accumulators(b, "sums", p.dtype, s.group_rows, round_up(p.column.extent, 8))
        self._weights = b.registers("weights", OPERAND, self._scores.memory.size // 8)
        self._softmax = weighing(b, work, self._sums, 2, s.lazy)
        self._own_queries = self._queries.arrived(done) + group * self._queries.side.count

    def attend(self) -> Weighing:
        b, s, last = self._b, self._s, self._work.steps - 1
        self._start_scores(ZERO)
        self._absorb(ZERO, is_first=True)
        self._keep_weights()
        if s.tiling.most_steps > 1:
            with b.loop("step", last, unroll=1) as step:
                (self._overlapped_step if s.pipelined else self._step)(step)
                self._softmax.rescale()
                self._keep_weights()
        if s.persistent:
            self._queries.release(self._done)
        self._clear_tail(last)
        self._start_sums(last)
        self._await_sums(last)
        return self._softmax

    def _overlapped_step(self, step: Index) -> None:
        with self._warps.turn(self._group) if self._s.takes_turns else nullcontext():
            self._start_scores(step + 1)
            self._start_sums(step)
        self._absorb(step + 1, sums_run_on=True)
        # ptxas would move the wait for the sums above the softmax. It moves nothing across a barrier's loop.
        wgmma.pin(self._scores)
        self._values.arrived(self._loads + step)
        self._await_sums(step)

    def _step(self, step: Index) -> None:
        """The weights are spent before the next scores come, so the two can share registers."""
        with self._warps.turn(self._group) if self._s.takes_turns else nullcontext():
            self._start_sums(step)
            self._await_sums(step)
            self._start_scores(step + 1)
        self._absorb(step + 1)

    def _start_scores(self, step: Index) -> None:
        queries, keys, first = self._queries, self._keys, self._keys.arrived(self._loads + step)
        wgmma.start(
            self._scores,
            keys.side.count,
            2 * keys.side.width,
            lambda box, row: Lines(queries.tile.line(self._own_queries + box, row)),
            lambda box, key: Lines(keys.tile.line(first + box, key)),
            clears=True,
            slices=ceil_div(self._s.problem.depth.extent, self._scores.atom.k),
        )

    def _absorb(self, step: Index, is_first: bool = False, sums_run_on: bool = False) -> None:
        if sums_run_on:
            wgmma.await_previous(self._b, self._scores)
        else:
            wgmma.await_all(self._scores)
        self._keys.release(self._loads + step)
        self._softmax.absorb(self._scores, step, is_first)

    def _keep_weights(self) -> None:
        for i in self._b.unrolled("i", self._weights.size):
            self._b.assign(self._weights[i], self._scores.as_operand(i, self._s.problem.dtype))

    def _start_sums(self, step: Index) -> None:
        values, first = self._values, self._values.arrived(self._loads + step)
        swizzle = 2 * values.side.width
        wgmma.start_from_registers(self._sums, swizzle, self._weights, lambda key: values.tile.transposed(first, key))

    def _await_sums(self, step: Index) -> None:
        wgmma.await_all(self._sums)
        self._values.release(self._loads + step)

    def _clear_tail(self, step: Index) -> None:
        """A weight of zero would not hide a NaN beyond the length. Each group writes the same zeros."""
        b, values, work = self._b, self._values, self._work
        if self._s.problem.lengths:
            first, valid = values.arrived(self._loads + step), b.index("valid", work.length - work.key(step))
            with b.when(below(valid, values.side.lines)):
                values.tile.clear_from(b, self._warps.member, (first, values.side.count), values.side.lines, valid)
                self._warps.publish(self._group)
