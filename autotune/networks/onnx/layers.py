"""Converters of convolutions, matrix products and pooling."""

from typing import Any

import numpy as np

from autotune.language.conv2d import output_size
from autotune.language.network.pool import pooled_size
from autotune.language.task import task_of
from autotune.networks.graph import Value
from autotune.networks.onnx.arithmetic import binary, reduced
from autotune.networks.onnx.call import Call, Converter, require
from autotune.spec.integers import ceil_div


def _window(call: Call, kernel: tuple[int, ...]) -> dict[str, Any]:
    """As keys of a two-dimensional workload: a sequence is an image of one row."""
    sides, count = call.x.shape[2:], len(call.x.shape) - 2
    require(count in (1, 2), f"in {count} dimensions")
    stride, dilation = (call.setting(name) or [1] * count for name in ("strides", "dilations"))
    pads, auto = call.setting("pads") or [0] * 2 * count, call.setting("auto_pad", "NOTSET")
    if auto.startswith("SAME"):
        window = zip(sides, kernel, stride, dilation, strict=True)
        totals = [max(0, (ceil_div(side, s) - 1) * s + (k - 1) * d + 1 - side) for side, k, s, d in window]
        small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = small + large if auto == "SAME_UPPER" else large + small
    pad = (0, *pads[:count])[-2:] + (0, *pads[count:])[-2:]
    return {"stride": (1, *stride)[-2:], "pad": pad, "dilation": (1, *dilation)[-2:]}


def _image(x: Value) -> dict[str, int]:
    return dict(zip("nhw", (x.shape[0], *(1, *x.shape[2:])[-2:]), strict=True))


def _conv(call: Call) -> Value:
    x, w, bias = call.x, call.inputs[1], call.input(2)
    settings = _window(call, w.shape[2:]) | {"groups": call.setting("group", 1)}
    if len(w.shape) != len(x.shape) or w.shape[1] * settings["groups"] != x.shape[1]:
        raise ValueError(f"weights of shape {w.shape} do not fit an input of shape {x.shape}")
    if bias and bias.shape != w.shape[:1]:
        raise ValueError(f"a bias of shape {bias.shape} does not fit weights of shape {w.shape}")
    sizes = _image(x) | {"ci": x.shape[1], "co": w.shape[0], "kernel": (1, *w.shape[2:])[-2:]}
    size = output_size(task_of("conv2d", sizes | settings).values)[2 - len(x.shape) :]
    return call.graph.add("conv2d", [x, w, bias, None], (x.shape[0], w.shape[0], *size), **settings)


def _pool(call: Call) -> Value:
    x, kernel = call.x, tuple(call.setting("kernel_shape"))
    kind = "max" if call.op == "MaxPool" else "mean_padded" if call.setting("count_include_pad") else "mean"
    window = _window(call, kernel)
    if kernel == x.shape[2:] and not any(window["pad"]) and max(window["dilation"]) == 1:
        return reduced(call, x, tuple(range(2, len(x.shape))), kind.removesuffix("_padded"))
    settings: dict[str, Any] = dict(window, kernel=(1, *kernel)[-2:], ceil=bool(call.setting("ceil_mode")), kind=kind)
    size = pooled_size(task_of("net.pool", _image(x) | {"c": x.shape[1]} | settings).values)
    return call.graph.add("pool", [x], x.shape[:2] + size[2 - len(x.shape) :], **settings)


def _turned(call: Call, matrix: Value) -> Value:
    return call.graph.view(matrix, lambda array: array.swapaxes(-1, -2))


def _product(call: Call, x: Value, w: Value) -> Value:
    """`x[..., m, k] @ w[..., n, k].T`."""
    if x.shape[-1] != w.shape[-1]:
        raise ValueError(f"a product of {x.shape[-1]} columns with {w.shape[-1]} rows")
    if len(w.shape) == 2:
        return call.graph.add("dense", [x, w, None, None], (*x.shape[:-1], w.shape[0]))
    batch = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    x, w = (call.graph.view(each, lambda array: np.broadcast_to(array, batch + array.shape[-2:])) for each in (x, w))
    return call.graph.add("batch_matmul", [x, w, None, None], (*batch, x.shape[-2], w.shape[-2]))


def _matmul(call: Call) -> Value:
    a, b = call.inputs
    x = call.reshaped(a, (1, *a.shape)) if len(a.shape) == 1 else a
    y = _product(call, x, call.reshaped(b, (1, *b.shape)) if len(b.shape) == 1 else _turned(call, b))
    return call.reshaped(y, y.shape[:-2] + y.shape[-2:-1] * (len(a.shape) > 1) + y.shape[-1:] * (len(b.shape) > 1))


def _gemm(call: Call) -> Value:
    a, b, c = call.inputs[0], call.inputs[1], call.input(2)
    y = _product(
        call, _turned(call, a) if call.setting("transA") else a, b if call.setting("transB") else _turned(call, b)
    )
    alpha, beta = call.setting("alpha", 1.0), call.setting("beta", 1.0)
    y = y if alpha == 1 else binary(call, "mul", y, alpha)
    return binary(call, "add", y, c if beta == 1 else binary(call, "mul", c, beta)) if c and beta else y


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": _pool,
}
