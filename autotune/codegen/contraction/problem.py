"""A contraction: `output = tail(sum over depth of a * b)`, with its axes sorted by which operands use them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from autotune.codegen.index import Index
from autotune.codegen.lowering import Point, spread
from autotune.language.expr import Access, Axis, Call, Reduce, Tensor, accesses, reductions, substitute, total, volume
from autotune.language.linear import address, linear_indices, stays_inside
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div, dense_strides, power_of_two_in

_SLOW_CALLS = {"exp": 5, "div": 7, "tanh": 16, "erf": 20}


@dataclass(frozen=True, eq=False)
class Operand:
    """The access holds the address and the validity. A value transform is done by packing."""

    access: Access
    axes: tuple[Axis, ...]  # the rows of a, or the columns of b
    depth: tuple[Axis, ...]
    panel: int = 0  # if packed in panels: this many of `axes` lie side by side

    @property
    def tensor(self) -> Tensor:
        return self.access.tensor

    @cached_property
    def size(self) -> int:
        return SIZES[self.tensor.dtype]

    @cached_property
    def extent(self) -> int:
        return volume(self.axes)

    @cached_property
    def is_padded(self) -> bool:
        forms = linear_indices(self.access)
        return forms is not None and not stays_inside(forms, self.tensor.shape)

    @cached_property
    def run(self) -> int:
        """The widest aligned vector, up to 16 elements: along `axes` in a panel, otherwise along the depth."""
        forms = linear_indices(self.access)
        if self.panel or forms is None:
            return power_of_two_in(self.panel or 1, 16)
        inner = next((axis for axis in reversed(self.depth) if axis.extent > 1), None)
        where = address(forms, dense_strides(self.tensor.shape))
        if inner is None or where.steps[inner] != 1:
            return 1
        for form, extent in zip(forms, self.tensor.shape, strict=True):
            if inner in form.steps and not stays_inside([form], (extent,)):
                return 1
        others = (step for axis, step in where.steps.items() if axis is not inner and axis.extent > 1)
        return power_of_two_in(math.gcd(inner.extent, where.start, *others), 16)

    def point(self, batch: Point, position: Index, depth: Index) -> Point:
        return batch | spread(position, self.axes) | spread(depth, self.depth)


class Extents(NamedTuple):
    """Of what a core cuts into tiles."""

    batch: int
    m: int
    n: int

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batch * ceil_div(self.m, tile_m) * ceil_div(self.n, tile_n)


@dataclass(frozen=True, eq=False)
class Contraction:
    output: Tensor
    sum: Reduce  # the node of the output's body that a core computes
    batch_axes: tuple[Axis, ...]
    a: Operand
    b: Operand
    packed: tuple[tuple[Tensor, int | None], ...] = ()  # to compute first, each with the axis it is transposed from

    @staticmethod
    @lru_cache(maxsize=256)
    def of(output: Tensor) -> "Contraction":
        assert output.body is not None
        [node] = reductions(output.body)
        assert isinstance(node.body, Call) and node.body.op == "mul"
        a, b = node.body.args
        assert isinstance(a, Access) and isinstance(b, Access)
        rows = tuple(axis for axis in output.axes if axis not in b.free_axes)
        columns = tuple(axis for axis in output.axes if axis not in a.free_axes and axis not in rows)
        batch = tuple(axis for axis in output.axes if axis not in rows + columns)
        return Contraction(output, node, batch, Operand(a, rows, node.axes), Operand(b, columns, node.axes))

    @cached_property
    def batch(self) -> int:
        return volume(self.batch_axes)

    @property
    def m(self) -> int:
        return self.a.extent

    @property
    def n(self) -> int:
        return self.b.extent

    @cached_property
    def k(self) -> int:
        return volume(self.a.depth)

    @cached_property
    def extents(self) -> Extents:
        return Extents(self.batch, self.m, self.n)

    @property
    def channels(self) -> int:
        """The innermost run of the depth."""
        return self.a.depth[-1].extent

    @property
    def taps(self) -> int:
        """How many such runs the depth has."""
        return self.k // self.channels

    @cached_property
    def tail_reads(self) -> list[Access]:
        assert self.output.body is not None
        return accesses(self.output.body, skip=self.sum)

    @cached_property
    def tail_instructions(self) -> int:
        """For one element, in the time that they keep a GPU busy."""
        assert self.output.body is not None
        calls = (node for node in self.output.body.walk(self.sum) if isinstance(node, Call) and not node.is_index)
        return sum(_SLOW_CALLS.get(node.op, 1) for node in calls)

    @cached_property
    def memory_bytes(self) -> int:
        operands = (min(side.tensor.nbytes, self.batch * side.extent * self.k * side.size) for side in (self.a, self.b))
        return sum(operands) + self.output.nbytes + sum(read.tensor.nbytes for read in self.tail_reads)

    def useful(self, tiles: float, tile_m: int, tile_n: int, depth: int) -> float:
        return self.batch * self.m * self.n * self.sum.length / (tiles * tile_m * tile_n * depth)


@lru_cache(maxsize=1024)
def split_depth(problem: Contraction, splits: int) -> tuple[Contraction, Tensor]:
    """The problem that writes `splits` partial sums, and the output that adds them in order and applies the tail."""
    output = problem.output
    assert output.body is not None
    partial = Tensor(
        f"{output.name}_partial", (splits, *output.shape), "float32", (Axis(splits), *output.axes), problem.sum
    )
    part = Axis(splits, "part")
    body = substitute(output.body, {problem.sum: total(partial[part, *output.axes], part)})
    return replace(problem, output=partial), replace(output, body=body)
