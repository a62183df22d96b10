"""Converters of operators that only move elements."""

import itertools
import math
from functools import partial

import numpy as np

from autotune.networks.graph import Value
from autotune.networks.onnx.call import Call, Converter, require
from autotune.spec.integers import ceil_div

_MOST_INDICES = 16


def _sliced(call: Call, x: Value, slices: dict[int, slice]) -> Value:
    index = tuple(slices.get(axis, slice(None)) for axis in range(len(x.shape)))
    return call.graph.view(x, lambda array: array[index])


def _reshape(call: Call) -> Value:
    shape = call.setting("shape", [], 1)
    copies = not call.setting("allowzero")
    return call.reshaped(call.x, [call.x.shape[axis] if n == 0 and copies else n for axis, n in enumerate(shape)])


def _flatten(call: Call) -> Value:
    return call.reshaped(call.x, (math.prod(call.x.shape[: call.setting("axis", 1)]), -1))


def _squeeze(call: Call) -> Value:
    axes = call.setting("axes", None, 1)
    return call.graph.view(call.x, partial(np.squeeze, axis=None if axes is None else call.axes(axes)))


def _unsqueeze(call: Call) -> Value:
    return call.graph.view(call.x, partial(np.expand_dims, axis=tuple(np.ravel(call.setting("axes", (), 1)))))


def _expand(call: Call) -> Value:
    shape = np.broadcast_shapes(call.x.shape, tuple(call.setting("shape", (), 1)))
    return call.graph.view(call.x, partial(np.broadcast_to, shape=shape))


def _slice(call: Call) -> Value:
    starts, ends = call.setting("starts", [], 1), call.setting("ends", [], 2)
    axes, steps = call.axes(call.setting("axes", range(len(starts)), 3)), call.setting("steps", [1] * len(starts), 4)
    starts = [max(start, -call.x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return _sliced(call, call.x, dict(zip(axes, map(slice, starts, ends, steps), strict=True)))


def _split(call: Call) -> list[Value]:
    [axis], count = call.axes(call.setting("axis", 0)), len(call.outputs)
    lengths = call.setting("split", [ceil_div(call.x.shape[axis], count)] * count, 1)
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [_sliced(call, call.x, {axis: slice(start, end)}) for start, end in ends]


def _gather(call: Call) -> Value:
    """By constant indices: a view where they step evenly, as in `x[:, 0]`."""
    [axis], given = call.axes(call.setting("axis", 0)), np.array(call.setting("indices", [], 1), np.int64)
    indices = call.axes(given, call.x.shape[axis])
    steps = set(np.diff(indices).tolist()) or {1}
    if indices and len(steps) == 1 and min(steps) > 0:
        picked = _sliced(call, call.x, {axis: slice(indices[0], indices[-1] + 1, min(steps))})
    else:
        require(0 < len(indices) <= _MOST_INDICES, f"with more than {_MOST_INDICES} uneven indices, or none")
        picked = _joined(call, [_sliced(call, call.x, {axis: slice(index, index + 1)}) for index in indices], axis)
    return call.reshaped(picked, (*picked.shape[:axis], *given.shape, *picked.shape[axis + 1 :]))


def _concat(call: Call) -> Value:
    parts = [each for each in call.inputs if 0 not in each.shape]
    require(parts, "of empty tensors")
    return _joined(call, parts, *call.axes(call.setting("axis", 1), len(parts[0].shape)))


def _joined(call: Call, parts: list[Value], axis: int) -> Value:
    if len({each.shape[:axis] + each.shape[axis + 1 :] for each in parts}) > 1:
        raise ValueError(f"the shapes {', '.join(str(each.shape) for each in parts)} do not fit together")
    shape = (*parts[0].shape[:axis], sum(each.shape[axis] for each in parts), *parts[0].shape[axis + 1 :])
    return call.graph.add("concat", parts, shape, axis=axis) if len(parts) > 1 else parts[0]


def _pad(call: Call) -> Value:
    x, pads = call.x, call.setting("pads", call.setting("paddings"), 1)
    axes = call.axes(call.setting("axes", range(len(x.shape)), 3))
    by_axis = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    if min(pads) < 0:  # that crops
        x = _sliced(call, x, {axis: slice(max(0, -a), min(0, b) or None) for axis, (a, b) in by_axis.items()})
    before, after = (tuple(max(0, by_axis.get(axis, (0, 0))[side]) for axis in range(len(x.shape))) for side in (0, 1))
    if not any(before + after):
        return x
    value, shape = float(np.ravel(call.setting("value", 0.0, 2))[0]), map(sum, zip(x.shape, before, after, strict=True))
    require(0 not in x.shape, "on an empty tensor")
    require(not math.isnan(value), "with NaN")
    settings = {"before": before, "after": after, "mode": call.setting("mode", "constant"), "value": value}
    return call.graph.add("pad", [x], list(shape), **settings)


def _depth_to_space(call: Call) -> Value:
    (n, c, h, w), size = call.x.shape, call.setting("blocksize")
    is_depth_first = call.setting("mode", "DCR") == "DCR"
    parts = (n, size, size, c // size**2, h, w) if is_depth_first else (n, c // size**2, size, size, h, w)
    order = (0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3)
    turned = call.graph.view(call.x, lambda array: array.reshape(parts).transpose(order))
    return call.reshaped(turned, (n, c // size**2, h * size, w * size))


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": lambda call: call.graph.view(call.x, partial(np.transpose, axes=call.setting("perm"))),
    "Unsqueeze": _unsqueeze,
}
