"""Converters of convolutions, matrix products and pooling."""

from collections.abc import Callable
from typing import Any

from autotune.networks.definitions.convolutions import window_keys
from autotune.networks.graph import Value
from autotune.networks.lengths import broadcast_shapes, placed_task, same
from autotune.networks.onnx.arithmetic import binary, reduced
from autotune.networks.onnx.call import Call, Converter, require
from autotune.networks.onnx.convolutions import any_pool, slides_of, volume_conv
from autotune.networks.products import as_2d, conv_keys, image_keys
from autotune.networks.views import broadcast_to
from autotune.operators.conv2d import output_size
from autotune.operators.keys import Values
from autotune.operators.network.pool import pooled_size
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import bound, variables


def _sides(op: str, keys: dict[str, Any], size_of: Callable[[Values], tuple[int, ...]]) -> tuple[int, ...]:
    """Of the output. Making the task checks the keys."""
    task, sizes = placed_task(op, keys)
    return tuple(bound(side, sizes) for side in size_of(task.values))


def _conv(call: Call) -> Value:
    x, w, bias = call.x, call.inputs[1], call.input(2)
    require(not variables(x.shape[1], *w.shape), "with channels or weights whose size varies")
    if len(x.shape) == 5:
        return volume_conv(call)
    settings = window_keys(slides_of(call, w.shape[2:])) | {"groups": call.setting("group", 1)}
    if len(w.shape) != len(x.shape) or w.shape[1] * settings["groups"] != x.shape[1]:
        raise ValueError(f"weights of shape {w.shape} do not fit an input of shape {x.shape}")
    if bias and bias.shape != w.shape[:1]:
        raise ValueError(f"a bias of shape {bias.shape} does not fit weights of shape {w.shape}")
    size = _sides("conv2d", conv_keys(x.shape, w.shape) | settings, output_size)[2 - len(x.shape) :]
    return call.graph.add("conv2d", [x, w, bias, None], (x.shape[0], w.shape[0], *size), **settings)


def _pool(call: Call) -> Value:
    x, kernel = call.x, tuple(call.setting("kernel_shape"))
    kind = "max" if call.op == "MaxPool" else "mean_padded" if call.setting("count_include_pad") else "mean"
    if len(x.shape) == 5 or x.dtype not in FLOATS:
        return any_pool(call, kernel, kind)
    window = window_keys(slides_of(call, kernel))
    if kernel == x.shape[2:] and not any(window["pad"]) and max(window["dilation"]) == 1:
        return reduced(call, x, tuple(range(2, len(x.shape))), kind.removesuffix("_padded"))
    settings: dict[str, Any] = dict(window, kernel=as_2d(kernel), ceil=bool(call.setting("ceil_mode")), kind=kind)
    size = _sides("net.pool", image_keys(x.shape) | settings, pooled_size)
    return call.graph.add("pool", [x], x.shape[:2] + size[2 - len(x.shape) :], **settings)


def _transposed(call: Call, matrix: Value) -> Value:
    return call.graph.view(matrix, lambda array: array.transpose((*range(len(matrix.shape) - 2), -1, -2)))


def matrix_product(call: Call, x: Value, w: Value) -> Value:
    """`x[..., m, k] @ w[..., n, k].T`."""
    if not same(x.shape[-1], w.shape[-1]):
        raise ValueError(f"a product of {x.shape[-1]!r} columns with {w.shape[-1]!r} rows")
    if len(w.shape) == 2 and not variables(*w.shape):
        return call.graph.add("dense", [x, w, None, None], (*x.shape[:-1], w.shape[0]))
    batch, dtype = broadcast_shapes(x.shape[:-2], w.shape[:-2]), (w if x.data else x).dtype
    x, w = (call.graph.in_device_memory(each, dtype) if each.data and variables(*batch) else each for each in (x, w))
    x, w = (call.graph.view(each, lambda array: broadcast_to(array, batch + array.shape[-2:])) for each in (x, w))
    return call.graph.add("batch_matmul", [x, w, None, None], (*batch, x.shape[-2], w.shape[-2]))


def _matmul(call: Call) -> Value:
    a, b = call.inputs
    x = call.reshaped(a, (1, *a.shape)) if len(a.shape) == 1 else a
    y = matrix_product(call, x, call.reshaped(b, (1, *b.shape)) if len(b.shape) == 1 else _transposed(call, b))
    return call.reshaped(y, y.shape[:-2] + y.shape[-2:-1] * (len(a.shape) > 1) + y.shape[-1:] * (len(b.shape) > 1))


def _gemm(call: Call) -> Value:
    a, b, c = call.inputs[0], call.inputs[1], call.input(2)
    y = matrix_product(
        call,
        _transposed(call, a) if call.setting("transA") else a,
        b if call.setting("transB") else _transposed(call, b),
    )
    alpha, beta = call.setting("alpha", 1.0), call.setting("beta", 1.0)
    y = y if alpha == 1 else binary(call, "mul", y, alpha)
    return binary(call, "add", y, c if beta == 1 else binary(call, "mul", c, beta)) if c and beta else y


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "Gemm": _gemm,
    "LpPool": lambda call: any_pool(call, tuple(call.setting("kernel_shape")), "norm"),
    "MatMul": _matmul,
    "MaxPool": _pool,
}
