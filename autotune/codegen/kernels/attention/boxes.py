"""Attention's tensors as TMA moves them: boxes of lines, one for each key, or for each query and head."""

import math
from functools import lru_cache
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.lowering import Point, lower_index
from autotune.codegen.targets import ptx_hopper
from autotune.language.expr import Access, Axis
from autotune.language.linear import linear
from autotune.spec.dtypes import SIZES
from autotune.spec.program import TensorMap
from autotune.spec.sizes import factor_of

_MOST_AXES = 5


class Boxes(NamedTuple):
    access: Access
    spans: tuple[tuple[Axis, int], ...]  # of a box, the innermost first

    @property
    def _order(self) -> list[int] | None:
        """The tensor's axes, with those that a box spans first."""
        indices, order = self.access.indices, []
        for axis, _ in self.spans:
            own = [at for at, index in enumerate(indices) if axis in index.free_axes]
            if len(own) != 1 or own[0] in order or not (form := linear(indices[own[0]])) or form.steps[axis] != 1:
                return None
            order += own
        return order + [at for at in reversed(range(len(indices))) if at not in order]

    @property
    def nbytes(self) -> int:
        return math.prod(span for _, span in self.spans) * SIZES[self.access.tensor.dtype]

    @lru_cache(maxsize=1024)  # noqa: B019 (configs share most boxes)
    def can_move(self) -> bool:
        """Where an index is more than its axis, no box may reach past that axis's end, into its neighbours."""
        access, order, size = self.access, self._order, SIZES[self.access.tensor.dtype]
        if not order or order[0] != len(order) - 1 or len(order) > _MOST_AXES or size != 2:
            return False
        pairs = zip(self.spans, order, strict=False)
        stays_inside = all(access.indices[at] is axis or axis.extent % span == 0 for (axis, span), at in pairs)
        last = linear(access.indices[-1])
        assert last is not None
        steps = [last.start, *(step for axis, step in last.steps.items() if axis is not self.spans[0][0])]
        is_aligned = not any(factor_of(each) * size % 16 for each in (*access.tensor.strides[:-1], *steps))
        return stays_inside and is_aligned and not access.data_indices and not access.limits

    def parameter(self, b: Builder) -> ir.Pointer:
        tensor, order, size = self.access.tensor, self._order or [], SIZES[self.access.tensor.dtype]
        ends = {at: axis.extent for axis, _ in self.spans for at in order if self.access.indices[at] is axis}
        shape = tuple(ends.get(at, tensor.shape[at]) for at in order)
        box = (*(span for _, span in self.spans), *[1] * (len(order) - len(self.spans)))
        strides = tuple(tensor.strides[at] * size for at in order[1:])
        start = tensor.layout[0] * size if tensor.layout else 0
        recipe = TensorMap(tensor.name, tensor.dtype, shape, strides, box, box[0] * size, start=start)
        return b.tensor_map(tensor, recipe).pointer()

    def copy(self, b: Builder, action: str, point: Point, *rest: ir.Pointer) -> None:
        coordinates = [lower_index(self.access.indices[at], point) for at in self._order or []]
        b.emit(ptx_hopper.tma(action, len(coordinates), False)(self.parameter(b), *coordinates, *rest))
