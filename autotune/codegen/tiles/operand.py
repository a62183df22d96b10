"""An operand: a read of a tensor, seen as a stack of matrices whose lines run along k."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from autotune.codegen import ir
from autotune.codegen.lowering import Lowering, Point, spread
from autotune.language.expr import Access, Axis, Tensor, volume
from autotune.language.linear import address, linear_indices, stays_inside
from autotune.spec.dtypes import SIZES
from autotune.spec.index import ALWAYS, Guard, Index
from autotune.spec.integers import power_of_two_in
from autotune.spec.sizes import factor_of


@dataclass(frozen=True, eq=False)
class Operand:
    """The access holds the address and the validity. A value transform is done by packing."""

    is_stored: ClassVar[bool] = True  # in memory, so that it can be copied

    access: Access
    batch_axes: tuple[Axis, ...]
    axes: tuple[Axis, ...]  # that count its lines: the rows of a, or the columns of b
    k_axes: tuple[Axis, ...]
    panel: int = 0  # if packed in panels: this many lines lie side by side

    @property
    def tensor(self) -> Tensor:
        return self.access.tensor

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @cached_property
    def size(self) -> int:
        return SIZES[self.dtype]

    @property
    def bytes_per_element(self) -> float:
        """In memory."""
        return self.size

    @cached_property
    def extent(self) -> int:
        return volume(self.axes)

    @cached_property
    def k(self) -> int:
        return volume(self.k_axes)

    @cached_property
    def is_padded(self) -> bool:
        forms = linear_indices(self.access)
        return forms is not None and not stays_inside(forms, self.access.tensor.shape)

    @cached_property
    def run(self) -> int:
        """The widest aligned vector, up to 16 elements: across the lines in a panel, otherwise along k."""
        forms = linear_indices(self.access)
        if self.panel or forms is None:
            return power_of_two_in(self.panel or 1, 16)
        inner = next((axis for axis in reversed(self.k_axes) if axis.extent > 1), None)
        where = address(forms, self.access.tensor.strides)
        if inner is None or where.steps[inner] != 1:
            return 1
        for form, extent in zip(forms, self.access.tensor.shape, strict=True):
            if inner in form.steps and not stays_inside([form], (extent,)):
                return 1
        others = (step for axis, step in where.steps.items() if axis is not inner and axis.extent > 1)
        return power_of_two_in(math.gcd(*map(factor_of, (inner.extent, where.start, *others))), 16)

    def read(self, lowering: Lowering, point: Point, dtype: str | None = None, guard: Guard = ALWAYS) -> ir.Value:
        return lowering.read(self.access, point, dtype, guard)

    def point(self, batch: Index, line: Index, k: Index) -> Point:
        return spread(batch, self.batch_axes) | spread(line, self.axes) | spread(k, self.k_axes)
