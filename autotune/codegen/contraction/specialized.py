"""The pipeline of specialized warps: one thread issues TMA loads, and groups of four warps run wgmma.

Each stage of the ring has two barriers. `full` flips when its bytes have arrived; `empty` flips when
every warp that reads it, in both blocks of a multicast pair, is done.
"""

from collections.abc import Iterator

from autotune.codegen import ir
from autotune.codegen import ptx_hopper as hopper
from autotune.codegen.builder import Builder
from autotune.codegen.contraction.order import Tile
from autotune.codegen.contraction.rings import Step, rings
from autotune.codegen.contraction.wgmma_output import GroupOutput
from autotune.codegen.contraction.wgmma_shape import WgmmaShape
from autotune.codegen.index import Index, as_index, below, minimum
from autotune.spec.integers import ceil_div


class SpecializedWarps:
    def __init__(self, stage: WgmmaShape, b: Builder) -> None:
        s = self._s = stage
        self._b = b
        self._pair = s.pair_m * s.pair_n
        self._rank = b.index("rank", b.block % s.cluster)
        self._rings = rings(b, s, self._rank)
        self._full = b.shared("full", "uint64", s.stages, s.layout.barriers)
        self._empty = b.shared("empty", "uint64", s.stages, s.layout.barriers + 8 * s.stages)
        self._split = self._rank % s.splits
        self._steps = b.index("steps", minimum(s.total_boxes // s.boxes - self._split * s.steps, s.steps))
        self._reuses_stages = s.persistent or s.steps > s.stages

    def emit(self) -> None:
        b, s = self._b, self._s
        group = b.index_from("group", hopper.WARP_UNIFORM(b.thread // 128, returns=ir.Type("int32")), s.groups + 1)
        output = GroupOutput(s, b)
        is_issuer = below(s.groups * 128 - 1, b.thread) & below(b.thread, s.groups * 128 + 1)
        with b.when(is_issuer):
            for ring in self._rings:
                b.emit(hopper.PREFETCH_MAP(ring.map))
        with b.when(below(b.thread, 1)):
            for stage in b.unrolled("stage", s.stages):
                b.emit(hopper.INIT_BARRIER(self._full.pointer(stage), 1))
                b.emit(hopper.INIT_BARRIER(self._empty.pointer(stage), 4 * s.groups * self._pair))
            output.set_up()
            b.emit(hopper.PUBLISH_BARRIERS())
        b.barrier()
        if self._pair > 1:
            b.emit(hopper.CLUSTER_ARRIVE_RELAXED())
            b.emit(hopper.CLUSTER_WAIT())
        with b.when(below(group, s.groups)):
            self._consume(b.index("consumer", group, s.groups), output)
        with b.otherwise(), b.when(is_issuer):
            self._produce(output)

    def _tile(self, position: Index) -> Tile:
        s = self._s
        tile = s.order.tile(self._b, position)
        row, column = tile.row * s.pair_m + self._rank % s.pair_m, tile.column * s.pair_n + self._rank % s.pair_n
        return Tile(tile.batch, row, column, self._split)

    def _tiles(self) -> Iterator[tuple[Index, Tile]]:
        """This block's tiles, each with the number of those before it."""
        b, s = self._b, self._s
        clusters = b.function.blocks // s.cluster
        with b.loop("round", ceil_div(s.order.tiles, clusters), unroll=1) as done:
            position = done * clusters + b.block // s.cluster
            with b.when(below(position, s.order.tiles)):
                yield done, self._tile(b.index("position", position, s.order.tiles))

    def _step(self, done: Index, number: Index) -> Step:
        count = done * self._s.steps + number
        return Step(number, count, self._b.index("stage", count % self._s.stages))

    def _fetch(self, tile: Tile, step: Step, full: ir.Pointer | None = None) -> None:
        """The depth runs through a tap's channels first or, with patches, through the taps of some channels."""
        b, s = self._b, self._s
        for box in b.unrolled("box", s.boxes):
            number = b.index("box_number", (tile.split * s.steps + step.number) * s.boxes + box, s.total_boxes)
            if s.patched:
                channels, tap = number // s.problem.taps, number % s.problem.taps
            else:
                channels, tap = number % s.boxes_per_tap, number // s.boxes_per_tap
            for ring in self._rings:
                ring.fetch(tile, step, box, (channels * s.box_depth, tap), full)

    def _produce(self, output: GroupOutput) -> None:
        b, s = self._b, self._s
        if s.prefetch:
            b.comment("L2 is coherent, so this is safe even if the kernel ahead is still writing these tensors.")
            tile = self._tile(b.block // s.cluster)
            with b.loop("step", minimum(self._steps, s.prefetch), unroll=1) as number:
                self._fetch(tile, Step(number, number, as_index(0)))
            output.prefetch(tile)
        b.await_inputs()
        for done, tile in self._tiles():
            with b.loop("step", self._steps, unroll=1) as number:
                step = self._step(done, number)
                full = self._full.pointer(step.stage)
                if self._reuses_stages:
                    b.emit(hopper.AWAIT_BARRIER(self._empty.pointer(step.stage), (step.overall // s.stages + 1) % 2))
                b.emit(hopper.EXPECT_BYTES(full, sum(ring.arriving_bytes(step) for ring in self._rings)))
                self._fetch(tile, step, full)

    def _multiply(self, group: Index, done: Index, first: Index, steps: Index) -> ir.Memory:
        """The sums over some of a tile's steps."""
        b, s, (a, right) = self._b, self._s, self._rings
        blocks, per_block = s.group_rows // 64, s.tile_n // 2
        multiply = hopper.wgmma(s.problem.a.tensor.dtype, s.tile_n, s.swizzle, a.row_step)
        sums = b.registers("sums", ir.FLOAT, blocks * per_block, zeroed=True)
        with b.loop("step", steps, unroll=1) as number:
            step = self._step(done, first + number)
            b.emit(hopper.AWAIT_BARRIER(self._full.pointer(step.stage), step.overall // s.stages % 2))
            b.emit(hopper.WGMMA_FENCE())
            for part in b.unrolled("part", s.boxes * s.swizzle // 32):
                box, skip = part // (s.swizzle // 32), part % (s.swizzle // 32) * 32
                for i in b.unrolled("i", blocks):
                    left = a.rows_at(step, box, group * s.used_rows + i * 64)
                    b.emit(multiply(sums.pointer(i * per_block), left, right.rows_at(step, box, as_index(0)), skip))
            b.emit(hopper.WGMMA_COMMIT())
            if self._reuses_stages and s.steps > 1:
                b.emit(hopper.WGMMA_AWAIT_PREVIOUS())
                with b.when(below(0, step.number)):
                    self._release(step.overall + s.stages - 1)
        b.emit(hopper.WGMMA_AWAIT_ALL(sums.pointer(), sums.size))
        return sums

    def _multiply_in_chains(self, group: Index, done: Index) -> ir.Memory:
        b, s = self._b, self._s
        totals = b.registers("totals", ir.FLOAT, s.group_rows * s.tile_n // 128, zeroed=True)
        with b.loop("chain", (self._steps + s.chain - 1) // s.chain, unroll=1) as chain:
            first = chain * s.chain
            sums = self._multiply(group, done, first, minimum(self._steps - first, s.chain))
            for i in b.unrolled("i", sums.size):
                b.assign(totals[i], ir.apply("add", totals[i], sums[i]))
        return totals

    def _consume(self, group: Index, output: GroupOutput) -> None:
        b, s = self._b, self._s
        b.await_inputs()
        for done, tile in self._tiles():
            finish = output.begin(group, tile, done)
            if 0 < s.chain < s.steps:
                sums = self._multiply_in_chains(group, done)
            else:
                sums = self._multiply(group, done, as_index(0), self._steps)
            if s.persistent:
                self._release(done * s.steps + s.steps - 1 + s.stages)
            b.release_next_kernel("end")
            finish(sums)
        if s.cluster > 1:  # a block must outlive the others' use of its shared memory
            b.emit(hopper.CLUSTER_ARRIVE_RELAXED())
        output.drain()
        if s.cluster > 1:
            b.emit(hopper.CLUSTER_WAIT())

    def _release(self, count: Index) -> None:
        """Frees a stage for this block's load number `count`, if there is such a load.

        An arrival that no producer waits for could reach the partner after it has exited, which is a fault.
        """
        b, s, lane = self._b, self._s, self._b.thread % 32
        rounds = (s.order.tiles - 1 - b.block // s.cluster) // (b.function.blocks // s.cluster) + 1
        barrier = self._empty.pointer(count % s.stages)
        with b.when(below(lane, self._pair) & below(count, rounds * s.steps)):
            b.emit(hopper.ARRIVE_AT_BLOCK(barrier, lane) if self._pair > 1 else hopper.ARRIVE(barrier))
