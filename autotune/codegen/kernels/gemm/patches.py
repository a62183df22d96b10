"""A convolution's rows as squares of 8 x 8 pixels, so that one fetch of the image serves every tap.

A square's input, border included, lies in shared memory line by line. wgmma reads an operand in runs of eight rows at
any distance from each other, so a tap is only another first address in that patch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.lowering import Point
from autotune.codegen.tiles import tma
from autotune.codegen.tiles.scheduler import Extents
from autotune.language.expr import Axis
from autotune.language.linear import linear_indices
from autotune.spec.index import Index
from autotune.spec.integers import ceil_div

SIDE = 8
SQUARE = SIDE * SIDE
_LONGEST_SIDE = 256  # of a TMA box


def pixel_of(row: Index, axes: Sequence[Axis]) -> Point:
    """Squares at the edge reach beyond the image, and a row past the last square beyond the batch."""
    image, y, x = axes
    square, across, down = row // SQUARE, ceil_div(x.extent, SIDE), ceil_div(y.extent, SIDE)
    return {
        image: square // (across * down),
        y: square // across % down * SIDE + row % SQUARE // SIDE,
        x: square % across * SIDE + row % SIDE,
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class Patches(tma.View):
    """The image. Its rows are those of the squares, and a copy moves one square's patch."""

    width: int
    height: int
    line_step: int  # pixels of the patch from one line of a square to the next

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def rows(self) -> int:
        image, y, x = self.groups[1]
        return image.extent * ceil_div(y.extent, SIDE) * ceil_div(x.extent, SIDE) * SQUARE

    def first_pixel(self, tap: Index) -> Index:
        x, y = self._tap_offsets(tap)
        return y * self.width + x

    def _box(self, inner: int, rows: int) -> tuple[int, ...]:
        return inner, self.width, self.height, 1

    def _coordinates(self, at: Sequence[Index]) -> list[Index]:
        return self._corner(pixel_of(at[1], self.groups[1]), at)


@dataclass(frozen=True, eq=False)
class Squares(tma.View):
    """The output, or a tensor like it. A copy moves one square, less what lies beyond the edges."""

    def _box(self, inner: int, rows: int) -> tuple[int, ...]:
        return tuple(side for group in self.order for side in ((inner,), (SIDE, SIDE, 1), (), (1,))[group])

    def _coordinates(self, at: Sequence[Index]) -> list[Index]:
        pixel = list(reversed(pixel_of(at[1], self.groups[1]).values()))
        return [index for group in self.order for index in (pixel if group == 1 else [at[group]])]


@lru_cache(maxsize=1024)
def patches_of(problem: Contraction) -> Patches | None:
    """None unless a is a window that moves one pixel at a time across, and whose taps overlap."""
    view, forms = tma.operand_view(problem.a), linear_indices(problem.a.access)
    if not view or not view.window or not forms or view.window.stride[0] != 1 or problem.addend:
        return None
    rows = view.groups[1]
    width, height = (
        forms[dim].highest - forms[dim].lowest + 1 + (SIDE - rows[dim].extent) * forms[dim].steps[rows[dim]]
        for dim in (2, 1)
    )
    if max(width, height) > _LONGEST_SIDE or width * height >= SQUARE * problem.taps:
        return None
    line_step = width * view.window.stride[1]
    return Patches(view.access, view.groups, view.shape, view.strides, width=width, height=height, line_step=line_step)


def extents_of(problem: Contraction, patches: Patches | None) -> Extents:
    """Squares have more rows than the image has pixels."""
    return problem.extents._replace(m=patches.rows) if patches else problem.extents


def as_squares(view: tma.View) -> Squares:
    """With the axis of the rows split into x, y and image."""
    image, y, x = view.groups[1]
    at = view.order.index(1)
    step = view.strides[at]
    shape = (*view.shape[:at], x.extent, y.extent, image.extent, *view.shape[at + 1 :])
    strides = (*view.strides[:at], step, step * x.extent, step * x.extent * y.extent, *view.strides[at + 1 :])
    return Squares(view.access, view.groups, shape, strides, view.order)
