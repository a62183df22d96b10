"""The keys of one step, as a CPU's work-item reads them: never beyond the last that counts."""

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.work import Work
from autotune.codegen.lowering import Lowering, lane_index, locate
from autotune.codegen.tiles.vectors import PREFETCH
from autotune.language.expr import Access
from autotune.spec.index import Index, maximum, minimum

_AHEAD = 12  # keys, that are prefetched


class Keys:
    def __init__(self, b: Builder, work: Work, step: Index) -> None:
        self._b, self._work, self._problem = b, work, work.tiling.problem
        self.last_query = minimum(work.query + work.queries, self._problem.query.extent) - 1
        self.first = b.index("first_key", work.key(step))
        self.count = b.index("keys", maximum(minimum(work.end(self.last_query) - self.first, work.tiling.keys), 0))

    def key(self, number: Index) -> Index:
        """Of a number below the count."""
        return self._b.index("key", self.first + number, self._problem.key.extent)

    def nearest(self, number: Index) -> Index:
        """Numbers from the count on repeat the last key."""
        return self.key(minimum(number, maximum(self.count - 1, 0)))

    def read(self, access: Access, key: Index, along: Index, lanes: int) -> ir.Value:
        """Of k or v."""
        p, at = self._problem, along + lane_index(lanes)
        point = self._work.site | {p.key: key, p.depth: at, p.column: at}
        if not access.data_indices:
            offset, _ = locate(access, point | {p.key: key + _AHEAD, p.depth: along, p.column: along})
            self._b.emit(PREFETCH(self._b.memory(access.tensor).pointer(offset)))
        return Lowering(self._b, lanes).read(access, point, "float32")
