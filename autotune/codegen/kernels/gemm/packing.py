"""Rewrites a contraction so that it reads a copy of an operand, made by an earlier stage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal

from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import Access, Axis, Expr, Tensor, call, compute, flat, substitute, volume
from autotune.language.linear import linear_indices
from autotune.spec.integers import ceil_div, round_up

Side = Literal["a", "b"]

_LARGEST_TF32 = (2 - 2**-10) * 2.0**127


def _at(access: Access, axes: Sequence[Axis], position: Expr) -> Access:
    """`access` with `axes` taken as one, at `position`; zero beyond their end."""
    digits: dict[Axis, Expr] = {}
    rest = position
    for axis in reversed(axes):
        digits[axis], rest = (rest if axis is axes[0] else rest % axis.extent), rest // axis.extent
    moved = substitute(access, digits)
    assert isinstance(moved, Access)
    return moved.only_below(position, volume(axes))


def _with(problem: Contraction, side: Side, operand: Operand, transposed_axis: int | None = None) -> Contraction:
    a, b = (operand, problem.b) if side == "a" else (problem.a, operand)
    return replace(problem, a=a, b=b, packed=(*problem.packed, (operand.tensor, transposed_axis)))


@lru_cache(maxsize=1024)
def in_panels(problem: Contraction, side: Side, width: int, dtype: str) -> Contraction:
    """Stored as [batch, panel, k, `width` rows or columns], the last panel filled with zeros."""
    operand: Operand = getattr(problem, side)

    def element(batch: Axis, panel: Axis, k: Axis, within: Axis) -> Expr:
        access = _at(operand.access, operand.batch_axes, batch)
        return _at(_at(access, operand.k_axes, k), operand.axes, panel * width + within)

    shape = (problem.batch, ceil_div(operand.extent, width), problem.k, width)
    panels = compute(f"{problem.name}_{side}_panels", shape, dtype, element)
    position = flat(operand.axes)
    access = panels[flat(operand.batch_axes), position // width, flat(operand.k_axes), position % width]
    return _with(problem, side, replace(operand, access=access, panel=width), transposed_axis=2)


@lru_cache(maxsize=256)
def with_border(problem: Contraction, dtype: str) -> Contraction:
    """With a's padding written out, so that reading it needs no check."""
    access, forms = problem.a.access, linear_indices(problem.a.access)
    assert forms is not None

    def element(*axes: Axis) -> Expr:
        return access.tensor[tuple(axis + form.lowest for axis, form in zip(axes, forms, strict=True))]

    copy = compute(f"{problem.name}_a_padded", [form.highest - form.lowest + 1 for form in forms], dtype, element)
    shifted = copy[tuple(index - form.lowest for index, form in zip(access.indices, forms, strict=True))]
    return _with(problem, "a", replace(problem.a, access=shifted))


@lru_cache(maxsize=256)
def with_aligned_k(problem: Contraction, multiple: int, kept: int) -> Contraction:
    """Both operands, with the axes of k after the first `kept` merged and filled up to a `multiple`.

    For a convolution, keeping two pads the channels, keeping one folds a row of taps into them, and
    keeping none is a full im2col.
    """
    outer, merged = problem.a.k_axes[:kept], problem.a.k_axes[kept:]
    inner = Axis(round_up(volume(merged), multiple), "k")
    sides: tuple[Side, ...] = ("a", "b")
    for side in sides:
        operand: Operand = getattr(problem, side)
        element = partial(_at, axes=merged, position=inner)
        access = _copy_with_inner(f"{problem.name}_{side}_aligned", operand.access, merged, inner, element)
        problem = _with(problem, side, Operand(access, operand.batch_axes, operand.axes, (*outer, inner)))
    return problem


@lru_cache(maxsize=256)
def with_split_operands(problem: Contraction) -> Contraction:
    """Each float32 as a high and a low TF32 part, so that a times b is low * high + high * low + high * high.

    The three terms lie one after another along the last axis of k. An infinity is left out of the first two, where
    a low part of zero, or of the other sign, would turn it into NaN.
    """
    *outer, last = problem.a.k_axes
    width = round_up(last.extent, 8)
    inner = Axis(3 * width, "k")

    def part(low_term: int, access: Access) -> Expr:
        value, term = _at(access, (last,), inner % width), inner // width
        high = call("nearest_tf32", call("minimum", call("maximum", value, -_LARGEST_TF32), _LARGEST_TF32))
        own = call("where", call("equal", term, low_term), value - high, high)
        return call("where", abs(value) < math.inf, own, call("where", term < 2, 0.0, value))

    sides: tuple[Side, ...] = ("a", "b")
    for low_term, side in enumerate(sides):
        operand: Operand = getattr(problem, side)
        name = f"{problem.name}_{side}_parts"
        access = _copy_with_inner(name, operand.access, (last,), inner, partial(part, low_term))
        is_transposed = len(access.indices) > 1 and last not in operand.access.indices[-1].free_axes
        transposed_axis = len(access.indices) - 2 if is_transposed else None
        problem = _with(
            problem, side, Operand(access, operand.batch_axes, operand.axes, (*outer, inner)), transposed_axis
        )
    return problem


def _copy_with_inner(
    name: str, access: Access, merged: tuple[Axis, ...], inner: Axis, element: Callable[[Access], Expr]
) -> Access:
    """A dimension that no merged axis indexes is copied as it is. One that is gives way to its other axes."""
    dims: list[tuple[Axis, Expr]] = []  # each axis of the copy, and what indexes it afterwards
    source: list[Expr] = []
    for index, extent in zip(access.indices, access.tensor.shape, strict=True):
        if any(axis in merged for axis in index.free_axes):
            dims += [(axis, axis) for axis in index.free_axes if axis not in merged and (axis, axis) not in dims]
            source.append(index)
        else:
            dims.append((Axis(extent), index))
            source.append(dims[-1][0])
    axes, indices = zip(*dims, (inner, inner), strict=True)
    body = element(access.tensor[tuple(source)])
    copy = Tensor(name, tuple(axis.extent for axis in axes), access.tensor.dtype, axes, body)
    return copy[indices]
