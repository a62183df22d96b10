"""The knobs of attention on wgmma, and the sizes and shared-memory layout that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autotune.codegen.kernels.attention.boxes import Boxes
from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.kernels.attention.work import Tiling
from autotune.codegen.tiles.specialized import GROUP
from autotune.codegen.tiles.swizzled import box_bytes
from autotune.language.expr import Access, Axis, Tensor
from autotune.spec.integers import ceil_div


@dataclass(frozen=True)
class Side:
    """A tile of one tensor: `count` boxes side by side."""

    boxes: Boxes
    count: int
    lines: int  # that each takes in shared memory

    @property
    def width(self) -> int:
        return self.boxes.spans[0][1]

    @property
    def nbytes(self) -> int:
        return self.count * box_bytes(self.lines, 2 * self.width)


class SharedLayout(NamedTuple):
    """Byte offsets. The queries start at zero."""

    keys: int
    values: int
    staging: int  # zero where it reuses the queries' space
    barriers: int
    end: int


@dataclass(frozen=True)
class WgmmaShape:
    problem: Attention
    groups: int  # of 128 consumer threads, each with its own rows
    group_rows: int
    tile_kv: int
    heads: int
    splits: int
    longest_first: bool
    stages: int  # of keys, and of values
    query_stages: int  # more than one lets a persistent block fetch its next queries early
    resident: int  # blocks on a compute unit
    persistent: bool
    pipelined: bool  # a step's softmax runs beside the last step's second product
    takes_turns: bool  # the groups use the tensor cores one after another
    lazy: bool
    tma_store: bool

    @property
    def output(self) -> Tensor:
        return self.tiling.output

    @property
    def group_queries(self) -> int:
        return self.group_rows // self.heads

    @cached_property
    def tiling(self) -> Tiling:
        queries = self.groups * self.group_queries
        return Tiling(self.problem, queries, self.tile_kv, self.heads, self.splits, self.longest_first)

    @property
    def has_producer(self) -> bool:
        """If all the loads fit at once, a consumer starts them."""
        return self.persistent or self.tiling.most_steps > self.stages

    @property
    def lends_registers(self) -> bool:
        return self.has_producer and self.groups > 1 and self.resident == 1

    @property
    def threads(self) -> int:
        return self.groups * GROUP + (GROUP if self.lends_registers else 32 * self.has_producer)

    def _side(self, access: Access, inner: Axis, of_keys: bool) -> Side:
        p, width = self.problem, next(width for width in (16, 32, 64) if width >= min(64, inner.extent))
        width = 32 if inner.extent == 96 else width
        heads = ((p.head, self.heads),) if p.head and self.heads > 1 else ()
        lines = ((p.key, self.tile_kv),) if of_keys else (*heads, (p.query, self.group_queries))
        boxes = Boxes(access, ((inner, width), *lines))
        return Side(boxes, ceil_div(inner.extent, width), self.tile_kv if of_keys else self.group_rows)

    @cached_property
    def sides(self) -> tuple[Side, Side, Side, Side]:
        """Of q, k, v and the output."""
        p = self.problem
        q, out = self._side(p.q, p.depth, False), self._side(p.output[p.output.axes], p.column, False)
        return q, self._side(p.k, p.depth, True), self._side(p.v, p.column, True), out

    @cached_property
    def layout(self) -> SharedLayout:
        q, k, v, out = (side.nbytes for side in self.sides)
        keys = self.query_stages * self.groups * q
        values = keys + self.stages * k
        operands = values + self.stages * v
        staging = operands if self.tma_store and (self.persistent or out != q) else 0
        barriers = operands + self.groups * out * bool(staging)
        return SharedLayout(keys, values, staging, barriers, barriers + 16 * (self.query_stages + 2 * self.stages))
