"""Describes accesses to the tensor memory accelerator: as boxes of a tensor, or as im2col windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.lowering import Point, lower_index, spread
from autotune.codegen.targets import ptx_hopper
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import Access, Axis, volume
from autotune.language.linear import Linear, address, linear_indices, stays_inside
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Index, as_index, minimum
from autotune.spec.integers import dense_strides
from autotune.spec.program import TensorMap, Window
from autotune.spec.sizes import always_below

_LONGEST_AXIS = (1 << 31) - 1024  # coordinates are 32-bit, and a tile may reach past the end


@dataclass(frozen=True, eq=False)
class View:
    """An access as a stack of matrices: `groups` are its (inner, row, tap, batch) axes."""

    access: Access
    groups: tuple[tuple[Axis, ...], ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    order: tuple[int, ...] = ()  # without a window: the group behind each axis of the map
    window: Window | None = None

    def parameter(self, b: Builder, inner: int, rows: int, is_operand: bool, swizzles: bool = True) -> ir.Pointer:
        """The tensor map for boxes of `rows` x `inner` elements, which it `swizzles` over a row's bytes."""
        tensor = self.access.tensor
        size = SIZES[tensor.dtype]
        dtype = "tf32" if is_operand and tensor.dtype == "float32" else tensor.dtype  # rounds as it loads
        strides = tuple(stride * size for stride in self.strides[1:])
        box, swizzle = self._box(inner, rows), inner * size * swizzles
        recipe = TensorMap(tensor.name, dtype, self.shape, strides, box, swizzle, self.window)
        return b.tensor_map(tensor, recipe).pointer()

    def copy(self, action: str, parameter: ir.Pointer, at: Sequence[Index], *rest: ir.Pointer) -> ir.Invoke:
        """`at` is a position in each group."""
        return ptx_hopper.tma(action, len(self.shape), bool(self.window))(parameter, *self._coordinates(at), *rest)

    def _box(self, inner: int, rows: int) -> tuple[int, ...]:
        return (inner, rows) if self.window else tuple((inner, rows, 1, 1)[group] for group in self.order)

    def _coordinates(self, at: Sequence[Index]) -> list[Index]:
        if not self.window:
            return [at[group] for group in self.order]
        rows = self.groups[1]
        # A block with no rows of its own still loads, and a window that starts outside the image is a fault.
        return [*self._corner(spread(minimum(at[1], volume(rows) - 1), rows), at), *self._tap_offsets(at[2])]

    def _corner(self, pixel: Point, at: Sequence[Index]) -> list[Index]:
        """(channel, x, y, image) of what the first tap of an output pixel reads."""
        _, _, taps, batch = self.groups
        image, y, x, *_ = self.access.indices
        point = pixel | dict.fromkeys(taps, as_index(0))
        channel = at[3] * (self.shape[0] // volume(batch)) + at[0]
        return [channel, *(lower_index(index, point) for index in (x, y, image))]

    def _tap_offsets(self, tap: Index) -> list[Index]:
        """(x, y) from the first tap."""
        _, rows, taps, _ = self.groups
        _, y, x, *_ = self.access.indices
        origin = dict.fromkeys(rows + taps, as_index(0))
        return [lower_index(index, origin | spread(tap, taps)) - lower_index(index, origin) for index in (x, y)]


def _one_stride(where: Linear, axes: Sequence[Axis]) -> int | None:
    """The stride of `axes` taken as one, if they step evenly. Zero if they have one element."""
    moving = [axis for axis in axes if axis.extent > 1]
    steps = [where.steps.get(axis, 0) for axis in moving]
    even = all(steps[i - 1] == steps[i] * moving[i].extent for i in range(1, len(moving)))
    return (steps[-1] if moving else 0) if even and all(step > 0 for step in steps) else None


def tiled(access: Access, groups: tuple[tuple[Axis, ...], ...]) -> View | None:
    forms, tensor = linear_indices(access), access.tensor
    if forms is None or not stays_inside(forms, tensor.shape):
        return None
    where = address(forms, tensor.strides)
    extents = [volume(axes) for axes in groups]
    strides = [stride for axes in groups if (stride := _one_stride(where, axes)) is not None]
    if where.start or len(strides) < len(groups) or strides[0] != 1 or max(extents) > _LONGEST_AXIS:
        return None
    strides[1] = strides[1] or extents[0]
    if any(count * SIZES[tensor.dtype] % 16 for count in (extents[0], *strides[1:])):
        return None
    order = sorted((group for group in range(4) if strides[group]), key=lambda group: (strides[group], extents[group]))
    return View(access, groups, tuple(extents[g] for g in order), tuple(strides[g] for g in order), tuple(order))


@dataclass(frozen=True, eq=False)
class Interleaved(View):
    """Its rows come from two matrices in turn."""

    def _box(self, inner: int, rows: int) -> tuple[int, ...]:
        return inner, 2, rows // 2

    def _coordinates(self, at: Sequence[Index]) -> list[Index]:
        return [at[0], as_index(0), at[1] // 2]


def _interleaved(access: Access, groups: tuple[tuple[Axis, ...], ...]) -> View | None:
    inner, rows, taps, batch = groups
    if (
        taps
        or batch
        or len(rows) != 2
        or rows[1].extent != 2
        or not (apart := tiled(access, (inner, rows[:1], (), rows[1:])))
    ):
        return None
    shape, strides = (dict(zip(apart.order, each, strict=True)) for each in (apart.shape, apart.strides))
    return Interleaved(access, groups, (shape[0], 2, shape[1]), (1, strides[3], strides[1]))


def _im2col(access: Access, groups: tuple[tuple[Axis, ...], ...]) -> View | None:
    """Matches x[image, row * stride + taps - pad, column * stride + taps - pad, batch..., inner]."""
    inner, rows, taps, batch = groups
    forms, tensor = linear_indices(access), access.tensor
    if forms is None or len(rows) != 3 or access.indices[0] is not rows[0] or access.indices[3:] != batch + inner:
        return None
    lower, upper, stride = [], [], []
    for dim in (2, 1):
        form, axis = forms[dim], rows[dim]
        step = form.steps.get(axis, 0)
        last = form.start + step * (axis.extent - 1)
        taps_fit = form.lowest == form.start and form.highest - last <= 255  # a tap's offset is an unsigned byte
        if not 1 <= step <= 8 or not set(form.steps) <= {axis, *taps} or not taps_fit:
            return None
        lower.append(form.start)
        upper.append(last - (tensor.shape[dim] - 1))
        stride.append(step)
    channels = volume(batch + inner)
    corners_fit = all(always_below(-129, corner) and always_below(corner, 128) for corner in lower + upper)
    if volume(inner) * SIZES[tensor.dtype] % 16 or not corners_fit:
        return None
    shape = (channels, *reversed(tensor.shape[:3]))
    window = Window((lower[0], lower[1]), (upper[0], upper[1]), (stride[0], stride[1]))
    return View(access, groups, shape, dense_strides(shape[::-1])[::-1], window=window)


@lru_cache(maxsize=1024)
def operand_view(operand: Operand) -> View | None:
    """The last axis of k is the inner one. Taps have an axis apart, so a step past the channels reads zeros."""
    groups = (operand.k_axes[-1:], operand.axes, operand.k_axes[:-1], operand.batch_axes)
    return tiled(operand.access, groups) or _im2col(operand.access, groups) or _interleaved(operand.access, groups)
