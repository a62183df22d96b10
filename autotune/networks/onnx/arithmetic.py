"""Converters of element-wise operators, normalisations and reductions."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from autotune.language import expr
from autotune.language.elementwise import A, B, C
from autotune.language.expr import Expr
from autotune.language.functions import exp, log, maximum, minimum, sqrt, tanh
from autotune.networks.definitions import elements, positions, reductions
from autotune.networks.graph import Readable, Value
from autotune.networks.lengths import broadcast_shapes
from autotune.networks.onnx.call import Call, Converter, require, type_named
from autotune.networks.precision import needs_float32
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import variables

_MOST_FACTORS = 64
_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Pow")}
_BINARY |= {"Sum": "add", "Max": "maximum", "Min": "minimum", "PRelu": "leaky"}
_PLAIN = ("Abs", "Cos", "Erf", "Exp", "HardSwish", "Log", "Relu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")


def _hard_sigmoid(call: Call) -> Expr:
    return minimum(maximum(A * call.setting("alpha", 0.2) + call.setting("beta", 0.5), 0), 1)


def _elu(alpha: float, divisor: float | None = None) -> Expr:
    negative = minimum(A, 0) if divisor is None else minimum(A, 0) / divisor
    return expr.call("relu", A) + (exp(negative) - 1) * alpha


def _selu(call: Call) -> Expr:
    alpha, gamma = (1.6732, 1.0507) if call.opset < 6 else (1.6732632423543772, 1.0507009873554805)
    return _elu(call.setting("alpha", alpha)) * call.setting("gamma", gamma)


# Workload strings spell these, so even the order of a product's factors must stay.
_FORMULAS: dict[str, Callable[[Call], Expr]] = {
    **dict.fromkeys(_PLAIN, lambda call: expr.call(call.op.lower(), A)),
    "Celu": lambda call: _elu(call.setting("alpha", 1.0), call.setting("alpha", 1.0)),
    "Elu": lambda call: _elu(call.setting("alpha", 1.0)),
    "Expm1": lambda call: exp(A) - 1,
    "Gelu": lambda call: expr.call("gelu_tanh" if call.setting("approximate") == "tanh" else "gelu", A),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda call: expr.call("leaky", A, call.setting("alpha", 0.01)),
    "Log1p": lambda call: log(A + 1),
    "Mish": lambda call: A * tanh(expr.call("softplus", A)),
    "Neg": lambda call: A * -1,
    "Reciprocal": lambda call: 1 / A,
    "Selu": _selu,
    "Swish": lambda call: A * expr.call("sigmoid", A * call.setting("alpha", 1.0)),
}


def binary(call: Call, op: str, left: Value, right: Value | float) -> Value:
    right = right if isinstance(right, Value) else Value.of(np.array(right, np.float64))
    if (dtype := elements.type_of(left, right)) not in (*FLOATS, "float64"):
        require(op in elements.WHOLE and left.dtype == right.dtype, f"on {dtype}")
        return elements.whole(call.graph, op, left, right)
    require(left.data or right.data or left.dtype == right.dtype, "on operands of two types")
    return call.graph.elementwise(expr.call(op, A, B), left, right)


def _formula(call: Call) -> Value:
    if call.x.dtype in (*FLOATS, "float64"):
        return call.graph.elementwise(_FORMULAS[call.op](call), call.x)
    if call.op == "Relu":
        return elements.whole(call.graph, "maximum", call.x, 0)
    return elements.whole(call.graph, call.op.lower(), call.x)


def _power(call: Call) -> Value:
    x, exponent = call.inputs
    if x.dtype not in (*FLOATS, "float64"):
        require(exponent.number in range(1, 9), f"on {x.dtype}, other than by a constant from 1 to 8")
        return elements.mapped(call.graph, lambda base, _: base ** int(exponent.number), x, exponent)
    if not exponent.data and exponent.dtype != call.typed(x.dtype):
        return elements.mapped(call.graph, lambda a, b: expr.as_float(a) ** b, x, exponent, dtype=call.typed(x.dtype))
    return _chain(call)


def _chain(call: Call) -> Value:
    if call.op == "Pow" and not call.x.data and call.inputs[1].number in (2, 3):
        power = call.graph.elementwise(A ** int(call.inputs[1].number), call.x)
        return call.reshaped(power, broadcast_shapes(power.shape, call.inputs[1].shape))
    return reduce(partial(binary, call, _BINARY.get(call.op, "add")), call.inputs)


def _clip(call: Call) -> Value:
    result = call.x
    for position, name, op in ((1, "min", "maximum"), (2, "max", "minimum")):
        if (bound := call.input(position) or call.setting(name)) is not None:
            result = binary(call, op, result, bound)
    return result


def _by_channel(call: Call) -> list[Value]:
    """The inputs after the first, shaped to broadcast along its channels."""
    return [call.reshaped(each, (-1, *[1] * (len(call.x.shape) - 2))) for each in call.inputs[1:]]


def _batch_norm(call: Call) -> Value:
    """A product and a sum, which fold into the layer before."""
    require(call.setting("spatial", 1), "with statistics for each position")
    x, graph = call.x, call.graph
    scale, bias, mean, variance = _by_channel(call)
    factor = graph.elementwise(A / sqrt(B + call.setting("epsilon", 1e-5)), scale, variance)
    shift = graph.elementwise(A - B * C, bias, mean, factor)
    if not (factor.data and shift.data):
        return binary(call, "add", binary(call, "mul", x, factor), shift)
    scaled = graph.elementwise(A * B, x, factor, deviation=scale)
    scaled.is_wide = factor.is_wide = shift.is_wide = needs_float32(
        scale.array(), factor.array(), mean.array(), x.dtype
    )
    return binary(call, "add", scaled, shift)


def reduced(call: Call, x: Value, axes: tuple[int, ...], kind: str) -> Value:
    require(kind != "mean" or x.dtype in FLOATS, f"on {x.dtype}")
    return reductions.reduced(call.graph, x, axes, kind)


def _reduced_axes(call: Call) -> tuple[int, ...]:
    every = () if call.setting("noop_with_empty_axes") else range(len(call.x.shape))
    return call.axes(call.numbers("axes", every, 1))


def _without_axes(call: Call, result: Value) -> Value:
    dropped = () if call.setting("keepdims", 1) else _reduced_axes(call)
    return call.reshaped(result, [length for axis, length in enumerate(result.shape) if axis not in dropped])


def _reduce(kind: str, call: Call, x: Value | None = None) -> Value:
    return _without_axes(call, reduced(call, x or call.x, _reduced_axes(call), kind))


def _product(call: Call) -> Value:
    """The language has no such reduction, so the factors are written out."""
    x, axes = call.x, _reduced_axes(call)
    lengths = [x.shape[axis] for axis in axes]
    require(not variables(*lengths), "along an axis whose length varies")
    require(math.prod(lengths) <= _MOST_FACTORS, f"of over {_MOST_FACTORS} elements")

    def element(own: Readable, *at: Expr) -> Expr:
        places = (dict(zip(axes, place, strict=True)) for place in np.ndindex(*lengths))
        return reduce(operator.mul, (own[tuple(place.get(n, i) for n, i in enumerate(at))] for place in places))

    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return _without_axes(call, call.graph.compute([x], shape, x.dtype, element))


def _log_sum_exp(call: Call) -> Value:
    """The peak is held within the finite numbers, so that infinities do not cancel."""
    axes, graph, largest = _reduced_axes(call), call.graph, float(np.finfo(np.float32).max)
    peak, shift = reduced(call, call.x, axes, "max"), minimum(maximum(B, -largest), largest)
    total = reduced(call, graph.elementwise(exp(A - shift), call.x, peak, dtype="float32"), axes, "sum")
    return _without_axes(call, graph.elementwise(log(A) + shift, total, peak, dtype=call.x.dtype))


def _norm(call: Call, axes: tuple[int, ...]) -> Value:
    """In float32."""
    p = call.setting("p", 2)
    powers = call.graph.elementwise(expr.call("abs", A) ** p, call.x, dtype="float32")
    total = reduced(call, powers, axes, "sum")
    return total if p == 1 else call.graph.elementwise(sqrt(A) if p == 2 else A ** (1 / p), total)


def _unit_vectors(call: Call) -> Value:
    length = _norm(call, (call.axis(-1),))
    return elements.mapped(call.graph, lambda x, n: expr.call("where", n <= 0, 0, x / n), call.x, length)


def _global_norm(call: Call) -> Value:
    return elements.cast(call.graph, _norm(call, tuple(range(2, len(call.x.shape)))), call.x.dtype)


def _local_response(call: Call) -> Value:
    size, alpha = call.setting("size"), call.setting("alpha", 1e-4)

    def element(x: Readable, n: Expr, c: Expr, *rest: Expr) -> Expr:
        j = expr.Axis(size)
        squares = expr.total(x[(n, c + j - (size - 1) // 2, *rest)] ** 2, j)
        return x[(n, c, *rest)] / (squares * (alpha / size) + call.setting("bias", 1.0)) ** call.setting("beta", 0.75)

    return call.graph.compute([call.x], call.x.shape, call.x.dtype, element)


def _dropout(call: Call) -> list[Value]:
    """Its mask is all true, and before opset 10 has the input's type."""
    return [call.x, positions.full(call.graph, call.x.shape, 1, "bool" if call.opset >= 10 else call.x.dtype)]


