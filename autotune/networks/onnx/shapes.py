"""Converters of operators that only move elements."""

import itertools
import math
from functools import partial
from operator import methodcaller

import numpy as np

from autotune.networks.definitions import indexing, joining
from autotune.networks.graph import Value
from autotune.networks.lengths import broadcast_shapes, extremes, is_negative, most
from autotune.networks.onnx.call import Call, Converter, require
from autotune.networks.onnx.indexing import table_of
from autotune.networks.onnx.quantized import decoded_when_read
from autotune.networks.onnx.tensors import check_size
from autotune.networks.views import broadcast_to
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import highest, lowest, varies

_MOST_INDICES = 16


def _sliced(call: Call, x: Value, slices: dict[int, slice]) -> Value:
    index = tuple(slices.get(axis, slice(None)) for axis in range(len(x.shape)))
    return call.graph.view(x, lambda array: array[index])


def _reshape(call: Call) -> Value:
    shape = call.numbers("shape", (), 1, sizes=True)
    copies = not call.setting("allowzero")
    return call.reshaped(call.x, [call.x.shape[axis] if n == 0 and copies else n for axis, n in enumerate(shape)])


def _flatten(call: Call) -> Value:
    shape, axis = call.x.shape, call.setting("axis", 1)
    return call.reshaped(call.x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


def _squeeze(call: Call) -> Value:
    shape, given = call.x.shape, call.setting("axes", None, 1)
    require(given is not None or not any(varies(n) and lowest(n) <= 1 for n in shape), "of whichever axes are one")
    axes = [axis for axis, length in enumerate(shape) if length == 1] if given is None else call.axes(given)
    if any(shape[axis] != 1 for axis in axes):
        raise ValueError(f"axes {given} of {shape} do not all have length one")
    return call.graph.view(call.x, lambda array: array.reshape([n for at, n in enumerate(shape) if at not in axes]))


def _unsqueeze(call: Call) -> Value:
    places = np.expand_dims(np.empty((0,) * len(call.x.shape)), tuple(call.numbers("axes", (), 1))).shape
    lengths = iter(call.x.shape)
    shape = [one or next(lengths) for one in places]
    return call.graph.view(call.x, lambda array: array.reshape(shape))


def _expand(call: Call) -> Value:
    shape = broadcast_shapes(call.x.shape, tuple(call.numbers("shape", (), 1, sizes=True)))
    check_size("its result", list(map(highest, shape)), 1)
    return call.graph.view(call.x, partial(broadcast_to, shape=shape))


def _slice(call: Call) -> Value:
    starts, ends = call.numbers("starts", (), 1, sizes=True), call.numbers("ends", (), 2, sizes=True)
    axes, steps = call.axes(call.setting("axes", range(len(starts)), 3)), call.numbers("steps", [1] * len(starts), 4)
    starts = [most(start, -call.x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return _sliced(call, call.x, dict(zip(axes, map(slice, starts, ends, steps), strict=True)))


def _split(call: Call) -> list[Value]:
    [axis], count = call.axes(call.setting("axis", 0)), len(call.outputs)
    lengths = call.numbers("split", [ceil_div(call.x.shape[axis], count)] * count, 1, sizes=True)
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [_sliced(call, call.x, {axis: slice(start, end)}) for start, end in ends]


def _gather(call: Call) -> Value:
    """By constant indices, it is a view where they step evenly, as in `x[:, 0]`."""
    if not call.inputs[1].data and call.inputs[1].formulas is None:
        return indexing.take(call.graph, decoded_when_read(call) or table_of(call), call.inputs[1:], call.axis(0))
    [axis], given = call.axes(call.setting("axis", 0)), np.array(call.setting("indices", [], 1, sizes=True), object)
    length = call.x.shape[axis]
    indices = [index + length if is_negative(index) else index for index in given.flat]
    if any(extremes(index)[0] < 0 or extremes(length - index)[0] < 1 for index in indices):
        raise ValueError(f"indices {given.tolist()} do not fit a length of {length}")
    steps = {after - before for before, after in itertools.pairwise(indices)} or {1}
    if indices and len(steps) == 1 and not varies(min(steps)) and min(steps) > 0:
        picked = _sliced(call, call.x, {axis: slice(indices[0], indices[-1] + 1, min(steps))})
    elif 0 < len(indices) <= _MOST_INDICES:
        parts = [_sliced(call, call.x, {axis: slice(index, index + 1)}) for index in indices]
        picked = joining.concat(call.graph, parts, axis)
    else:
        require(indices and call.inputs[1].data, f"with no indices, or more than {_MOST_INDICES} sizes for them")
        return indexing.take(call.graph, call.x, call.inputs[1:], axis)
    return call.reshaped(picked, (*picked.shape[:axis], *given.shape, *picked.shape[axis + 1 :]))


def _concat(call: Call) -> Value:
    parts = [each for each in call.inputs if 0 not in each.shape]
    if not parts:  # as when an empty cache is set up
        widest = max(call.inputs, key=lambda each: len(each.shape))
        [axis] = call.axes(call.setting("axis", 1), len(widest.shape))
        require(all(each.shape == (0,) or each.shape[axis] == 0 for each in call.inputs), "of empty tensors")
        return widest
    return joining.concat(call.graph, parts, *call.axes(call.setting("axis", 1), len(parts[0].shape)))


def _tile(call: Call) -> Value:
    require(call.opset >= 6, "before opset 6")
    repeats = call.numbers("repeats", (), 1, sizes=True)
    require(all(extremes(each)[0] > 0 for each in repeats), "that can repeat no times")
    check_size("its result", [highest(n * m) for n, m in zip(repeats, call.x.shape, strict=True)], 1)
    return joining.tile(call.graph, call.x, repeats)


def _pad(call: Call) -> Value:
    x, pads = call.x, call.setting("pads", call.setting("paddings"), 1, sizes=True)
    axes = call.axes(call.setting("axes", range(len(x.shape)), 3))
    by_axis = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    if any(extremes(each)[0] < 0 for each in pads):  # that crops
        ends = {axis: (most(0, -a), most(0, x.shape[axis] - most(0, -b))) for axis, (a, b) in by_axis.items()}
        x = _sliced(call, x, {axis: slice(*own) for axis, own in ends.items()})
    before, after = (tuple(most(0, by_axis.get(axis, (0, 0))[side]) for axis in range(len(x.shape))) for side in (0, 1))
    if not any(before + after):
        return x
    require(0 not in x.shape, "on an empty tensor")
    [value] = call.numbers("value", [0], 2)
    return joining.pad(call.graph, x, before, after, call.setting("mode", "constant"), value)


def _depth_to_space(call: Call) -> Value:
    (n, c, h, w), size = call.x.shape, call.setting("blocksize")
    is_dcr = call.setting("mode", "DCR") == "DCR"
    parts = (n, size, size, c // size**2, h, w) if is_dcr else (n, c // size**2, size, size, h, w)
    order = (0, 3, 4, 1, 5, 2) if is_dcr else (0, 1, 4, 2, 5, 3)
    permuted = call.graph.view(call.x, lambda array: array.reshape(parts).transpose(order))
    return call.reshaped(permuted, (n, c // size**2, h * size, w * size))


def _space_to_depth(call: Call) -> Value:
    (n, c, h, w), size = call.x.shape, call.setting("blocksize")
    order = (0, 3, 5, 1, 2, 4) if call.setting("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    parts = (n, c, h // size, size, w // size, size)
    permuted = call.graph.view(call.x, lambda array: array.reshape(parts).transpose(order))
    return call.reshaped(permuted, (n, c * size**2, h // size, w // size))


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda call: call.graph.view(call.x, methodcaller("transpose", call.setting("perm"))),
    "Unsqueeze": _unsqueeze,
}
