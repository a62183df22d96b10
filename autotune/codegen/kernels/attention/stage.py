"""What the stages have in common that give each tile of queries a block of its own."""

from dataclasses import dataclass
from functools import cached_property

from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.kernels.attention.work import Tiling
from autotune.language.expr import Tensor
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import estimate


@dataclass(frozen=True)
class Tiled:
    """The tiling's fields stand here, where the cost model sees them."""

    problem: Attention
    rows: int
    tile_kv: int
    heads: int
    splits: int
    longest_first: bool

    @property
    def queries(self) -> int:
        return self.rows // self.heads

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(self.problem, self.queries, self.tile_kv, self.heads, self.splits, self.longest_first)

    @property
    def output(self) -> Tensor:
        return self.tiling.output

    @property
    def key_bytes(self) -> int:
        """Of a key and its value."""
        return (self.problem.depth.extent + self.problem.column.extent) * self.problem.size

    @property
    def useful(self) -> float:
        queries = estimate(self.problem.query.extent)
        return queries * self.heads / (ceil_div(queries, self.queries) * self.rows)

    def unevenness(self, at_once: int) -> float:
        """How much longer the kernel takes because some tiles see more keys than others."""
        mean, most = self.tiling.steps()
        longest = most / mean / ceil_div(estimate(self.tiling.tiles), at_once)
        return 1 if mean == most else max(longest, 1 if self.longest_first else 1 + longest / 2)
