"""Converters of element-wise operators and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autotune.language.elementwise import OPERANDS, A, expanded
from autotune.language.expr import Expr, as_expr, call, converted
from autotune.networks.definitions import elements, functions, reductions
from autotune.networks.graph import Value
from autotune.networks.torch.converters.call import Call, axis_of, converts, type_name
from autotune.networks.torch.symbols import require
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import varies


def mapped(own: Call, function: Callable[..., Expr], *operands: Any) -> Value:
    """For what no formula spells."""
    given = (own.numbers.get(each, each) if isinstance(each, Value) else each for each in operands)
    return own.spread(elements.mapped(own.graph, function, *given, dtype=own.dtype))


def pointwise(own: Call, function: Callable[..., Expr], *operands: Any) -> Value:
    """As a formula where it can be one, since those fuse."""
    if own.dtype not in FLOATS:
        return mapped(own, function, *operands)
    given = [own.numbers.get(each, each) if isinstance(each, Value) else each for each in operands]
    tensors = list(dict.fromkeys(each for each in given if isinstance(each, Value)))
    if not tensors or any(varies(each) or each != each for each in given) or {x.dtype for x in tensors} - {*FLOATS}:
        formula = function(*list(OPERANDS.values())[: len(given)])
        return mapped(own, lambda *read: expanded(formula, [converted(each, "float32") for each in read]), *given)
    names = dict(zip(tensors, OPERANDS.values(), strict=False))
    formula = function(*(names[each] if isinstance(each, Value) else as_expr(float(each)) for each in given))
    return own.spread(own.graph.elementwise(formula, *tensors, dtype=own.dtype, is_exact=own.dtype == "float32"))


def cast(own: Call, x: Value, dtype: str = "") -> Value:
    dtype = dtype or own.dtype
    if x.dtype != dtype == "float32" and x.dtype in FLOATS:
        return own.graph.elementwise(A, x, dtype=dtype, is_exact=True)
    return elements.cast(own.graph, x, dtype)


def _clamp(own: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    ends = {op: end for op, end in (("maximum", min), ("minimum", max)) if end is not None}

    def clamped(result: Expr, *given: Expr) -> Expr:
        for op, end in zip(ends, given, strict=True):
            result = call(op, result, end)
        return result

    return pointwise(own, clamped, x, *ends.values())


def _function(name: str, own: Call, x: Value) -> Value:
    """Rounding leaves whole numbers as they are, and their signs are whole."""
    if own.dtype not in FLOATS and name != "sign":
        return x
    return mapped(own, lambda read: _FUNCTIONS[name](converted(read, "float32")), x)


_NAMED = ("abs", "cos", "erf", "exp", "hardswish", "log", "relu", "sigmoid", "silu", "sin", "sqrt", "tanh")
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, name) for name in (*_NAMED, "maximum", "minimum")},
    "neg": lambda x: -x,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "reciprocal": lambda x: 1 / x,
    "log1p": lambda x: call("log", 1 + x),
    "expm1": lambda x: call("exp", x) - 1,
    "log2": lambda x: call("log", x) / math.log(2),
    "exp2": lambda x: call("pow", 2.0, x),
    "hardsigmoid": lambda x: call("relu6", x + 3) / 6,
    **dict.fromkeys(("mul.Tensor", "mul.Scalar"), lambda x, y: x * y),
    **dict.fromkeys(("div.Tensor", "div.Scalar"), lambda x, y: x / y),
    **dict.fromkeys(("pow.Scalar", "pow.Tensor_Tensor"), partial(call, "pow")),
}
_ON_WHOLE_NUMBERS: dict[str, Callable[..., Expr]] = {
    **{name: elements.WHOLE[name] for name in ("abs", "neg", "maximum", "minimum")},
    **dict.fromkeys(("mul.Tensor", "mul.Scalar"), elements.WHOLE["mul"]),
    **dict.fromkeys(("remainder.Tensor", "remainder.Scalar"), elements.WHOLE["mod"]),
    "floor_divide": elements.WHOLE["floordiv"],
    "relu": lambda x: call("maximum", x, 0),
}
_FUNCTIONS = functions.FUNCTIONS | {
    "trunc": functions.truncate,
    "sign": lambda x: call("where", elements.is_nan(x), 0.0, functions.sign(x)),
}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_COMPARISONS["ge"] = "greater_equal"


def _by_type(name: str, own: Call, *operands: Any) -> Value:
    function = (_FORMULAS if own.dtype in FLOATS else _ON_WHOLE_NUMBERS).get(name)
    require(function, f"in {own.dtype}")
    assert function
    return pointwise(own, function, *operands)


def _logic(op: str, own: Call, *operands: Any) -> Value:
    require(own.dtype == "bool", f"in {own.dtype}")
    return mapped(own, elements.TESTS[op], *operands)


def _compare(op: str, own: Call, x: Value, y: Any) -> Value:
    """A number first takes the type of the tensor, if that is of its kind."""
    y = own.numbers.get(y, y) if isinstance(y, Value) and not y.shape and x.shape else y
    if not isinstance(y, Value) and (x.dtype in FLOATS or (x.dtype.endswith("int8") and isinstance(y, int))):
        return mapped(own, lambda left, right: elements.TESTS[op](left, converted(right, x.dtype)), x, y)
    return mapped(own, elements.TESTS[op], x, y)


for _name in _FORMULAS | _ON_WHOLE_NUMBERS:
    converts(_name)(partial(_by_type, _name))
for _name, _op in _COMPARISONS.items():
    converts(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _op))
for _op in ("and", "or", "xor", "not"):
    converts(f"logical_{_op}", f"bitwise_{_op}", f"bitwise_{_op}.Tensor")(partial(_logic, _op))
for _name in _FUNCTIONS:
    converts(_name)(partial(_function, _name))
converts("isnan")(partial(_logic, "is_nan"))
converts("clamp", "clamp.Tensor", "clamp_min")(_clamp)
converts("clamp_max")(lambda own, x, max: _clamp(own, x, None, max))
converts("hardtanh")(lambda own, x, min_val=-1, max_val=1: _clamp(own, x, min_val, max_val))
converts("leaky_relu")(lambda own, x, negative_slope=0.01: pointwise(own, partial(call, "leaky"), x, negative_slope))
converts("where.self")(lambda own, *operands: mapped(own, partial(call, "where"), *operands))


@converts("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(own: Call, x: Value, mask: Value, value: Any) -> Value:
    return mapped(own, partial(call, "where"), mask, value, x)


@converts("nan_to_num")
def _nan_to_num(own: Call, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    require(x.dtype == "float32", f"in {x.dtype}")
    largest = float.fromhex("0x1.fffffep127")

    def finite(read: Expr) -> Expr:
        result = call("where", read > largest, largest if posinf is None else float(posinf), read)
        result = call("where", read < -largest, -largest if neginf is None else float(neginf), result)
        return call("where", elements.is_nan(read), float(nan or 0), result)

    return mapped(own, finite, x)


def _sum_of(op: str, own: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    if alpha == 1:
        return pointwise(own, partial(call, op), x, y)
    return pointwise(own, lambda left, right, factor: call(op, left, right * factor), x, y, alpha)


converts("add.Tensor", "add.Scalar")(partial(_sum_of, "add"))
converts("sub.Tensor", "sub.Scalar")(partial(_sum_of, "sub"))
converts("rsub.Tensor", "rsub.Scalar")(lambda own, x, y, alpha=1: _sum_of("sub", own, y, x, alpha))


@converts("div.Tensor_mode", "div.Scalar_mode")
def _quotient(own: Call, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _by_type("div.Tensor", own, x, y)
    require(own.dtype not in FLOATS, "that rounds floats")
    return mapped(own, elements.WHOLE["floordiv" if rounding_mode == "floor" else "div"], x, y)


@converts("pow.Tensor_Scalar")
def _power(own: Call, x: Value, exponent: Any) -> Value:
    require(not varies(exponent), "with an exponent that varies")
    is_small = exponent in range(1, 5)
    require(is_small or own.dtype in FLOATS, f"in {own.dtype}")
    roots: dict[float, Callable[..., Expr]] = {0.5: partial(call, "sqrt"), -0.5: _FORMULAS["rsqrt"]}
    return pointwise(own, roots.get(exponent, lambda base: base ** (int(exponent) if is_small else float(exponent))), x)


@converts("gelu")
def _gelu(own: Call, x: Value, approximate: str = "none") -> Value:
    return pointwise(own, partial(call, "gelu" if approximate == "none" else "gelu_tanh"), x)


def _axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted({axis_of(x, each) for each in dims}) if x.shape else []


def _reduce(kind: str, own: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    axes = _axes(x, dim)
    x = x if x.dtype in FLOATS and own.dtype == "float32" and axes else cast(own, x)
    return own.reshaped(reductions.reduced(own.graph, x, axes, kind, own.dtype))


converts("sum", "sum.dim_IntList")(partial(_reduce, "sum"))
converts("mean", "mean.dim")(partial(_reduce, "mean"))
converts("amax", "max")(partial(_reduce, "max"))
converts("amin", "min")(partial(_reduce, "min"))


@converts("var_mean.correction")
def _variance_and_mean(own: Call, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    axes, wide = _axes(x, dim), own._replace(shape=x.shape, dtype="float32")
    require(axes, "on a tensor with no axes")
    mean = reductions.reduced(own.graph, x, axes, "mean", "float32")
    squares = pointwise(wide, lambda each, centre: (each - centre) ** 2, x, mean)
    total = own.reshaped(reductions.reduced(own.graph, squares, axes, "sum"))
    count, lost = math.prod(x.shape[axis] for axis in axes), 1 if correction is None else correction
    variance = pointwise(own, lambda given, n: given / call("maximum", n - lost, 0), total, count)
    return [variance, cast(own, own.reshaped(mean))]


converts("var.correction")(lambda *args, **named: _variance_and_mean(*args, **named)[0])


def _truth(kind: str, own: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    require(dim != [], "over no axes")
    return cast(own, _reduce(kind, own._replace(dtype="bool"), x, dim))


converts("any", "any.dim", "any.dims")(partial(_truth, "max"))
converts("all", "all.dim", "all.dims")(partial(_truth, "min"))


def _position(kind: str, own: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = own.reshaped(x, [x.size]) if dim is None or not x.shape else x
    return own.reshaped(reductions.position_of(own.graph, x, axis_of(x, dim or 0), kind))


for _op in ("max", "min"):
    converts(f"arg{_op}")(partial(_position, f"arg{_op}"))
    converts(f"{_op}.dim")(lambda own, *args, op=_op: [_reduce(op, own, *args), _position(f"arg{op}", own, *args)])


@converts("cumsum")
def _cumsum(own: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    require(x.shape, "on a tensor with no axes")
    x = cast(own, x, type_name(dtype)) if dtype and x.dtype != "bool" else x
    return reductions.cumsum(own.graph, x, axis_of(x, dim), dtype=own.dtype)


def _softmax(kind: str, own: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    require(x.shape, "on a tensor with no axes")
    return own.graph.add("reduce", [x], x.shape, own.dtype, axes=(axis_of(x, dim),), kind=kind)


converts("_softmax")(partial(_softmax, "softmax"))
converts("_log_softmax")(partial(_softmax, "log_softmax"))


@converts("_safe_softmax")
def _safe_softmax(own: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row with no key gives zeros."""
    weights = _softmax("softmax", own, x, dim)
    peaks = reductions.reduced(own.graph, x, [axis_of(x, dim)], "max")
    return mapped(own, lambda peak, weight: call("where", call("equal", peak, -math.inf), 0.0, weight), peaks, weights)