def _length(call: Call) -> Value:
    """The squares stay in float32, since float16 cannot hold that of 256."""
    squares = call.graph.elementwise(A * A, call.x, dtype="float32")
    return call.graph.elementwise(sqrt(A), _reduce("sum", call, squares), dtype=call.x.dtype)


def _normalised(call: Call, kind: str, axes: Any, **settings: Any) -> Value:
    return call.graph.add("reduce", [call.x], call.x.shape, axes=tuple(axes), kind=kind, **settings)


def _softmax(kind: str, call: Call) -> Value:
    """Before opset 13 it runs over all axes from its own on."""
    [axis] = call.axes(call.setting("axis", -1 if call.opset >= 13 else 1))
    return _normalised(call, kind, [axis] if call.opset >= 13 else range(axis, len(call.x.shape)))


def _moments(call: Call, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance, in float32. The standard's functions subtract squares, which cancels far from zero."""
    mean = reductions.reduced(call.graph, call.x, axes, "mean", "float32")
    squares = call.graph.elementwise((A - B) ** 2, call.x, mean, dtype="float32")
    return mean, reduced(call, squares, axes, "mean")


def _layer_norm(call: Call) -> list[Value]:
    axes, epsilon = tuple(range(call.axis(-1), len(call.x.shape))), call.setting("epsilon", 1e-5)
    y = binary(call, "mul", _normalised(call, "standardize", axes, epsilon=epsilon), call.inputs[1])
    y = binary(call, "add", y, call.inputs[2]) if call.input(2) else y
    if not any(call.outputs[1:]):
        return [y]
    (mean, variance), dtype = _moments(call, axes), call.typed(type_named(call.setting("stash_type", 1)))
    return [
        y,
        elements.cast(call.graph, mean, dtype),
        call.graph.elementwise(1 / sqrt(A + epsilon), variance, dtype=dtype),
    ]


def _mean_and_variance(call: Call) -> Value:
    moments, epsilon = _moments(call, call.axes(call.numbers("axes", (0, 2, 3)))), call.setting("epsilon", 1e-9)
    return call.graph.elementwise((A - B) / (sqrt(C) + epsilon), call.x, *moments)


def _group_norm(call: Call) -> Value:
    """Before opset 21 the scale and the bias have an element for each group."""
    x, groups = call.x, call.setting("num_groups")
    y = call.reshaped(x, (x.shape[0], groups, -1, *x.shape[2:]))
    settings = {"axes": tuple(range(2, len(y.shape))), "epsilon": call.setting("epsilon", 1e-5)}
    y = call.graph.add("reduce", [y], y.shape, kind="standardize", **settings)
    scale, bias = (call.reshaped(each, (groups, -1, *[1] * (len(x.shape) - 2))) for each in call.inputs[1:])
    return call.reshaped(binary(call, "add", binary(call, "mul", y, scale), bias), x.shape)


def _instance_norm(call: Call) -> Value:
    y = _normalised(call, "standardize", range(2, len(call.x.shape)), epsilon=call.setting("epsilon", 1e-5))
    scale, bias = _by_channel(call)
    return binary(call, "add", binary(call, "mul", y, scale), bias)


def _global_pool(kind: str, call: Call) -> Value:
    return reduced(call, call.x, tuple(range(2, len(call.x.shape))), kind)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_BINARY, _chain),
    **dict.fromkeys(_FORMULAS, _formula),
    **{f"Reduce{kind.title()}": partial(_reduce, kind) for kind in ("sum", "mean", "max", "min")},
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Dropout": _dropout,
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "GlobalLpPool": _global_norm,
    "GlobalMaxPool": partial(_global_pool, "max"),
    "GroupNormalization": _group_norm,
    "Identity": lambda call: call.x,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "LpNormalization": _unit_vectors,
    "LRN": _local_response,
    "Mean": lambda call: binary(call, "div", _chain(call), len(call.inputs)),
    "MeanVarianceNormalization": _mean_and_variance,
    "Pow": _power,
    "ReduceL1": lambda call: _reduce("sum", call, call.graph.elementwise(expr.call("abs", A), call.x)),
    "ReduceL2": _length,
    "ReduceLogSum": lambda call: call.graph.elementwise(log(A), _reduce("sum", call)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceProd": _product,
    "ReduceSumSquare": lambda call: _reduce("sum", call, call.graph.elementwise(A * A, call.x)),
    "Softmax": partial(_softmax, "softmax"),
}
ON_WHOLE_NUMBERS = (
    *("Abs", "Add", "Clip", "Div", "Identity", "Max", "Min", "Mul", "Neg", "Pow", "Relu", "Sub", "Sum"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
)
