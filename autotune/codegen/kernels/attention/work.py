"""Which block takes which queries, and which tiles of keys those see."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import Self

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.problem import Attention, Parts, split_keys
from autotune.codegen.lowering import Lowering, Point, lower_index
from autotune.language.expr import Expr, Tensor
from autotune.spec.index import ALWAYS, Guard, Index, as_index, below, maximum, minimum, unflatten
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import estimate, highest, of

_SAMPLED_QUERIES = 4


@dataclass(frozen=True)
class Tiling:
    problem: Attention
    queries: int  # of a tile
    keys: int
    heads: int  # that share their keys, and lie in a tile as neighbouring rows
    splits: int  # of the keys, among blocks
    longest_first: (
        bool  # all heads' last queries come first; otherwise a head's tiles run together, and share the cache
    )

    @cached_property
    def parts(self) -> Parts | None:
        return split_keys(self.problem, self.splits) if self.splits > 1 else None

    @property
    def output(self) -> Tensor:
        return self.parts.sums if self.parts else self.problem.output

    @cached_property
    def _batch(self) -> list[int]:
        return [axis.extent // (self.heads if axis is self.problem.head else 1) for axis in self.problem.batch_axes]

    @cached_property
    def _rows(self) -> int:
        return ceil_div(self.problem.query.extent, self.queries)

    @cached_property
    def tiles(self) -> int:
        return math.prod(self._batch) * self._rows * self.splits

    @property
    def most_steps(self) -> int:
        return ceil_div(ceil_div(highest(self.problem.key.extent), self.keys), self.splits)

    def steps(self) -> tuple[float, float]:
        """For a tile, by an estimate: the mean and the most."""
        whole, seen = ceil_div(estimate(self.problem.key.extent), self.keys), list(map(estimate, _seen(self.problem)))
        edges = (len(self.problem.begins) + len(self.problem.ends)) * min(
            self.queries, estimate(self.problem.query.extent)
        )
        own = [ceil_div(min(whole, ceil_div(max(1, each + edges // 2), self.keys)), self.splits) for each in seen]
        return sum(own[:-1]) / len(own[:-1]), max(own)

    def work(self, b: Builder, position: Index) -> "Work":
        p = self.problem
        if self.longest_first:
            row, *batch, split = unflatten(position, (self._rows, *self._batch, self.splits))
        else:
            *batch, row, split = unflatten(position, (*self._batch, self._rows, self.splits))
        site = {
            axis: b.index("batch", digit, count) * (self.heads if axis is p.head else 1)
            for axis, digit, count in zip(p.batch_axes, batch, self._batch, strict=True)
        }
        row = b.index("row_tile", row, self._rows)
        query = (self._rows - 1 - row if p.ends else row) * self.queries
        length = reduce(minimum, (_length(b, each, site, p.key.extent) for each in p.lengths), as_index(p.key.extent))
        work = Work(self, site, query, self.queries, b.index("split", split), b.index("length", length))
        first = b.index("first_step", maximum(work.begin(query), 0) // self.keys)
        last = minimum(query + self.queries, p.query.extent) - 1
        steps = b.index("steps", (maximum(work.end(last), 0) + self.keys - 1) // self.keys - first)
        if self.splits > 1:
            share = b.index("share", (maximum(steps, 0) + self.splits - 1) // self.splits)
            first, steps = first + work.split * share, minimum(steps - work.split * share, share)
        # With no key to see it takes one step all the same, in which every score is hidden.
        return replace(work, first=b.index("first", first), steps=b.index("steps", maximum(steps, 1)))

    def rounds(self, b: Builder) -> Iterator[tuple[Index, "Work"]]:
        """This block's tiles, each with the number of those before it. Odd rounds run back, to even out long tiles."""
        blocks = b.function.blocks
        with b.loop("round", ceil_div(self.tiles, blocks), unroll=1) as done:
            position = done * blocks + b.block
            if self.problem.ends and self.longest_first:
                position += done % 2 * (blocks - 1 - 2 * b.block)
            with b.when(below(position, self.tiles)):
                yield done, self.work(b, b.index("position", maximum(position, 0), self.tiles))


@dataclass(frozen=True)
class Work:
    """Rows run through a query's heads first. Those past the last query's are computed, and never stored."""

    tiling: Tiling
    site: Point  # in the batch, with the first of the heads
    query: Index  # the first
    queries: int
    split: Index
    length: Index  # of the keys
    first: Index = as_index(0)  # noqa: RUF009 - it is immutable
    steps: Index = as_index(1)  # noqa: RUF009

    def share(self, number: Index, queries: int) -> Self:
        """Of one of the groups that take that many queries each."""
        return replace(self, query=self.query + number * queries, queries=queries)

    def key(self, step: Index) -> Index:
        return (self.first + step) * self.tiling.keys

    def point(self, row: Index) -> Point:
        p, heads = self.tiling.problem, self.tiling.heads
        head = {p.head: self.site[p.head] + row % heads} if p.head else {}
        return self.site | head | {p.query: self.query + row // heads}

    def owns(self, row: Index) -> Guard:
        return below(row, self.queries * self.tiling.heads)

    def begin(self, query: Index) -> Index:
        return reduce(maximum, self._bounds(self.tiling.problem.begins, query), as_index(0))

    def end(self, query: Index) -> Index:
        return reduce(minimum, self._bounds(self.tiling.problem.ends, query), self.length)

    def sees(self, first_query: Index, last_query: Index, first_key: Index, last_key: Index) -> Guard:
        """Whether all those queries see all those keys."""
        has_begun = below(self.begin(last_query) - 1, first_key) if self.tiling.problem.begins else ALWAYS
        return has_begun & below(last_key, self.end(first_query))

    def _bounds(self, bounds: tuple[Expr, ...], query: Index) -> Iterator[Index]:
        return (lower_index(each, self.site | {self.tiling.problem.query: query}) for each in bounds)


def _length(b: Builder, length: Expr, site: Point, keys: int) -> Index:
    [value] = Lowering(b).values(length, [site])
    low, high = (ir.Literal(end, value.type) for end in (0, highest(keys)))
    return b.index_from(
        "given", ir.cast(ir.apply("minimum", ir.apply("maximum", value, low), high), "int32"), highest(keys) + 1
    )


@lru_cache(maxsize=256)
def _seen(p: Attention) -> list[int]:
    """The keys that a few evenly spread queries see, and then the last one."""
    queries, site = p.query.extent, dict.fromkeys(p.batch_axes, as_index(0))
    samples = [queries * (2 * each + 1) // (2 * _SAMPLED_QUERIES) for each in range(_SAMPLED_QUERIES)]
    points = [site | {p.query: as_index(query)} for query in (*samples, queries - 1)]
    return [
        of(
            reduce(minimum, (lower_index(each, at) for each in p.ends), as_index(p.key.extent))
            - reduce(maximum, (lower_index(each, at) for each in p.begins), as_index(0))
        )
        for at in points
    ]
