"""The core for few rows: both operands stream along k, which threads and lanes share out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.gemm.epilogue import Epilogue, Known
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.long_sums import summing_loop
from autotune.codegen.lowering import Lowering, Point, lane_index, locate, spread
from autotune.codegen.profile import Profile, require
from autotune.codegen.targets import ptx_hopper
from autotune.codegen.tiles.block_reduce import BlockReduction, across_lanes, shared_parts
from autotune.codegen.tiles.codes import RUN_WORDS, Coded, per_word
from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.scheduler import Tile, TileOrder
from autotune.language.expr import Access, Expr, Tensor, accesses, operands
from autotune.spec.device import DeviceInfo
from autotune.spec.index import Index, below, minimum
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import smaller


def run_of(operand: Operand, vector: int) -> int:
    """A thread's share of a step. Codes are read a run of words at a time."""
    return per_word(operand.code_type) * RUN_WORDS if isinstance(operand, Coded) else vector


def _prefetch(b: Builder, reads: Iterable[Expr], point: Point) -> None:
    for read in reads:
        if isinstance(read, Access) and not (read.data_indices or read.tensor.by_value):
            offset, is_inside = locate(read, point)
            with b.when(is_inside):
                b.emit(ptx_hopper.PREFETCH_LINE(b.memory(read.tensor).pointer(offset)))


