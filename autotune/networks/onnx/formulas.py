"""A model's arithmetic on shapes that vary. Its results are formulas, which the host evaluates for each call.

An element of a whole number or a truth value is an int or a size. One of a float is a `Quotient` of those.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from autotune.language.elementwise import A, B
from autotune.language.reference import Array
from autotune.networks.definitions.positions import full, of_sizes
from autotune.networks.graph import Graph, Value
from autotune.networks.lengths import extremes, is_negative, least, most, settled
from autotune.networks.onnx.call import Call, require, type_named
from autotune.networks.views import broadcast_to
from autotune.spec.dtypes import ELEMENT_TYPES, numpy_dtype
from autotune.spec.errors import WorkloadError
from autotune.spec.sizes import at_most, factor_of, variables, varies

_LONGEST = 64  # elements; a larger tensor is no shape
_EXACT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}  # of the whole numbers that each holds
_LONGEST_TABLE = 1 << 24
# Each with the number of its first inputs whose elements it moves.
_MOVERS = dict.fromkeys(
    (
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ),
    1,
) | {"Concat": _LONGEST}


@dataclass(frozen=True)
class Quotient:
    numerator: int
    denominator: int = 1  # positive

    @property
    def is_exact(self) -> bool:
        """Whether no rounding gave it, so that arithmetic on it gives what the model's does."""
        return not varies(self.denominator) and self.denominator.bit_count() == 1

    def __float__(self) -> float:
        return self.numerator / self.denominator


def _truncated(left: int, right: int) -> int:
    if extremes(right)[0] <= 0 <= extremes(right)[1]:
        raise ValueError(f"it divides by {right!r}, which can be zero")
    if is_negative(right):
        return -_truncated(left, -right)
    return most(left, 0) // right - most(-left, 0) // right


def _remainder(call: Call, left: int, right: int) -> int:
    quotient = _truncated(left, right)
    if call.setting("fmod"):
        return left - quotient * right
    return -(-left % -right) if is_negative(right) else left % right


def _equal(left: int, right: int) -> int:
    return settled(at_most(left, right) * at_most(right, left))


