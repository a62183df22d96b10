"""The columns stage: one reduction over outer axes, as in a mean over an image's pixels for each channel.

Threads side by side read neighbouring columns, and a team shares each column's length.
"""

import math
from dataclasses import dataclass

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.index import below, minimum
from autotune.codegen.lowering import IDENTITIES, Lowering, lane_index, spread
from autotune.codegen.profile import Profile
from autotune.language.expr import Tensor, reductions
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div

_UNROLL = 8
_FAN_IN = 8  # partial results that a thread combines between two barriers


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
            shared_bytes=4 * threads * self.vector,
            registers=24 + self.vector * 3,
            math_cycles=(steps * (2 * self.vector + 8) + 8 * self.vector + 30) * threads / 128,
            cache_bytes=total_bytes / blocks * max(1, 64 / (access * self.across)),
            memory_bytes=total_bytes,
            round_trips=1 + ceil_div(steps, _UNROLL) + math.log(self.team, _FAN_IN) / 4,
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
        total = b.variable("total", ir.Literal(IDENTITIES[node.op], ir.Type("float32", lanes)))
        b.await_inputs()
        with b.loop("step", ceil_div(node.length, self.team), unroll=_UNROLL) as step:
            lowering, depth = Lowering(b, lanes), step * self.team + member
            [value] = lowering.values(node.body, [point | spread(depth, node.axes)])
            value = lowering.masked(value, below(depth, node.length), IDENTITIES[node.op])
            b.assign(total, ir.apply(node.op, total, value))
        b.release_next_kernel("end")
        meeting, left = b.shared("meeting", "float32", threads * lanes), self.team
        while left > 1:
            with b.when(below(member, left)):
                b.store(meeting, b.thread * lanes, total)
            b.barrier()
            parts, left = min(left, _FAN_IN), ceil_div(left, _FAN_IN)
            with b.when(below(member, left)):
                for part in range(1, parts):
                    theirs = b.load(meeting, (b.thread + part * left * self.across) * lanes, lanes, "float32")
                    b.assign(total, ir.apply(node.op, total, theirs))
        with b.when(below(member, 1) & below(position, self._vectors)):
            lowering = Lowering(b, lanes, given={node: total})
            lowering.write(output[output.axes], point, lowering.values(output.body, [point])[0])
        return b
