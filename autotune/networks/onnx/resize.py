"""The converter of Resize and Upsample. Each axis's mapping to the source becomes an exact fraction."""

import math
from fractions import Fraction

from autotune.networks.graph import Value
from autotune.networks.onnx.call import Call, Converter, Unsupported, require

_HALF = Fraction(1, 2)
_FINEST_SCALE = 1 << 14  # the largest denominator; a float32 scale of 0.6 means 3/5


def _targets(call: Call) -> dict[int, tuple[int, Fraction]]:
    """The new length and the scale of each axis that the node names."""
    shape, is_old = call.x.shape, call.op == "Upsample" or call.opset < 11
    axes = call.axes(call.setting("axes", range(len(shape))))
    if sizes := None if is_old else call.setting("sizes", None, 3):
        scales = [Fraction(size, shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
        if (policy := call.setting("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
        return {axis: (int(scale * shape[axis] + _HALF), scale) for axis, scale in zip(axes, scales, strict=True)}
    given = zip(axes, call.setting("scales", (), 1 if is_old else 2), strict=True)
    scales_by_axis = {axis: Fraction(scale).limit_denominator(_FINEST_SCALE) for axis, scale in given}
    return {axis: (math.floor(scale * shape[axis]), scale) for axis, scale in scales_by_axis.items()}


def _mapping(mode: str, old: int, new: int, scale: Fraction) -> tuple[Fraction, Fraction]:
    """(step, start), such that position `i` reads the source at `i * step + start`."""
    centred = _HALF / scale - _HALF
    if mode == "align_corners":
        return Fraction(old - 1, new - 1) if new > 1 else Fraction(0), Fraction(0)
    starts = {
        "asymmetric": Fraction(0),
        "half_pixel": centred,
        "half_pixel_symmetric": centred + Fraction(old, 2) * (1 - new / (scale * old)),
        "pytorch_half_pixel": centred if new > 1 else Fraction(0),
        "tf_half_pixel_for_nn": _HALF / scale,
    }
    if mode not in starts:
        raise Unsupported(f"with {mode}")
    return 1 / scale, starts[mode]


def _resize(call: Call) -> Value:
    x, mode, is_old = call.x, call.setting("mode", "nearest"), call.op == "Upsample" or call.opset < 11
    require(mode in ("nearest", "linear"), f"in {mode} mode")
    require(not call.setting("antialias"), "with antialiasing")
    coordinates = "asymmetric" if is_old else call.setting("coordinate_transformation_mode", "half_pixel")
    targets, shape, mappings = _targets(call), [], []
    for axis, old in enumerate(x.shape):
        new, scale = targets.get(axis, (old, Fraction(1)))
        step, start = _mapping(coordinates, old, new, scale) if scale != 1 else (scale, Fraction(0))
        unit = 2 * math.lcm(step.denominator, start.denominator)
        rounding = ("floor" if scale >= 1 else "ceil") if is_old else call.setting("nearest_mode", "round_prefer_floor")
        nudges = {"floor": 0, "ceil": unit - 1, "round_prefer_ceil": unit // 2, "round_prefer_floor": unit // 2 - 1}
        nudge = nudges[rounding] if mode == "nearest" and scale != 1 else 0
        shape.append(new)
        mappings.append((int(step * unit), int(start * unit) + nudge, unit))
    steps, starts, units = zip(*mappings, strict=True)
    return call.graph.add("resize", [x], shape, steps=steps, starts=starts, units=units, mode=mode)


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
