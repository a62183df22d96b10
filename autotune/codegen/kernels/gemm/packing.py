"""Rewrites a contraction so that it reads a copy of an operand, made by an earlier stage or on the way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal

from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.map import Map
from autotune.codegen.tiles.atoms import K_BYTES
from autotune.codegen.tiles.computed import Computed
from autotune.codegen.tiles.operand import Operand
from autotune.language.expr import Access, Axis, Expr, Tensor, call, compute, flat, substitute, total, volume
from autotune.language.linear import linear_indices
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.sizes import estimate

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


def with_turned_weights(problem: Contraction, dtype: str) -> tuple[Tensor, Tensor]:
    """A convolution's weights with output channels innermost, and the output that reads them so."""
    output, w, window = problem.output, problem.b.tensor, problem.sum.axes

    def weight(*axes: Axis) -> Expr:
        at = axes[3:] + axes[:3]
        return w[at] if w.body is None else substitute(w.body, dict(zip(w.axes, at, strict=True)))

    permuted = compute("w_turned", w.shape[2:] + w.shape[:2], dtype, weight)
    assert output.body is not None
    product = total(problem.a.access * permuted[window + output.axes[-2:]], *window)
    return permuted, replace(output, body=substitute(output.body, {problem.sum: product}))


@lru_cache(maxsize=1024)
def computed_by(stage: Map, problem: Contraction, device: DeviceInfo, lines_first: bool = False) -> Contraction:
    """With the core in place of the stage that would write a. A thread's tile of that becomes a piece."""
    a, tensor, cost = problem.a, stage.output, stage.profile(device).estimated()
    spans, share = dict(zip(a.access.indices, stage.tile, strict=True)), cost.blocks / estimate(tensor.size)
    lines, lanes = spans[a.axes[-1]], math.prod(spans[axis] for axis in a.k_axes)
    operand = Computed(
        replace(a.access, tensor=tensor),
        a.batch_axes,
        a.axes,
        a.k_axes,
        source=tensor.sources[0],
        lanes=lanes,
        lines=lines,
        rolled_axes=stage.rolled_axes,
        lines_first=lines_first,
        cycles=cost.math_cycles * share,
        loaded_bytes=cost.cache_bytes * share - SIZES[tensor.dtype],
        registers=2 * lines * lanes + 8,
    )
    return replace(problem, a=operand)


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
def with_gathered_a(problem: Contraction, device: DeviceInfo, unit: int, lanes: int) -> Contraction:
    """A convolution whose core gathers the windows itself, `lanes` elements at a time. Only b is copied.

    k follows the image's order, and what lies along one of its lines is filled up to a multiple of `unit`.
    """
    a, indices = problem.a, problem.a.access.indices
    axes = tuple(axis for index in indices for axis in index.free_axes if axis in a.k_axes)
    across = next(index for index in indices if a.axes[-1] in index.free_axes)
    cut = next(at for at, axis in enumerate(axes) if axis in across.free_axes)
    line = Axis(round_up(volume(axes[cut:]), unit))
    k = Axis(round_up(volume(axes[:cut]) * line.extent, K_BYTES // a.size), "k")

    def in_order(name: str, side: Operand) -> Operand:
        own, body = (*side.batch_axes, *side.axes, k), _at(_at(side.access, axes[cut:], line), (*axes[:cut], line), k)
        copy = Tensor(f"{problem.name}_{name}", tuple(axis.extent for axis in own), side.dtype, own, body)
        return Operand(copy[own], side.batch_axes, side.axes, (k,))

    windows = in_order("windows", a)
    problem = replace(_with(problem, "b", in_order("b_aligned", problem.b)), a=windows)
    return computed_by(Map(windows.tensor, (*[1] * len(a.batch_axes + a.axes), lanes), 1), problem, device, True)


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
