"""Converters of Resize and GridSample. A resize's mapping of each axis to the source becomes an exact fraction."""

import math
from fractions import Fraction

import numpy as np

from autotune.networks.definitions import elements, sampling
from autotune.networks.graph import Value
from autotune.networks.lengths import extremes, most, same
from autotune.networks.onnx.call import Call, Converter, Unsupported, require
from autotune.networks.onnx.indexing import table_of
from autotune.operators.quantization import nearest_code
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import at_most, bound, factor_of, highest, lowest, variables, varies

_FINEST_SCALE = 1 << 14  # the largest denominator; a float32 scale of 0.6 means 3/5
_MOST_ANTIALIASED = 16

Scale = tuple[int, int]  # a numerator and a denominator, which may be sizes


def _ratio(new: int, old: int) -> Scale:
    """Of numbers, if it is the same at every size."""
    up, down = Fraction(highest(new), highest(old)).as_integer_ratio()
    return (up, down) if same(new * down, old * up) else (new, old)


def _scaled(old: int, factor: float) -> tuple[int, Scale]:
    """The length is rounded as ONNX Runtime does it, in float32."""
    up, down = Fraction(factor).limit_denominator(_FINEST_SCALE).as_integer_ratio()
    low, high = extremes(old)
    lengths = np.arange(low, high + 1, factor_of(old))
    rounded = (np.float32(factor) * lengths.astype(np.float32)).astype(np.int64)
    if not varies(old):
        return int(rounded[0]), (up, down)
    require(np.array_equal(rounded, lengths * up // down), f"by {factor:g}, which rounds unevenly over the range")
    return old * up // down, (up, down)


def _targets(call: Call) -> dict[int, tuple[int, Scale]]:
    """The new length and the scale of each axis that the node names."""
    shape, is_old = call.x.shape, call.op == "Upsample" or call.opset < 11
    axes = call.axes(call.setting("axes", range(len(shape))))
    if not (sizes := None if is_old else call.setting("sizes", None, 3, sizes=True)):
        given = zip(axes, call.setting("scales", (), 1 if is_old else 2), strict=True)
        return {axis: _scaled(shape[axis], factor) for axis, factor in given}
    targets = {axis: (size, _ratio(size, shape[axis])) for axis, size in zip(axes, sizes, strict=True)}
    if (policy := call.setting("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return targets
    require(not variables(*sizes, *(shape[axis] for axis in axes)), f"with {policy}, on sides that vary")
    scale = (min if policy == "not_larger" else max)(Fraction(*own) for _, own in targets.values())
    return {axis: (int(scale * shape[axis] + Fraction(1, 2)), scale.as_integer_ratio()) for axis in axes}


def _mapping(mode: str, old: int, new: int, scale: Scale) -> tuple[int, int, int]:
    """(step, start, unit), such that position `i` reads the source at `(i * step + start) / unit`."""
    (up, down), is_long = scale, at_most(2, new)
    if mode == "align_corners":
        return old - 1 if new != 1 else 0, 0, most(new - 1, 1)
    starts = {
        "asymmetric": 0,
        "half_pixel": down - up,
        "half_pixel_symmetric": down - up + old * up - new * down,
        "pytorch_half_pixel": (down - up) * is_long,
        "tf_half_pixel_for_nn": down,
    }
    if mode not in starts:
        raise Unsupported(f"with {mode}")
    require(mode != "tf_half_pixel_for_nn" or not variables(*scale), f"with {mode}, by a scale that varies")
    return 2 * down, starts[mode], 2 * up


def _keeps_lengths(call: Call, targets: dict[int, tuple[int, Scale]]) -> bool:
    """ONNX Runtime and PyTorch then copy, whatever the scales."""
    growths = [new - call.x.shape[axis] for axis, (new, _) in targets.items()]
    if all(same(each, 0) for each in growths):
        return True
    if not any(variables(*scale) for _, scale in targets.values()):
        least = {name: lowest(size) for name, size in variables(*growths).items()}
        require(any(bound(each, least) for each in growths), "by scales that leave the least sizes as they are")
    return False


def _filtered(call: Call, targets: dict[int, tuple[int, Scale]], mappings: list[tuple[int, int, int]]) -> Value:
    """One axis after another."""
    x, repeats_edge = call.x, not call.setting("exclude_outside")
    by = sampling.cubic(call.setting("cubic_coeff_a", -0.75)) if call.setting("mode") == "cubic" else sampling.LINEAR
    for axis, (length, (up, down)) in targets.items():
        shrinks = call.setting("antialias") and extremes(down - up)[1] > 0
        require(not shrinks or not variables(up, down), "with antialiasing, by a scale that varies")
        require(not shrinks or down <= _MOST_ANTIALIASED * up, f"with antialiasing, to under 1/{_MOST_ANTIALIASED}")
        if (up, down) != (1, 1):
            widening = down / up if shrinks else 1
            x = sampling.resampled(call.graph, x, axis, length, mappings[axis], by, widening, repeats_edge)
    return x


def _grid_sample(call: Call) -> Value:
    (x, grid), padding = call.inputs, call.setting("padding_mode", "zeros")
    mode = call.setting("mode", "linear").removeprefix("bi")
    require(mode in ("nearest", "linear", "cubic"), f"in {mode} mode")
    require(padding in ("zeros", "border", "reflection"), f"with {padding} for padding")
    if len(grid.shape) != len(x.shape) or grid.shape[-1] != len(x.shape) - 2 or not same(grid.shape[0], x.shape[0]):
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
    return sampling.grid_sample(call.graph, table_of(call), grid, mode, padding, bool(call.setting("align_corners")))


def _resize(call: Call) -> Value:
    x, mode, is_old = call.x, call.setting("mode", "nearest"), call.op == "Upsample" or call.opset < 11
    require(mode in ("nearest", "linear", "cubic"), f"in {mode} mode")
    if mode != "nearest" and x.dtype not in FLOATS:
        require(x.dtype in ("int8", "uint8"), f"on {x.dtype}, in {mode} mode")
        in_floats = _resize(call.as_op(call.op, [elements.cast(call.graph, x, "float32"), *call.inputs[1:]]))
        return elements.mapped(call.graph, lambda own: nearest_code(own, x.dtype), in_floats, dtype=x.dtype)
    coordinates = "asymmetric" if is_old else call.setting("coordinate_transformation_mode", "half_pixel")
    require(coordinates != "tf_crop_and_resize", f"with {coordinates}")  # which crops at any scale
    require(call.setting("height_scale") is None, "of opset 1")
    targets, shape, mappings = _targets(call), [], []
    targets = {} if _keeps_lengths(call, targets) else targets
    for axis, old in enumerate(x.shape):
        new, scale = targets.get(axis, (old, (1, 1)))
        mapping = _mapping(coordinates, old, new, scale) if scale != (1, 1) else (1, 0, 1)
        step, start, unit = (each // math.gcd(*map(factor_of, mapping)) * 2 for each in mapping)
        rounding = call.setting("nearest_mode", "round_prefer_floor")
        rounding = ("floor" if scale[0] >= scale[1] else "ceil") if is_old else rounding
        nudges = {"floor": 0, "ceil": unit - 1, "round_prefer_ceil": unit // 2, "round_prefer_floor": unit // 2 - 1}
        nudge = nudges[rounding] if mode == "nearest" and scale != (1, 1) else 0
        shape.append(new)
        mappings.append((step, start + nudge, unit))
    if mode == "cubic" or (mode == "linear" and call.setting("antialias")):
        return _filtered(call, targets, mappings)
    steps, starts, units = zip(*mappings, strict=True)
    return call.graph.add("resize", [x], shape, steps=steps, starts=starts, units=units, mode=mode)


CONVERTERS: dict[str, Converter] = {"GridSample": _grid_sample, "Resize": _resize, "Upsample": _resize}
