"""Converters of operators that make, view, gather or overwrite elements. The graph chooses layouts by itself."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from autotune.language.expr import call
from autotune.networks.definitions import indexing, joining, positions, writes
from autotune.networks.graph import Value
from autotune.networks.lengths import is_negative, least, most, same, same_shapes
from autotune.networks.torch.converters.arithmetic import cast, mapped
from autotune.networks.torch.converters.call import CONVERTERS, Call, axis_of, converts
from autotune.networks.torch.symbols import require
from autotune.spec.sizes import varies

converts("alias", "clone", "contiguous", "detach", "lift_fresh_copy")(lambda own, x, *_, **__: x)
converts("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")(
    lambda own, x, *_: own.reshaped(x)
)
converts("expand")(lambda own, x, *_, **__: own.spread(x))
converts("permute")(lambda own, x, dims: own.permuted(x, [axis_of(x, each) for each in dims]))
converts("t")(lambda own, x: own.permuted(x, range(len(x.shape))[::-1]))
converts("_to_copy")(lambda own, x, **_: cast(own, x))
converts("copy")(lambda own, x, source, *_: own.spread(cast(own, source)))


def _broadcast_in_dim(own: Call, x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    lengths = dict(zip(axes, x.shape, strict=True))
    return own.spread(own.reshaped(x, [lengths.get(axis, 1) for axis in range(len(shape))]))


# PyTorch's decompositions use these two of its primitives.
CONVERTERS[torch.ops.prims.broadcast_in_dim.default] = _broadcast_in_dim
CONVERTERS[torch.ops.prims.convert_element_type.default] = lambda own, x, dtype: cast(own, x)


@converts("as_strided")
def _as_strided(own: Call, x: Value, *_: Any) -> Value:
    """Pooling uses it to give axes of length one the strides of a memory format."""
    old, new = (
        [
            str(n)
            for length, stride in zip(t.shape, t.stride(), strict=True)
            for n in (length, stride)
            if str(length) != "1"
        ]
        + [str(t.storage_offset())]
        for t in (own.node.args[0].meta["val"], own.node.meta["val"])
    )
    require(old == new, "that moves elements")
    return own.reshaped(x)


@converts("transpose.int")
def _transpose(own: Call, x: Value, first: int, second: int) -> Value:
    swapped = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return own.permuted(x, [swapped.get(axis, axis) for axis in range(len(x.shape))])


def _start(start: int | None, length: int) -> int:
    return most(start + length, 0) if start and is_negative(start) else least(start or 0, length)


@converts("slice.Tensor")
def _slice(own: Call, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    axis = axis_of(x, dim)
    first, unpadded = _start(start, x.shape[axis]), own.shared.get((_pad, x))
    if unpadded and same(first, 0) and step == 1 and same_shapes(unpadded.shape, own.shape):
        return unpadded  # CUDA's attention aligns the rows of a mask this way
    return own.sliced(x, axis, first, first + (own.shape[axis] - 1) * step + 1, step)


@converts("select.int")
def _select(own: Call, x: Value, dim: int, index: int) -> Value:
    first = _start(index, x.shape[dim])
    return own.reshaped(own.sliced(x, axis_of(x, dim), first, first + 1))


@converts("split_with_sizes")
def _split_with_sizes(own: Call, x: Value, lengths: Sequence[int], dim: int = 0) -> list[Value]:
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [own.sliced(x, axis_of(x, dim), *each) for each in ends]


@converts("split.Tensor")
def _split(own: Call, x: Value, length: int, dim: int = 0) -> list[Value]:
    whole = len(own.node.meta["val"]) - 1
    return _split_with_sizes(own, x, [*[length] * whole, x.shape[dim] - whole * length], dim)


@converts("unbind.int")
def _unbind(own: Call, x: Value, dim: int = 0) -> list[Value]:
    return [_select(own, x, dim, index) for index in range(len(own.node.meta["val"]))]


@converts("flip")
def _flip(own: Call, x: Value, dims: Sequence[int]) -> Value:
    axes = {axis_of(x, each) for each in dims}
    slices = tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(len(x.shape)))
    return own.graph.view(x, lambda array: array[slices])


@converts("cat")
def _cat(own: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return joining.concat(own.graph, [cast(own, each) for each in parts if 0 not in each.shape], dim % len(own.shape))


@converts("repeat")
def _repeat(own: Call, x: Value, repeats: Sequence[int]) -> Value:
    return joining.tile(own.graph, own.reshaped(x, (1,) * (len(repeats) - len(x.shape)) + x.shape), repeats)


def _pad(mode: str, own: Call, x: Value, pads: Sequence[int], value: float = 0) -> Value:
    require(not varies(value), "with a value that varies")
    before, after = ([*[0] * len(x.shape), *pads[side::2][::-1]][len(pads) // 2 :] for side in (0, 1))
    for axis, (front, back) in enumerate(zip(before, after, strict=True)):
        if is_negative(front) or is_negative(back):
            require(mode == "constant", "that crops")
            x = own.sliced(x, axis, most(0, -front), x.shape[axis] - most(0, -back))
    padded = joining.pad(own.graph, x, [most(0, n) for n in before], [most(0, n) for n in after], mode, value)
    own.shared[_pad, padded] = x if all(same(n, 0) for n in before) else None
    return padded


converts("constant_pad_nd")(partial(_pad, "constant"))
converts("reflection_pad1d", "reflection_pad2d")(partial(_pad, "reflect"))
converts("replication_pad1d", "replication_pad2d")(partial(_pad, "edge"))


def _filled(own: Call, value: Any) -> Value:
    return own.spread(positions.full(own.graph, (), value, own.dtype))


converts("zeros", "zeros_like", "new_zeros", "empty.memory_format", "empty_like", "new_empty")(
    lambda own, *_, **__: _filled(own, 0)
)
converts("ones", "ones_like", "new_ones")(lambda own, *_, **__: _filled(own, 1))
converts("full", "full_like", "new_full", "fill.Scalar", "scalar_tensor")(
    lambda own, *args, **_: _filled(own, args[-1])
)
converts("arange")(lambda own, end, **_: positions.arange(own.graph, own.shape[0], own.dtype))
converts("tril")(lambda own, x, diagonal=0: positions.triangle(own.graph, x, diagonal))
converts("triu")(lambda own, x, diagonal=0: positions.triangle(own.graph, x, diagonal, upper=True))


@converts("arange.start", "arange.start_step")
def _arange(own: Call, start: Any, end: Any, step: Any = 1, **_: Any) -> Value:
    return positions.arange(own.graph, own.shape[0], own.dtype, start, step)


converts("embedding")(lambda own, rows, ids, *_: indexing.take(own.graph, rows, [ids]))


@converts("index_select")
def _index_select(own: Call, x: Value, dim: int, index: Value) -> Value:
    require(x.shape, "on a tensor with no axes")
    return own.reshaped(indexing.take(own.graph, x, [index], axis_of(x, dim)))


@converts("gather")
def _gather(own: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    require(x.shape and index.shape, "on a tensor with no axes")
    return indexing.take_along(own.graph, x, index, axis_of(x, dim))


def _by_axis(indices: Sequence[Value | None]) -> dict[int, Value]:
    given = {axis: each for axis, each in enumerate(indices) if each}
    require(all(each.dtype in ("int32", "int64") for each in given.values()), "by a mask")
    return given


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(own: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    """Indices of axes that are no neighbours give the result's first axes."""
    given = _by_axis(indices)
    if max(given) - min(given) < len(given):
        return indexing.take(own.graph, x, list(given.values()), min(given))
    in_front = own.permuted(x, [*given, *(axis for axis in range(len(x.shape)) if axis not in given)])
    return indexing.take(own.graph, in_front, list(given.values()))


