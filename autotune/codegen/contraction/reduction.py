"""The core for few rows: both operands stream along the depth, which threads and lanes share out."""

from dataclasses import dataclass

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.contraction.epilogue import Epilogue
from autotune.codegen.contraction.order import Tile, TileOrder
from autotune.codegen.contraction.problem import Contraction, Operand
from autotune.codegen.cross_thread import across_lanes, across_warp, warp_part
from autotune.codegen.index import Index, below, minimum
from autotune.codegen.lowering import Lowering, lane_index, spread
from autotune.codegen.profile import Profile, require
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div


@dataclass(frozen=True)
class Reduction:
    problem: Contraction
    rows: int  # for a thread
    columns: int
    tile_k: int  # threads that share a sum
    teams: int  # of `tile_k` threads in a block, each with its own columns
    vector: int
    unroll: int
    splits: int

    @property
    def output(self) -> Tensor:
        return self.problem.output

    @property
    def _order(self) -> TileOrder:
        all_rows = ceil_div(self.problem.m, self.rows)  # neighbouring blocks share b, the larger operand
        return TileOrder.of(self.problem.extents, self.rows, self.columns * self.teams, self.splits, band=all_rows)

    @property
    def _steps(self) -> int:
        return ceil_div(self.problem.k, self.tile_k * self.vector * self.splits)

    def profile(self, device: DeviceInfo) -> Profile:
        p, order = self.problem, self._order
        threads, outputs = self.tile_k * self.teams, self.rows * self.columns
        require(device.kind != "cuda" or threads % 32 == 0, "a block of part of a warp")
        steps, parts = self._steps, self.tile_k // warp_part(device, self.tile_k)
        require((self.splits - 1) * steps * self.tile_k * self.vector < p.k, "a split with no work")
        run = self.vector if device.is_cpu else min(self.vector, p.a.run, p.b.run)
        loads = (self.rows + self.columns) * self.vector / run
        if device.is_cpu:
            registers = (outputs + min(self.rows, self.columns) + 1) * ceil_div(self.vector, device.vector_lanes)
            require(registers <= 32, "too many vector registers")
            cycles = steps * max(4, outputs / 2, loads) * ceil_div(self.vector, device.vector_lanes) + outputs * 30
        else:
            in_flight = self.columns * self.vector * self.unroll * p.b.size // 4
            registers = 24 + outputs + self.columns * self.vector + in_flight
            work = max(outputs * self.vector * 1.2, loads * run * p.b.size * 1.5)
            cycles = (steps * work + outputs * 25) * threads / 128 + parts * 4
        return Profile(
            blocks=order.tiles,
            threads=threads,
            shared_bytes=4 * outputs * self.teams * parts if self.tile_k > 1 else 0,
            registers=registers,
            math_cycles=cycles,
            cache_bytes=p.k / self.splits * p.b.size * (self.columns * self.teams + self.rows / 2),
            memory_bytes=p.memory_bytes,
            round_trips=ceil_div(steps, self.unroll) + 1,
            useful=p.useful(order.tiles, self.rows, self.columns * self.teams, steps * self.tile_k * self.vector),
            access_bytes=run * p.b.size,
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        p, order = self.problem, self._order
        b = Builder("contraction_reduction", device, order.tiles, self.tile_k * self.teams, overlap)
        tile = order.tile(b, b.block)
        team, member = b.index("team", b.thread // self.tile_k), b.index("member", b.thread % self.tile_k)
        # A CPU keeps a sum in each lane; a GPU thread has no lanes, and chains its multiply-adds.
        sum_lanes = self.vector if device.is_cpu else 1
        sums = b.registers("sums", ir.Type("float32", sum_lanes), self.rows * self.columns, zeroed=True)
        b.await_inputs()
        stride = self.tile_k * self.vector
        first = tile.split * self._steps * stride + member * self.vector
        whole = self._steps if self.splits > 1 else p.k // stride  # unsplit, only a last step needs checks
        if whole:
            with b.loop("step", whole, self.unroll) as step:
                self._step(b, tile, team, first + step * stride, sums)
        if whole < self._steps:
            self._step(b, tile, team, first + whole * stride, sums)
        b.release_next_kernel("end")
        self._combine(b, tile, team, member, sums)
        return b

    def _step(self, b: Builder, tile: Tile, team: Index, depth: Index, sums: ir.Memory) -> None:
        p, lanes = self.problem, sums.element.lanes
        depth += lane_index(self.vector)

        def read(operand: Operand, position: Index) -> ir.Value:
            point = operand.point(spread(tile.batch, p.batch_axes), minimum(position, operand.extent - 1), depth)
            value = Lowering(b, self.vector).read(operand.access, point, "float32", below(depth, p.k))
            return ir.splat(value, self.vector)

        right = b.registers("right", ir.Type("float32", self.vector), self.columns)
        for j in b.unrolled("j", self.columns):
            b.assign(right[j], read(p.b, (tile.column * self.teams + team) * self.columns + j))
        for i in b.unrolled("i", self.rows):
            left = read(p.a, tile.row * self.rows + i)
            for j in b.unrolled("j", self.columns):
                total = sums[i * self.columns + j]
                for first in range(0, self.vector, lanes):
                    b.assign(
                        total, ir.apply("fma", ir.lanes(left, first, lanes), ir.lanes(right[j], first, lanes), total)
                    )

    def _combine(self, b: Builder, tile: Tile, team: Index, member: Index, sums: ir.Memory) -> None:
        epilogue, outputs = Epilogue(b, self.problem, tile), self.rows * self.columns
        shuffled, width = warp_part(b.device, self.tile_k), self.columns * self.teams
        parts, count = self.tile_k // shuffled, outputs * self.teams
        partial = b.shared("partial", "float32", count * parts) if self.tile_k > 1 else None
        own = partial or b.registers("totals", ir.FLOAT, count)
        for i in b.unrolled("i", outputs):
            value = across_warp(b, "add", across_lanes("add", sums[i]), shuffled)
            with b.when(below(member % shuffled, 1)):
                slot = i // self.columns * width + team * self.columns + i % self.columns
                b.assign(own[member // shuffled * count + slot], value)
        if partial:
            b.barrier()
        else:
            assert self.teams == 1
        threads = b.function.threads
        with (
            b.loop("turn", ceil_div(count, threads), unroll=1) as turn,
            b.when(below(turn * threads + b.thread, count)),
        ):
            slot = b.index("slot", turn * threads + b.thread, count)
            total = b.variable("total", ir.Literal(0))
            with b.loop("part", parts) as part:
                b.assign(total, ir.apply("add", total, own[part * count + slot]))
            epilogue.finish_one(tile.row * self.rows + slot // width, tile.column * width + slot % width, total)