@dataclass(frozen=True)
class SmallBatch:
    kernel_name: ClassVar[str] = "contraction_reduction"

    problem: Contraction
    rows: int  # for a thread
    columns: int
    tile_k: int  # threads that share a sum
    teams: int  # of `tile_k` threads in a block, each with its own columns
    vector: int
    unroll: int
    splits: int
    prefetch: int = 0  # steps of b fetched into L2 while the kernel ahead still runs

    @property
    def output(self) -> Tensor:
        return self.problem.output

    @property
    def _order(self) -> TileOrder:
        all_rows = ceil_div(self.problem.m, self.rows)  # neighbouring blocks share b, the larger operand
        return TileOrder.of(self.problem.extents, self.rows, self.columns * self.teams, self.splits, band=all_rows)

    @property
    def _width(self) -> int:
        """A thread's accumulators for each row. Every team adds up the row's own sums for itself."""
        return self.columns + len(self.problem.row_sums)

    @property
    def _run(self) -> int:
        return run_of(self.problem.b, self.vector)

    @property
    def _steps(self) -> int:
        return ceil_div(self.problem.k, self.tile_k * self._run * self.splits)

    @property
    def _team(self) -> int:
        """Its threads."""
        return self.tile_k

    def _parts(self, device: DeviceInfo) -> int:
        """Of a sum, that meet in shared memory."""
        return shared_parts(device, self.tile_k) if self.tile_k > 1 else 0

    def _costs(self, device: DeviceInfo) -> tuple[int, float]:
        """A thread's registers, and a block's cycles."""
        p, steps, outputs = self.problem, self._steps, self.rows * self._width
        run = self.vector if device.is_cpu else min(self.vector, p.a.run, p.b.run)
        loads = (self.rows + self.columns) * self.vector / run
        if device.is_cpu:
            vectors = ceil_div(self.vector, device.vector_lanes)
            registers = (outputs + min(self.rows, self.columns) + 1) * vectors
            require(registers <= 32, "too many vector registers")
            return registers, steps * max(4, outputs / 2, loads) * vectors + outputs * 30
        in_flight = int(self.columns * self._run * self.unroll * p.b.bytes_per_element) // 4
        work = max(outputs * self.vector * 1.2, loads * run * p.b.size * 1.5)
        work = (work + 3.6 * self.columns * self.vector * isinstance(p.b, Coded)) * self._run / self.vector
        cycles = (steps * work + outputs * 25) * self.tile_k * self.teams / 128 + self._parts(device) * 4
        return 24 + outputs + self.columns * self.vector + in_flight, cycles

    @property
    def traits(self) -> dict[str, int]:
        return self.problem.traits

    def profile(self, device: DeviceInfo) -> Profile:
        p, order, steps, threads = self.problem, self._order, self._steps, self._team * self.teams
        require(self.columns >= p.fold, "a thread with half a pair")
        require(self.splits == 1 or not p.row_sums, "a split with only part of a row's sums")
        require(device.kind != "cuda" or threads % 32 == 0, "a block of part of a warp")
        require((self.splits - 1) * steps * self.tile_k * self._run < p.k, "a split with no work")
        run = self.vector if device.is_cpu else min(self.vector, p.a.run, p.b.run)
        registers, cycles = self._costs(device)
        return Profile(
            blocks=order.tiles,
            threads=threads,
            shared_bytes=4 * self.rows * self._width * self.teams * self._parts(device),
            registers=registers,
            math_cycles=cycles,
            cache_bytes=p.k
            / self.splits
            * (p.b.bytes_per_element * self.columns * self.teams + p.a.size * self.rows / 2),
            memory_bytes=p.memory_bytes,
            round_trips=ceil_div(steps, self.unroll) + 1,
            useful=p.useful(order.tiles, self.rows, self.columns * self.teams, steps * self.tile_k * self._run),
            access_bytes=run * p.b.size,
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        p, order = self.problem, self._order
        b = Builder(self.kernel_name, device, order.tiles, self._team * self.teams, overlap)
        tile, (team, member), accumulators = order.tile(b, b.block), self._place(b), self._accumulators(b)
        stride, terms = self.tile_k * self._run, self._run // accumulators.element.lanes
        first = tile.split * self._steps * stride + member * self._run
        if self.prefetch:
            with b.loop("step", smaller(self._steps, self.prefetch), unroll=1) as step:
                self._prefetch(b, tile, team, first + step * stride)
        if isinstance(p.b, Coded) and device.kind == "cuda":
            self._prefetch_epilogue(b, tile)
        b.await_inputs()
        held = self._held(b, tile) if device.kind == "cuda" else {}
        whole = self._steps if self.splits > 1 else p.k // stride  # unsplit, only a last step needs checks
        if whole:
            with summing_loop(b, "step", whole, self.unroll, accumulators, terms) as step:
                self._step(b, tile, team, first + step * stride, accumulators)
        if whole != self._steps:
            self._step(b, tile, team, first + whole * stride, accumulators)
        b.release_next_kernel("end")
        self._combine(b, tile, team, member, accumulators, held)
        return b

    def _place(self, b: Builder) -> tuple[Index, Index]:
        """A thread's team, and its place along k."""
        return b.index("team", b.thread // self.tile_k), b.index("member", b.thread % self.tile_k)

    def _accumulators(self, b: Builder) -> ir.Memory:
        """A CPU keeps one in each lane; a GPU thread has no lanes, and chains its multiply-adds."""
        element = ir.Type(self.problem.accumulator, self.vector if b.device.is_cpu else 1)
        return b.registers("acc", element, self.rows * self._width, zeroed=True)

    def _own_columns(self, b: Builder) -> Iterator[Index]:
        """Those of its team's that a thread reads."""
        return b.unrolled("j", self.columns)

    def _column(self, tile: Tile, team: Index, j: Index) -> Index:
        return (tile.column * self.teams + team) * self.columns + j

    def _prefetch(self, b: Builder, tile: Tile, team: Index, k: Index) -> None:
        """L2 is coherent, so this is safe even if the kernel ahead is still writing b."""
        weights = self.problem.b
        reads = [weights.access, *(weights.factors[:1] if isinstance(weights, Coded) else ())]
        for j in self._own_columns(b):
            column = minimum(self._column(tile, team, j), weights.extent - 1)
            with b.when(below(k, weights.k)):
                _prefetch(b, reads, weights.point(tile.batch, column, k))

    def _prefetch_epilogue(self, b: Builder, tile: Tile) -> None:
        """The lines' scales would come from memory when all else is done."""
        p, width = self.problem, self.columns * self.teams // self.problem.fold
        reads = [each for each in p.epilogue_reads if set(p.column_axes).issuperset(each.free_axes)]
        for column in b.in_turns("column", width) if reads else ():
            _prefetch(b, reads, spread(minimum(tile.column * width + column, p.n // p.fold - 1), p.column_axes))

    def _step(self, b: Builder, tile: Tile, team: Index, k: Index, accumulators: ir.Memory) -> None:
        for piece in b.unrolled("piece", self._run // self.vector):
            self._multiply(b, tile, team, k + piece * self.vector, accumulators)

    def _multiply(self, b: Builder, tile: Tile, team: Index, k: Index, accumulators: ir.Memory) -> None:
        p, (dtype, lanes) = self.problem, accumulators.element
        k += lane_index(self.vector)

        def point(operand: Operand, position: Index) -> Point:
            return operand.point(tile.batch, minimum(position, operand.extent - 1), k)

        def read(operand: Operand, position: Index) -> ir.Value:
            value = operand.read(Lowering(b, self.vector), point(operand, position), dtype, below(k, p.k))
            return ir.splat(value, self.vector)

        def add(total: ir.Load, *factors: ir.Value) -> None:
            for first in range(0, self.vector, lanes):
                op = "fma" if len(factors) == 2 else "add"
                b.assign(total, ir.apply(op, *(ir.lanes(each, first, lanes) for each in factors), total))

        right = b.registers("right", ir.Type(dtype, self.vector), self.columns)
        for j in b.unrolled("j", self.columns):
            b.assign(right[j], read(p.b, self._column(tile, team, j)))
        for i in b.unrolled("i", self.rows):
            left = b.let("left", read(p.a, row := tile.row * self.rows + i))
            for j in b.unrolled("j", self.columns):
                add(accumulators[i * self._width + j], left, right[j])
            for place, node in enumerate(p.row_sums, self.columns):
                lowering = Lowering(b, self.vector)
                factors = (lowering.values(each, [point(p.a, row)], dtype)[0] for each in operands(node.body, "mul"))
                add(accumulators[i * self._width + place], *(ir.splat(each, self.vector) for each in factors))

    def _reduced(self, b: Builder, team: Index, member: Index, accumulators: ir.Memory) -> BlockReduction:
        """With every thread's parts offered. A row of its slots has each team's in turn."""
        own, zero = self._width, ir.Literal(0, ir.Type(self.problem.accumulator))
        reduction = BlockReduction(b, "add", zero, self.rows * own * self.teams, self.tile_k, dealt=True)
        for i in b.unrolled("i", self.rows * own):
            slot = (i // own * self.teams + team) * own + i % own
            reduction.offer(slot, member, across_lanes("add", accumulators[i]))
        return reduction

    def _held(self, b: Builder, tile: Tile) -> Known:
        """What the epilogue reads for a thread's one output. The main loop hides the wait for it."""
        p, width = self.problem, self.columns * self.teams // self.problem.fold
        if self.rows * width > b.function.threads:
            return {}
        indices = (index for own in p.targets for place in own for index in place.data_indices)
        reads = dict.fromkeys([*p.epilogue_reads, *(read for index in indices for read in accesses(index))])
        epilogue, is_used = Epilogue(b, p, tile), below(b.thread, self.rows * width)
        point = epilogue.point(tile.row * self.rows + b.thread // width, tile.column * width + b.thread % width)
        own = {read: Lowering(b).read(read, point, guard=is_used) for read in reads if read not in epilogue.uniform}
        return {**epilogue.uniform, **{read: ir.cast(value, read.dtype.accumulator) for read, value in own.items()}}

    def _combine(
        self, b: Builder, tile: Tile, team: Index, member: Index, accumulators: ir.Memory, held: Known
    ) -> None:
        p, own, width = self.problem, self._width, self.columns * self.teams
        epilogue, pitch = Epilogue(b, p, tile, uniform=held), own * self.teams
        reduction = self._reduced(b, team, member, accumulators)
        reduction.meet()
        for slot in b.in_turns("slot", self.rows * width // p.fold):
            row, column = slot * p.fold // width, slot * p.fold % width
            first = row * pitch + (column // self.columns * own + column % self.columns).recombined()
            sums = ir.join([reduction.total(first.recombined() + half) for half in range(p.fold)])
            row_sums: Known = {
                node: reduction.total(row * pitch + j) for j, node in enumerate(p.row_sums, self.columns)
            }
            epilogue.finish_one(tile.row * self.rows + row, tile.column * width + column, sums, row_sums)
            epilogue.finish_row(tile.row * self.rows + row, tile.column * width + column, row_sums)
