"""The rows stage: a team of threads does all of a row's reductions, then the elements that use them.

It serves softmax, normalisations and plain reductions. A row short enough stays in registers between passes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.cross_thread import across_lanes, across_warp, warp_part
from autotune.codegen.index import Index, below, minimum
from autotune.codegen.lowering import IDENTITIES, Lowering, lane_index, spread
from autotune.codegen.profile import Profile, require
from autotune.language.expr import Axis, Call, Expr, Reduce, Tensor, accesses, reductions, volume
from autotune.language.linear import address, linear_indices
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div, dense_strides


class RowShape(NamedTuple):
    passes: list[Reduce]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    longest: int
    operations: int
    is_contiguous: bool  # whether a pass reads neighbouring memory


@lru_cache(maxsize=256)
def row_shape(output: Tensor) -> RowShape:
    assert output.body is not None
    passes = reductions(output.body)
    rows = tuple(axis for axis in output.axes if any(axis in node.free_axes for node in passes))
    columns = tuple(axis for axis in output.axes if axis not in rows)
    operations = sum(isinstance(node, Call) and not node.is_index for node in output.body.walk())
    inner = next((axis for axis in reversed(passes[0].axes) if axis.extent > 1), passes[0].axes[0])
    forms = [(linear_indices(read), dense_strides(read.tensor.shape)) for read in accesses(passes[0])]
    is_contiguous = all(address(form, strides).steps.get(inner, 0) <= 1 for form, strides in forms if form)
    return RowShape(passes, rows, columns, max(volume(columns), *(n.length for n in passes)), operations, is_contiguous)


@dataclass(frozen=True)
class Rows:
    output: Tensor
    team: int  # threads for a row
    teams: int
    vector: int
    held: bool  # unroll each pass, so that later ones reuse the first's loads

    def profile(self, device: DeviceInfo) -> Profile:
        shape, threads = row_shape(self.output), self.team * self.teams
        require(device.kind != "cuda" or threads % 32 == 0, "a block of part of a warp")
        steps, passes = ceil_div(shape.longest, self.team * self.vector), len(shape.passes) + 1
        require(not self.held or steps * self.vector <= (256 if device.is_cpu else 64), "a row too long to hold")
        parts, blocks = self.team // warp_part(device, self.team), ceil_div(volume(shape.rows), self.teams)
        size = max(SIZES[source.dtype] for source in self.output.sources or [self.output])
        total_bytes = self.output.nbytes + sum(source.nbytes for source in self.output.sources)
        access = self.vector * size if shape.is_contiguous else size
        work: float = steps * (shape.operations + passes) * (1 if device.is_cpu else self.vector)
        work += steps * self.vector * size / access * 4 * (1 if self.held else passes) + passes * (20 + 2 * parts)
        return Profile(
            blocks=blocks,
            threads=threads,
            shared_bytes=4 * len(shape.passes) * parts * self.teams if parts > 1 else 0,
            registers=24 + self.vector * (steps + 1 if self.held else 3),
            math_cycles=work if device.is_cpu else work * threads / 128,
            cache_bytes=total_bytes / blocks * (1 if self.held else passes / 2) * (1 if shape.is_contiguous else 8),
            memory_bytes=total_bytes,
            round_trips=2 if self.held else passes * ceil_div(steps, 4),
            useful=shape.longest / (steps * self.team * self.vector),
            access_bytes=access,
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        output, shape = self.output, row_shape(self.output)
        assert output.body is not None
        count = volume(shape.rows)
        b = Builder(f"rows_{output.name}", device, ceil_div(count, self.teams), self.team * self.teams, overlap)
        team, member = b.index("team", b.thread // self.team), b.index("member", b.thread % self.team)
        # A team past the last row repeats it, since all threads must reach the barriers.
        row = spread(b.index("row", minimum(b.block * self.teams + team, count - 1)), shape.rows)
        totals: dict[Expr, ir.Value] = {}
        shared_loads = Lowering(b, self.vector, given=totals)

        def sweep(length: int) -> Iterator[tuple[Lowering, list[Index]]]:
            stride = self.team * self.vector
            steps, first = ceil_div(length, stride), member * self.vector + lane_index(self.vector)
            if self.held:
                yield shared_loads, [first + step * stride for step in range(steps)]
                return
            with b.loop("step", steps, unroll=1 if device.is_cpu else 4) as step:
                yield Lowering(b, self.vector, given=totals), [first + step * stride]

        b.await_inputs()
        for node in shape.passes:
            identity = IDENTITIES[node.op]
            total = b.variable("partial", ir.Literal(identity, ir.Type("float32", self.vector)))
            for lowering, positions in sweep(node.length):
                values = lowering.values(node.body, [row | spread(position, node.axes) for position in positions])
                for position, value in zip(positions, values, strict=True):
                    b.assign(
                        total, ir.apply(node.op, total, lowering.masked(value, below(position, node.length), identity))
                    )
            totals[node] = self._across_team(b, node.op, across_lanes(node.op, total), team, member)
        b.release_next_kernel("end")
        with b.when(below(b.block * self.teams + team, count)):
            if volume(shape.columns) == 1:
                with b.when(below(member, 1)):
                    point, single = row | spread(member * 0, shape.columns), Lowering(b, given=totals)
                    single.write(output[output.axes], point, single.values(output.body, [point])[0])
                return b
            for lowering, positions in sweep(volume(shape.columns)):
                points = [row | spread(position, shape.columns) for position in positions]
                for point, value in zip(points, lowering.values(output.body, points), strict=True):
                    lowering.write(output[output.axes], point, value)
        return b

    def _across_team(self, b: Builder, op: str, value: ir.Value, team: Index, member: Index) -> ir.Value:
        together = warp_part(b.device, self.team)
        value, parts = across_warp(b, op, value, together), self.team // together
        if parts == 1:
            return value
        meeting = b.shared("meeting", "float32", parts * self.teams)
        with b.when(below(member % together, 1)):
            b.assign(meeting[team * parts + member // together], value)
        b.barrier()
        total = b.variable("total", ir.Literal(IDENTITIES[op]))
        with b.loop("part", parts) as part:
            b.assign(total, ir.apply(op, total, meeting[team * parts + part]))
        return total
