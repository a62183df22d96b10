"""The pipeline of specialized warps: one thread issues TMA loads, and groups of four warps run wgmma.

Each stage of the ring has two barriers. `full` flips when its bytes have arrived; `empty` flips when
every warp that reads it, in both blocks of a multicast pair, is done.
"""

from collections.abc import Iterator

from autotune.codegen import ir
from autotune.codegen import ptx_hopper as hopper
from autotune.codegen.builder import Builder
from autotune.codegen.contraction import tma
from autotune.codegen.contraction.order import Tile
from autotune.codegen.contraction.wgmma_output import GroupOutput
from autotune.codegen.contraction.wgmma_shape import WgmmaShape
from autotune.codegen.index import Index, as_index, below, minimum
from autotune.spec.integers import ceil_div


class _Ring:
    """One operand's boxes in shared memory, and how they are fetched."""

    def __init__(self, b: Builder, s: WgmmaShape, name: str, rows: int, sharers: int, byte_offset: int) -> None:
        operand = getattr(s.problem, name)
        view = tma.operand_view(s.problem, operand)
        assert view is not None
        self.view, self.sharers, self.share = view, sharers, rows // sharers
        self.map = view.parameter(b, s.box_depth, self.share, is_operand=True)
        self._box_size, self._depth = s.box_bytes(rows) // operand.size, s.box_depth
        self._tiles = b.shared(f"{name}_tiles", operand.tensor.dtype, s.stages * s.boxes * self._box_size, byte_offset)

    def pointer(self, slot: Index, row: Index) -> ir.Pointer:
        return self._tiles.pointer(slot * self._box_size + row * self._depth)


class SpecializedWarps:
    def __init__(self, stage: WgmmaShape, b: Builder) -> None:
        s = self._s = stage
        self._b = b
        self._pair = s.pair_m * s.pair_n
        self._rings = (
            _Ring(b, s, "a", s.loaded_rows, s.pair_n, 0),
            _Ring(b, s, "b", s.tile_n, s.pair_m, s.layout.b_tiles),
        )
        self._full = b.shared("full", "uint64", s.stages, s.layout.barriers)
        self._empty = b.shared("empty", "uint64", s.stages, s.layout.barriers + 8 * s.stages)
        self._rank = b.index("rank", b.block % s.cluster)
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

    def _boxes(self, tile: Tile, step: Index) -> Iterator[tuple[Index, _Ring, Index, list[Index]]]:
        """A step's (box, ring, first row in the tile, position in the tensor) that this block fetches."""
        b, s = self._b, self._s
        for box in b.unrolled("box", s.boxes):
            number = b.index("box_number", (tile.split * s.steps + step) * s.boxes + box, s.total_boxes)
            inner, tap = number % s.boxes_per_tap * s.box_depth, number // s.boxes_per_tap
            for ring, first in zip(self._rings, (tile.row * s.row_pitch, tile.column * s.tile_n), strict=True):
                within = self._rank % ring.sharers * ring.share
                yield box, ring, within, [inner, first + within, tap, tile.batch]

    def _produce(self, output: GroupOutput) -> None:
        b, s = self._b, self._s
        if s.prefetch:
            b.comment("L2 is coherent, so this is safe even if the kernel ahead is still writing these tensors.")
            tile = self._tile(b.block // s.cluster)
            with b.loop("step", minimum(self._steps, s.prefetch), unroll=1) as step:
                for _, ring, _, at in self._boxes(tile, step):
                    b.emit(ring.view.copy("prefetch", ring.map, at))
            output.prefetch(tile)
        b.await_inputs()
        for done, tile in self._tiles():
            with b.loop("step", self._steps, unroll=1) as step:
                count = done * s.steps + step
                stage = b.index("stage", count % s.stages)
                full = self._full.pointer(stage)
                if self._reuses_stages:
                    b.emit(hopper.AWAIT_BARRIER(self._empty.pointer(stage), (count // s.stages + 1) % 2))
                b.emit(hopper.EXPECT_BYTES(full, s.boxes * s.swizzle * (s.loaded_rows + s.tile_n)))
                for box, ring, within, at in self._boxes(tile, step):
                    target = ring.pointer(stage * s.boxes + box, within)
                    b.emit(ring.view.copy("multicast" if ring.sharers > 1 else "load", ring.map, at, target, full))

    def _multiply(self, group: Index, done: Index, first: Index, steps: Index) -> ir.Memory:
        """The sums over some of a tile's steps."""
        b, s, (a, right) = self._b, self._s, self._rings
        blocks, per_block = s.group_rows // 64, s.tile_n // 2
        multiply = hopper.wgmma(s.problem.a.tensor.dtype, s.tile_n, s.swizzle)
        sums = b.registers("sums", ir.FLOAT, blocks * per_block, zeroed=True)
        with b.loop("step", steps, unroll=1) as step:
            count = done * s.steps + first + step
            stage = b.index("stage", count % s.stages)
            b.emit(hopper.AWAIT_BARRIER(self._full.pointer(stage), count // s.stages % 2))
            b.emit(hopper.WGMMA_FENCE())
            for part in b.unrolled("part", s.boxes * s.swizzle // 32):
                slot, skip = stage * s.boxes + part // (s.swizzle // 32), part % (s.swizzle // 32) * 32
                for i in b.unrolled("i", blocks):
                    left = a.pointer(slot, group * s.used_rows + i * 64)
                    b.emit(multiply(sums.pointer(i * per_block), left, right.pointer(slot, as_index(0)), skip))
            b.emit(hopper.WGMMA_COMMIT())
            if self._reuses_stages and s.steps > 1:
                b.emit(hopper.WGMMA_AWAIT_PREVIOUS())
                with b.when(below(0, first + step)):
                    self._release(count + s.stages - 1)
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
