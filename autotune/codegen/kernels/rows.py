"""The rows stage: a team of threads does all of a row's reductions, then the elements that use them.

It serves softmax, normalisations and plain reductions. A row short enough stays in registers between passes.
It can also write a row's statistics, such as the scale of its codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.long_sums import summing_loop
from autotune.codegen.lowering import Lowering, identity, lane_index, spread
from autotune.codegen.profile import MOST_STATEMENTS, Profile, require
from autotune.codegen.tiles.block_reduce import BlockReduction, across_lanes, shared_parts
from autotune.language.expr import Axis, Call, Expr, Reduce, Tensor, accesses, reductions, volume
from autotune.language.linear import address, linear_indices
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Index, below, minimum
from autotune.spec.integers import ceil_div, dense_strides
from autotune.spec.sizes import highest


class RowShape(NamedTuple):
    passes: list[Reduce]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    longest: int
    operations: int
    is_contiguous: bool  # whether a pass reads neighbouring memory
    sources: tuple[Tensor, ...]


@lru_cache(maxsize=256)
def row_shape(output: Tensor, statistics: tuple[Tensor, ...] = ()) -> RowShape:
    assert output.body is not None
    passes = list(dict.fromkeys(node for each in (output, *statistics) for node in reductions(each.body)))
    sources = tuple(dict.fromkeys(source for each in (output, *statistics) for source in each.sources))
    rows = tuple(axis for axis in output.axes if any(axis in node.free_axes for node in passes))
    columns = tuple(axis for axis in output.axes if axis not in rows)
    operations = sum(isinstance(node, Call) and not node.is_index for node in output.body.walk())
    inner = next((axis for axis in reversed(passes[0].axes) if axis.extent > 1), passes[0].axes[0])
    forms = [(linear_indices(read), dense_strides(read.tensor.shape)) for read in accesses(passes[0])]
    is_contiguous = all(address(form, strides).steps.get(inner, 0) <= 1 for form, strides in forms if form)
    longest = max(volume(columns), *(node.length for node in passes))
    return RowShape(passes, rows, columns, longest, operations, is_contiguous, sources)


@dataclass(frozen=True)
class Rows:
    output: Tensor
    team: int  # threads for a row
    teams: int
    vector: int
    held: bool  # unroll each pass, so that later ones reuse the first's loads
    statistics: tuple[Tensor, ...] = ()  # further outputs, over the same axes of rows and the same reductions

    def bounded(self, device: DeviceInfo) -> "Rows":
        """With loops after all, where a held row would take an OpenCL compiler seconds."""
        shape = row_shape(self.output, self.statistics)
        loads = len(shape.sources) * (1 if shape.is_contiguous else self.vector)
        statements = ceil_div(shape.longest, self.team * self.vector) * (shape.operations + len(shape.passes) + loads)
        return replace(self, held=False) if device.kind == "opencl" and statements > MOST_STATEMENTS else self

    def profile(self, device: DeviceInfo) -> Profile:
        shape, threads = row_shape(self.output, self.statistics), self.team * self.teams
        require(device.kind != "cuda" or threads % 32 == 0, "a block of part of a warp")
        steps, passes = ceil_div(shape.longest, self.team * self.vector), len(shape.passes) + 1
        require(not self.held or steps * self.vector <= (256 if device.is_cpu else 64), "a row too long to hold")
        parts, blocks = shared_parts(device, self.team), ceil_div(volume(shape.rows), self.teams)
        size = max(SIZES[source.dtype] for source in shape.sources or [self.output])
        total_bytes = sum(each.nbytes for each in (self.output, *self.statistics, *shape.sources))
        access = self.vector * size if shape.is_contiguous else size
        work: float = steps * (shape.operations + passes) * (1 if device.is_cpu else self.vector)
        work += steps * self.vector * size / access * 4 * (1 if self.held else passes) + passes * (20 + 2 * parts)
        return Profile(
            blocks=blocks,
            threads=threads,
            shared_bytes=sum(identity(node).type.nbytes for node in shape.passes) * parts * self.teams
            if parts > 1
            else 0,
            registers=24 + self.vector * (steps + 1 if self.held else 3),
            math_cycles=work if device.is_cpu else work * threads / 128,
            cache_bytes=total_bytes / blocks * (1 if self.held else passes / 2) * (1 if shape.is_contiguous else 8),
            memory_bytes=total_bytes,
            round_trips=2 if self.held else passes * ceil_div(steps, 4),
            useful=shape.longest / (steps * self.team * self.vector),
            access_bytes=access,
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        output, shape = self.output, row_shape(self.output, self.statistics)
        assert output.body is not None
        count = volume(shape.rows)
        b = Builder(f"rows_{output.name}", device, ceil_div(count, self.teams), self.team * self.teams, overlap)
        team, member = b.index("team", b.thread // self.team), b.index("member", b.thread % self.team)
        # A team past the last row repeats it, since all threads must reach the barriers.
        row = spread(b.index("row", minimum(b.block * self.teams + team, count - 1)), shape.rows)
        totals: dict[Expr, ir.Value] = {}
        shared_loads = Lowering(b, self.vector, given=totals)

        def sweep(length: int, *accumulators: ir.Name) -> Iterator[tuple[Lowering, list[Index]]]:
            stride = self.team * self.vector
            steps, first = ceil_div(length, stride), member * self.vector + lane_index(self.vector)
            if self.held:
                yield shared_loads, [first + step * stride for step in range(highest(steps))]
                return
            with summing_loop(b, "step", steps, 1 if device.is_cpu else 4, accumulators, len(accumulators)) as step:
                yield Lowering(b, self.vector, given=totals), [first + step * stride]

        b.await_inputs()
        for node in shape.passes:
            start, total = identity(node), b.variable("partial", identity(node, self.vector))
            for lowering, positions in sweep(node.length, *[total] * (node.op == "add")):
                values = lowering.values(node.body, [row | spread(position, node.axes) for position in positions])
                for position, value in zip(positions, values, strict=True):
                    value = lowering.masked(value, below(position, node.length), start.value)
                    b.assign(total, ir.apply(node.op, total, value))
            reduction = BlockReduction(b, node.op, start, self.teams, self.team)
            totals[node] = reduction.combine(team, member, across_lanes(node.op, total))
        b.release_next_kernel("end")
        with b.when(below(b.block * self.teams + team, count)):
            is_narrow = volume(shape.columns) == 1
            if singles := (*self.statistics, *[output] * is_narrow):
                with b.when(below(member, 1)):
                    single = Lowering(b, given=totals)
                    for each in singles:
                        assert each.body is not None
                        point = dict.fromkeys(each.axes, member * 0) | row
                        single.write(each[each.axes], point, single.values(each.body, [point])[0])
            if is_narrow:
                return b
            for lowering, positions in sweep(volume(shape.columns)):
                points = [row | spread(position, shape.columns) for position in positions]
                for point, value in zip(points, lowering.values(output.body, points), strict=True):
                    lowering.write(output[output.axes], point, value)
        return b