_WHOLE: dict[str, Callable[..., int]] = {
    "Abs": lambda x: most(x, -x),
    "Add": operator.add,
    "Div": _truncated,
    "Max": lambda *all_: reduce(most, all_),
    "Min": lambda *all_: reduce(least, all_),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda holds, yes, no: no + holds * (yes - no),
}
_TRUTHS: dict[str, Callable[..., int]] = {
    "And": operator.mul,
    "Equal": _equal,
    "Greater": lambda x, y: at_most(y + 1, x),
    "GreaterOrEqual": lambda x, y: at_most(y, x),
    "Less": lambda x, y: at_most(x + 1, y),
    "LessOrEqual": at_most,
    "Not": lambda x: 1 - x,
    "Or": most,
}
# Of the numerator and the denominator of each operand.
_FLOAT: dict[str, Callable[..., tuple[int, int]]] = {
    "Add": lambda a, b, c, d: (a * d + c * b, b * d),
    "Ceil": lambda a, b: (-(-a // b), 1),
    "Div": lambda a, b, c, d: (a * d, b * c),
    "Floor": lambda a, b: (a // b, 1),
    "Mul": lambda a, b, c, d: (a * c, b * d),
    "Neg": lambda a, b: (-a, b),
    "Sub": lambda a, b, c, d: (a * d - c * b, b * d),
}


def evaluated(call: Call, compute: Callable[[list[Any]], list[Value]]) -> list[Value] | None:
    """None unless the node depends on sizes alone, and has a formula. `compute` runs it on constants."""
    given = list(filter(None, call.inputs))
    if call.op in ("Shape", "Size") and variables(*call.x.shape):
        shape = call.x.shape[call.setting("start", 0) : call.setting("end")]
        return [_value(shape if call.op == "Shape" else math.prod(shape), "int64")]
    if call.op == "CastLike" and call.x.formulas is not None:
        return _cast(call.x, call.inputs[1].dtype)
    if all(each.data for each in given) or not all(each.data or each.formulas is not None for each in given):
        return None
    if call.op == "ConstantOfShape":
        return [_filled(call, *compute([Value.of(np.zeros(0, np.int64))]))]
    if any(each.size > _LONGEST or not _is_finite(each) for each in given):
        return None
    if call.op in _MOVERS:
        return _moved(call.inputs, _MOVERS[call.op], compute)
    if call.op == "Cast":
        return _cast(call.x, type_named(call.setting("to")))
    return _on_floats(call) if given[-1].dtype in _EXACT_BITS else _on_whole_numbers(call)


def _is_finite(value: Value) -> bool:
    return not value.data or (value.array().dtype.kind not in "OSUc" and bool(np.isfinite(value.array()).all()))


def _map(function: Callable[..., Any], *arrays: Any) -> Array:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*(np.array(each, object) for each in arrays)), object)


def _elements(value: Value) -> Array:
    if value.formulas is not None:
        return value.formulas
    is_float = value.dtype in _EXACT_BITS
    return _map((lambda x: Quotient(*float(x).as_integer_ratio())) if is_float else int, value.array())


def _value(elements: Any, dtype: str) -> Value:
    """A constant, if no size is left in it."""
    is_float = dtype in _EXACT_BITS
    array = np.array(elements, object) if is_float else _map(settled, elements)
    parts = [part for x in array.flat for part in ((x.numerator, x.denominator) if is_float else [x])]
    if variables(*parts):
        return Value(array.shape, dtype, formulas=array)
    return Value.of(array.astype(np.float64 if is_float else np.int64).astype(numpy_dtype(dtype)))


def _moved(inputs: list[Any], count: int, compute: Callable[[list[Any]], list[Value]]) -> list[Value] | None:
    """The node moves the elements' positions in their place."""
    if any(each and not each.data for each in inputs[count:]):
        return None
    elements, positions = list[Any](), []
    for each in inputs[:count]:
        positions.append(Value.of(np.arange(len(elements), len(elements) + each.size).reshape(each.shape)))
        elements += _elements(each).flat
    results = compute(positions + inputs[count:])
    return [_value(_map(elements.__getitem__, each.array()), inputs[0].dtype) for each in results]


def _cast(x: Value, to: str) -> list[Value] | None:
    elements = _elements(x) if x.dtype in _EXACT_BITS else _map(Quotient, _elements(x))
    if to in _EXACT_BITS:
        return [_value(elements, to)]
    if not all(_fits(each, x.dtype) for each in elements.flat):
        return None
    if to == "bool":
        return [_value(_map(lambda each: 1 - _equal(each.numerator, 0), elements), to)]
    whole = _map(lambda each: _truncated(each.numerator, each.denominator), elements)
    limits = np.iinfo(to) if to.startswith(("int", "uint")) and not to.endswith(("t2", "t4")) else None
    fits = limits and all(limits.min <= end <= limits.max for each in whole.flat for end in extremes(each))
    return [_value(whole, to)] if fits else None


def _fits(x: Quotient, dtype: str) -> bool:
    """Whether the type holds its parts. One division of those rounds to the right side of every whole number."""
    ends = (abs(end) for part in (x.numerator, x.denominator) for end in extremes(part))
    return dtype not in _EXACT_BITS or max(ends) <= 1 << _EXACT_BITS[dtype]


def _on_whole_numbers(call: Call) -> list[Value] | None:
    if call.op in ("ReduceProd", "ReduceSum") and len(call.x.shape) == 1 and not call.setting("noop_with_empty_axes"):
        total = (math.prod if call.op == "ReduceProd" else sum)(_elements(call.x).tolist())
        return [_value([total] if call.setting("keepdims", 1) else total, call.x.dtype)]
    function = (_WHOLE | _TRUTHS | {"Mod": partial(_remainder, call)}).get(call.op)
    if not function or any(each.dtype in _EXACT_BITS for each in call.inputs):
        return None
    dtype = "bool" if call.op in _TRUTHS else call.inputs[-1].dtype
    return [_value(_map(function, *map(_elements, call.inputs)), dtype)]


def _on_floats(call: Call) -> list[Value] | None:
    def result(*operands: Quotient) -> Quotient | None:
        rounds = call.op in ("Floor", "Ceil")
        if not all(_fits(each, call.x.dtype) and (rounds or each.is_exact) for each in operands):
            return None
        parts = _FLOAT[call.op](*(part for each in operands for part in (each.numerator, each.denominator)))
        unit = math.gcd(*map(factor_of, parts))
        return Quotient(*(settled(part // unit) for part in parts)) if extremes(parts[1])[0] > 0 else None

    if call.op not in _FLOAT:
        return None
    results = _map(result, *map(_elements, call.inputs))
    return None if None in results.flat else [_value(results, call.x.dtype)]


def _filled(call: Call, element: Value) -> Value:
    shape, dtype = _elements(call.x).tolist(), call.typed(element.dtype)
    require(dtype in ELEMENT_TYPES, f"of {dtype}, by sizes that vary")
    require(all(extremes(length)[0] > 0 for length in shape), f"whose result {tuple(shape)} is empty at some sizes")
    if dtype not in _EXACT_BITS:
        return full(call.graph, shape, element, dtype)
    return call.graph.view(call.graph.in_device_memory(element, dtype), partial(broadcast_to, shape=shape))


def as_tensor(graph: Graph, value: Value, dtype: str | None) -> Value:
    """For kernels to read. A size as a float is an element of a table of all its values, at an offset that varies."""
    if value.dtype not in _EXACT_BITS:
        return of_sizes(graph, list(_elements(value).flat), value.shape, value.dtype)
    dtype = dtype or ("float32" if value.dtype == "float64" else value.dtype)

    def number(size: int) -> Value:
        (low, high), unit = extremes(size), factor_of(size) or 1
        if (high - low) // unit >= _LONGEST_TABLE:
            raise WorkloadError(f"{size!r} is used as a float, and takes more than {_LONGEST_TABLE:,} values")
        table = Value.of(np.arange(low, high + 1, unit).astype(np.float32))
        table.is_wide, at = True, (size - low) // unit
        return graph.view(graph.in_device_memory(table, dtype), lambda whole: whole[slice(at, at + 1),])

    def quotient(x: Quotient) -> Value:
        if x.denominator == 1:
            return number(x.numerator)
        return graph.elementwise(A / B, number(x.numerator), number(x.denominator))

    parts = [quotient(each) for each in _elements(value).flat]
    joined = graph.add("concat", parts, (len(parts),), axis=0) if len(parts) > 1 else parts[0]
    return graph.view(joined, lambda flat: flat.reshape(value.shape))
