"""Converters of ConvTranspose, and of convolution and pooling over volumes."""

from autotune.networks.definitions.convolutions import Slide, conv3d, conv_transpose, pool
from autotune.networks.graph import Value
from autotune.networks.onnx.call import Call, Converter, require
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import larger, variables


def _as_given(call: Call, kernel: tuple[int, ...]) -> list[Slide]:
    count = len(call.x.shape) - 2
    require(1 <= count <= 3, f"in {count} dimensions")
    stride, dilation = (call.numbers(name, [1] * count) for name in ("strides", "dilations"))
    pads, extra = call.numbers("pads", [0] * 2 * count), call.numbers("output_padding", [0] * count)
    parts = (kernel, stride, dilation, pads[:count], pads[count:], extra)
    if any(len(part) != count for part in parts):
        raise ValueError(f"its kernel, strides, dilations and pads do not all fit {count} dimensions")
    if min(*kernel, *stride, *dilation) < 1:
        raise ValueError("its kernel, strides and dilations must be at least 1")
    return list(map(Slide, *parts))


def _padded(call: Call, slide: Slide, total: int) -> Slide:
    small, large = total // 2, total - total // 2
    before, after = (small, large) if call.setting("auto_pad") == "SAME_UPPER" else (large, small)
    return slide._replace(before=before, after=after)


def slides_of(call: Call, kernel: tuple[int, ...]) -> list[Slide]:
    """Of a convolution or a pool."""
    slides, auto = _as_given(call, kernel), call.setting("auto_pad", "NOTSET")
    if not auto.startswith("SAME"):
        return slides
    window = zip(slides, call.x.shape[2:], strict=True)
    totals = [larger(0, (ceil_div(side, s.stride) - 1) * s.stride + s.reach - side) for s, side in window]
    require(auto == "SAME_UPPER" or not variables(*totals), f"with {auto} and strides, on sides that vary")
    return [_padded(call, *each) for each in zip(slides, totals, strict=True)]


def _of_volume(call: Call, kernel: tuple[int, ...]) -> list[Slide]:
    slides = slides_of(call, kernel)
    require(not variables(*(slide.after for slide in slides)), "with auto_pad and strides, on a volume that varies")
    return slides


def volume_conv(call: Call) -> Value:
    w = call.inputs[1]
    return conv3d(call.graph, call.x, w, call.input(2), _of_volume(call, w.shape[2:]), call.setting("group", 1))


def any_pool(call: Call, kernel: tuple[int, ...], kind: str) -> Value:
    slides, ceil = _of_volume(call, kernel), bool(call.setting("ceil_mode"))
    require(not (ceil and variables(*call.x.shape[2:])), "with ceil_mode, on sides that vary")
    if ceil and kind == "mean_padded":  # ONNX's own cases count what hangs over, and ONNX Runtime does not
        overhangs = any(s.steps(side, ceil) > s.steps(side) for s, side in zip(slides, call.x.shape[2:], strict=True))
        require(not overhangs, "with count_include_pad, where ceil_mode adds a window to a volume")
    return pool(call.graph, call.x, slides, kind, ceil, call.setting("p", 2))


def _conv_transpose(call: Call) -> Value:
    x, w = call.x, call.inputs[1]
    require(not variables(x.shape[1], *w.shape), "with channels or weights whose size varies")
    slides = _as_given(call, w.shape[2:])
    if wanted := call.numbers("output_shape")[-len(slides) :]:
        require(not variables(*x.shape[2:]), "with output_shape, on sides that vary")
        for axis, (slide, side, length) in enumerate(zip(slides, x.shape[2:], wanted, strict=True)):
            excess = slide._replace(before=0, after=0).spread(side) - length
            slides[axis] = _padded(call, slide, max(0, excess))._replace(output_pad=slide.output_pad - min(0, excess))
    elif call.setting("auto_pad", "NOTSET").startswith("SAME"):
        slides = [_padded(call, each, max(0, each.reach + each.output_pad - each.stride)) for each in slides]
    require(min(min(slide) for slide in slides) >= 0, "with negative pads")
    return conv_transpose(call.graph, x, w, call.input(2), slides, call.setting("group", 1))


CONVERTERS: dict[str, Converter] = {"ConvTranspose": _conv_transpose}
