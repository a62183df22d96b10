"""Converters of element-wise operators on any type: comparisons, logic, casts and choices."""

import math
from collections.abc import Callable
from functools import partial

from autotune.language.expr import Expr, as_float, converted
from autotune.language.expr import call as apply
from autotune.language.functions import equal, where
from autotune.networks.definitions import elements
from autotune.networks.definitions.functions import FUNCTIONS
from autotune.networks.graph import Value
from autotune.networks.onnx.call import Call, Converter, require, type_named
from autotune.spec.dtypes import DTYPES, ELEMENT_TYPES, FLOAT8S, FLOATS

_TESTS = {name: name.lower() for name in ("And", "Equal", "Greater", "Less", "Not", "Or", "Xor")}
_TESTS |= {"GreaterOrEqual": "greater_equal", "IsNaN": "is_nan", "LessOrEqual": "less_equal"}


def _cast(call: Call) -> Value:
    x, to = call.x, call.inputs[1].dtype if call.op == "CastLike" else type_named(call.setting("to"))
    require((to := call.typed(to)) in ELEMENT_TYPES, f"to {to}")
    require(to not in FLOAT8S or call.setting("saturate", 1), f"to {to} without saturation")
    if call.dtype and to in FLOATS and x.dtype not in FLOATS:  # the model did not ask for this type's rounding
        return elements.mapped(call.graph, as_float, x, dtype=to)
    return elements.cast(call.graph, x, to)


def _where(call: Call) -> Value:
    condition, *choices = call.inputs
    return elements.where(call.graph, condition, choices[0], choices[1], call.typed(elements.type_of(*choices)))


def _is_infinite(call: Call) -> Value:
    """An end that is not asked for is NaN, which nothing equals."""
    high = math.inf if call.setting("detect_positive", 1) else math.nan
    low = -math.inf if call.setting("detect_negative", 1) else math.nan

    def test(x: Expr) -> Expr:
        return equal(x, high) | equal(x, low)

    return elements.mapped(call.graph, test, call.x, dtype="bool")


def _remainder(call: Call) -> Value:
    def of_floats(x: Expr, y: Expr) -> Expr:
        rest = apply("fmod", x, y)
        return rest if call.setting("fmod") else where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)

    if call.x.dtype in (*FLOATS, "float64"):
        return elements.mapped(call.graph, of_floats, *call.inputs)
    return elements.whole(call.graph, "fmod" if call.setting("fmod") else "mod", *call.inputs)


def _shift(call: Call) -> Value:
    """By each bit of the amount in turn. One that is out of range leaves only the sign."""
    bits, is_left = DTYPES[elements.type_of(*call.inputs)].bits, call.setting("direction") == "LEFT"

    def shifted(x: Expr, amount: Expr) -> Expr:
        x = given = converted(x, DTYPES[call.x.dtype].accumulator)
        for step in (1 << n for n in range(bits.bit_length() - 1)):
            x = where(equal(amount // step % 2, 1), x * 2**step if is_left else x // 2**step, x)
        return where((amount >= 0) & (amount < bits), x, 0 if is_left else where(given < 0, -1, 0))

    return elements.mapped(call.graph, shifted, *call.inputs)


def _bitwise(combine: Callable[[Expr, Expr], Expr], call: Call) -> Value:
    """`combine` takes the operands' sum, and the bits that both have."""
    require(call.x.dtype in ("int8", "uint8", "int32", "int64"), f"on {call.x.dtype}")
    dtype = DTYPES[call.x.dtype]
    count = dtype.bits - (call.x.dtype != "uint8")  # below the sign

    def combined(*given: Expr) -> Expr:
        x, y = (converted(each, dtype.accumulator) for each in given)
        shared = where((x < 0) & (y < 0), -(2**count), 0)
        for bit in (2**n for n in range(count)):
            shared += x // bit % 2 * (y // bit % 2) * bit
        return combine(x + y, shared)

    return elements.mapped(call.graph, combined, *call.inputs)


def _function(name: str, call: Call) -> Value:
    return elements.mapped(call.graph, FUNCTIONS[name], call.x)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_TESTS, lambda call: elements.predicate(call.graph, _TESTS[call.op], *call.inputs)),
    **{name.title(): partial(_function, name) for name in FUNCTIONS},
    "BitShift": _shift,
    "BitwiseAnd": partial(_bitwise, lambda _, shared: shared),
    "BitwiseNot": lambda call: elements.whole(call.graph, "sub", -1, call.x),
    "BitwiseOr": partial(_bitwise, lambda total, shared: total - shared),
    "BitwiseXor": partial(_bitwise, lambda total, shared: total - shared * 2),
    "Cast": _cast,
    "CastLike": _cast,
    "IsInf": _is_infinite,
    "Mod": _remainder,
    "Where": _where,
}