@converts("index_copy")
def _index_copy(own: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    require(x.shape and len(source.shape) == len(x.shape), "on a tensor with no axes")
    return writes.put(own.graph, x, own.reshaped(index, [index.size]), source, axis_of(x, dim))


@converts("index_put", "_unsafe_index_put")
def _index_put(own: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    require(not accumulate, "that accumulates")
    if len(indices) == 1 and (mask := indices[0]) and mask.dtype == "bool" and values.size == 1:
        mask = own.reshaped(mask, mask.shape + (1,) * (len(x.shape) - len(mask.shape)))
        return mapped(own, partial(call, "where"), mask, own.reshaped(values, ()), x)
    (axis, index), *others = _by_axis(indices).items()
    require(not others, "with indices for several axes")
    source = own.spread(cast(own, values), positions.replaced(x.shape, axis, *index.shape))
    return _index_copy(own, x, axis, index, own.reshaped(source, positions.replaced(x.shape, axis, index.size)))


@converts("slice_scatter")
def _slice_scatter(
    own: Call, x: Value, source: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    require(not varies(step), "with a step that varies")
    if source.shape == x.shape:
        return cast(own, source)
    return writes.put_slice(own.graph, x, source, axis_of(x, dim), _start(start, x.shape[dim]), step)


@converts("select_scatter")
def _select_scatter(own: Call, x: Value, source: Value, dim: int, index: int) -> Value:
    return _slice_scatter(own, x, own.reshaped(source, positions.replaced(x.shape, axis_of(x, dim), 1)), dim, index)
