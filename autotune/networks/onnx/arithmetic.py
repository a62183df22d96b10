"""Converters of element-wise operators, normalisations and reductions."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from autotune.language.network.formula import Formula
from autotune.networks.activations import IDENTITY
from autotune.networks.graph import Value
from autotune.networks.onnx.call import Call, Converter, require
from autotune.spec.dtypes import FLOATS

_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Pow")}
_BINARY |= {"Sum": "add", "Max": "maximum", "Min": "minimum", "PRelu": "leaky"}
_PLAIN = ("Abs", "Cos", "Erf", "Exp", "HardSwish", "Log", "Relu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")


def _hard_sigmoid(call: Call) -> Formula:
    return "a", call.setting("alpha", 0.2), "mul", call.setting("beta", 0.5), "add", 0.0, "maximum", 1.0, "minimum"


def _elu(call: Call) -> Formula:
    return "a", "relu", "a", 0.0, "minimum", "exp", 1.0, "sub", call.setting("alpha", 1.0), "mul", "add"


_FORMULAS: dict[str, Callable[[Call], Formula]] = {
    **dict.fromkeys(_PLAIN, lambda call: ("a", call.op.lower())),
    "Elu": _elu,
    "Gelu": lambda call: ("a", "gelu_tanh" if call.setting("approximate") == "tanh" else "gelu"),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda call: ("a", call.setting("alpha", 0.01), "leaky"),
    "Mish": lambda call: ("a", "a", "softplus", "tanh", "mul"),
    "Neg": lambda call: ("a", -1.0, "mul"),
    "Reciprocal": lambda call: (1.0, "a", "div"),
    "Swish": lambda call: ("a", "a", call.setting("alpha", 1.0), "mul", "sigmoid", "mul"),
}


def binary(call: Call, op: str, left: Value, right: Value | float) -> Value:
    right = right if isinstance(right, Value) else Value.of(np.array(right, np.float64))
    require(left.data or right.data or left.dtype == right.dtype, "on operands of two types")
    return call.graph.elementwise(("a", "b", op), left, right)


def _chain(call: Call) -> Value:
    require(not (call.setting("broadcast") and call.setting("axis") is not None), "with opset 6's broadcasting")
    if call.op == "Pow" and not call.x.data and call.inputs[1].number in (2, 3):
        power = call.graph.elementwise(("a", *("a", "mul") * int(call.inputs[1].number - 1)), call.x)
        return call.reshaped(power, np.broadcast_shapes(power.shape, call.inputs[1].shape))
    return reduce(partial(binary, call, _BINARY.get(call.op, "add")), call.inputs)


def _clip(call: Call) -> Value:
    result = call.x
    for position, name, op in ((1, "min", "maximum"), (2, "max", "minimum")):
        if (bound := call.input(position) or call.setting(name)) is not None:
            result = binary(call, op, result, bound)
    return result


def _cast(call: Call) -> Value:
    to = (
        call.inputs[1].dtype if call.op == "CastLike" else onnx.helper.tensor_dtype_to_np_dtype(call.setting("to")).name
    )
    require(to in FLOATS or (to == "float64" and call.dtype), f"to {to}")
    to = call.dtype or to
    return call.x if to == call.x.dtype else call.graph.elementwise(IDENTITY, call.x, dtype=to)


def _dropout(call: Call) -> Value:
    require(not call.setting("training_mode", False, 2), "in training mode")
    return call.x


def _by_channel(call: Call) -> list[Value]:
    """The inputs after the first, shaped to broadcast along its channels."""
    return [call.reshaped(each, (-1, *[1] * (len(call.x.shape) - 2))) for each in call.inputs[1:]]


def _batch_norm(call: Call) -> Value:
    """A product and a sum, which fold into the layer before."""
    require(not call.setting("training_mode"), "in training mode")
    require(call.setting("spatial", 1), "with statistics for each position")
    x, graph = call.x, call.graph
    scale, bias, mean, variance = _by_channel(call)
    factor = graph.elementwise(("a", "b", call.setting("epsilon", 1e-5), "add", "sqrt", "div"), scale, variance)
    shift = graph.elementwise(("a", "b", "c", "mul", "sub"), bias, mean, factor)
    return binary(call, "add", binary(call, "mul", x, factor), shift)


def reduced(call: Call, x: Value, axes: tuple[int, ...], kind: str) -> Value:
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return call.graph.add("reduce", [x], shape, axes=axes, kind=kind) if axes else x


def _reduce(kind: str, call: Call, x: Value | None = None) -> Value:
    every = () if call.setting("noop_with_empty_axes") else range(len(call.x.shape))
    axes = call.axes(call.setting("axes", None, 1) or every)
    result = reduced(call, x or call.x, axes, kind)
    kept = [length for axis, length in enumerate(result.shape) if axis not in axes or call.setting("keepdims", 1)]
    return call.reshaped(result, kept)


def _length(call: Call) -> Value:
    """The squares stay in float32, since float16 cannot hold that of 256."""
    squares = call.graph.elementwise(("a", "a", "mul"), call.x, dtype="float32")
    return call.graph.elementwise(("a", "sqrt"), _reduce("sum", call, squares), dtype=call.x.dtype)


def _normalised(call: Call, kind: str, axes: Any, **settings: Any) -> Value:
    return call.graph.add("reduce", [call.x], call.x.shape, axes=tuple(axes), kind=kind, **settings)


def _softmax(kind: str, call: Call) -> Value:
    """Before opset 13 it runs over all axes from its own on."""
    [axis] = call.axes(call.setting("axis", -1 if call.opset >= 13 else 1))
    return _normalised(call, kind, [axis] if call.opset >= 13 else range(axis, len(call.x.shape)))


def _layer_norm(call: Call) -> Value:
    [axis] = call.axes(call.setting("axis", -1))
    y = _normalised(call, "standardize", range(axis, len(call.x.shape)), epsilon=call.setting("epsilon", 1e-5))
    y = binary(call, "mul", y, call.inputs[1])
    return binary(call, "add", y, call.inputs[2]) if call.input(2) else y


def _instance_norm(call: Call) -> Value:
    y = _normalised(call, "standardize", range(2, len(call.x.shape)), epsilon=call.setting("epsilon", 1e-5))
    scale, bias = _by_channel(call)
    return binary(call, "add", binary(call, "mul", y, scale), bias)


def _global_pool(kind: str, call: Call) -> Value:
    return reduced(call, call.x, tuple(range(2, len(call.x.shape))), kind)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_BINARY, _chain),
    **dict.fromkeys(_FORMULAS, lambda call: call.graph.elementwise(_FORMULAS[call.op](call), call.x)),
    **{f"Reduce{kind.title()}": partial(_reduce, kind) for kind in ("sum", "mean", "max", "min")},
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Dropout": _dropout,
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    "Identity": lambda call: call.x,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "Mean": lambda call: binary(call, "div", _chain(call), len(call.inputs)),
    "ReduceL2": _length,
    "Softmax": partial(_softmax, "softmax"),
}
