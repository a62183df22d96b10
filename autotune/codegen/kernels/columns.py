"""The columns stage: one reduction over outer axes, as in a mean over an image's pixels for each channel.

Threads side by side read neighbouring columns, and a team shares each column's length.
"""

import math
from dataclasses import dataclass

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.long_sums import summing_loop
from autotune.codegen.lowering import Lowering, identity, lane_index, spread
from autotune.codegen.profile import Profile
from autotune.codegen.tiles.block_reduce import BlockReduction
from autotune.language.expr import Tensor, reductions
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.index import below, minimum
from autotune.spec.integers import ceil_div

_UNROLL = 8


@dataclass(frozen=True)
class Columns:
    output: Tensor  # whose last long axis is a multiple of the vector
    vector: int
    across: int  # threads
    team: int  # threads for a column, a power of two

    @property
    def _vectors(self) -> int:
        return self.output.size // self.vector

    def profile(self, device: DeviceInfo) -> Profile:
        [node] = reductions(self.output.body)
        steps, threads = ceil_div(node.length, self.team), self.across * self.team
        blocks = ceil_div(self._vectors, self.across)
        access = self.vector * max(SIZES[source.dtype] for source in self.output.sources)
        total_bytes = self.output.nbytes + sum(source.nbytes for source in self.output.sources)
        return Profile(
            blocks=blocks,
            threads=threads,
            shared_bytes=threads * identity(node, self.vector).type.nbytes,
            registers=24 + self.vector * 3,
            math_cycles=(steps * (2 * self.vector + 8) + 8 * self.vector + 30) * threads / 128,
            cache_bytes=total_bytes / blocks * max(1, 64 / (access * self.across)),
            memory_bytes=total_bytes,
            round_trips=1 + ceil_div(steps, _UNROLL) + math.log2(self.team) / 12,
            useful=node.length / (steps * self.team),
            access_bytes=min(16, access),
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        output, lanes, threads = self.output, self.vector, self.across * self.team
        assert output.body is not None
        [node] = reductions(output.body)
        b = Builder(f"columns_{output.name}", device, ceil_div(self._vectors, self.across), threads, overlap)
        member, position = b.index("member", b.thread // self.across), b.block * self.across + b.thread % self.across
        # A thread past the last column repeats it, since all threads must reach the barriers.
        column = b.index("column", minimum(position, self._vectors - 1))
        point = spread(column * lanes + lane_index(lanes), output.axes)
        start = identity(node, lanes)
        total = b.variable("total", start)
        b.await_inputs()
        with summing_loop(b, "step", ceil_div(node.length, self.team), _UNROLL, [total], node.op == "add") as step:
            lowering, k = Lowering(b, lanes), step * self.team + member
            [value] = lowering.values(node.body, [point | spread(k, node.axes)])
            value = lowering.masked(value, below(k, node.length), start.value)
            b.assign(total, ir.apply(node.op, total, value))
        b.release_next_kernel("end")
        reduction = BlockReduction(b, node.op, start, self.across, self.team, gap=self.across, dealt=True)
        reduction.offer(b.thread % self.across, member, total)
        reduction.meet()
        with b.when(below(member, 1) & below(position, self._vectors)):
            lowering = Lowering(b, lanes, given={node: reduction.total(b.thread % self.across)})
            lowering.write(output[output.axes], point, lowering.values(output.body, [point])[0])
        return b
