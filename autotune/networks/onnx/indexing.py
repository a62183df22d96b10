"""Converters of operators that read or write by indices from data, or that make indices."""

from dataclasses import replace
from typing import Any

from autotune.language.expr import Expr
from autotune.language.functions import equal, where
from autotune.language.indices import from_the_front
from autotune.networks.definitions import elements, indexing, positions, reductions, scatter
from autotune.networks.definitions.positions import replaced
from autotune.networks.graph import Readable, Value
from autotune.networks.lengths import extremes, most, same_shapes, settled
from autotune.networks.onnx.call import Call, Converter, require, type_named
from autotune.networks.onnx.formulas import Quotient
from autotune.networks.precision import survives
from autotune.spec.dtypes import ELEMENT_TYPES, FLOATS
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import varies

_COMBINED = {"none": "", "add": "add", "max": "maximum", "min": "minimum"}
_LARGEST_K = 64


def table_of(call: Call) -> Value:
    """The first input, in the type of the result. A constant that this type would lose is stored as it is."""
    x, dtype = call.x, call.typed(call.x.dtype)
    return x if dtype == x.dtype else replace(x, dtype=dtype, is_wide=not survives(x.array(), dtype))


def _gather_elements(call: Call) -> Value:
    return indexing.take_along(call.graph, table_of(call), call.inputs[1], call.axis(0))


def _gather_points(call: Call) -> Value:
    return indexing.take_points(call.graph, table_of(call), call.inputs[1], call.setting("batch_dims", 0))


def _scatter(call: Call) -> Value:
    x, (_, indices, updates), kind = table_of(call), call.inputs, call.setting("reduction", "none")
    require(kind in _COMBINED, f"with the reduction {kind}")
    needed = (*indices.shape[:-1], *x.shape[indices.shape[-1] :]) if call.op == "ScatterND" else indices.shape
    if not same_shapes(updates.shape, needed):
        raise ValueError(f"updates of shape {updates.shape} do not fit indices of shape {indices.shape}")
    if call.op == "ScatterND":
        return scatter.put_points(call.graph, x, indices, updates, _COMBINED[kind])
    return scatter.put_along(call.graph, x, indices, updates, call.axis(0), _COMBINED[kind])


def _write_cache(call: Call) -> Value:
    cache, update, axis, starts = table_of(call), call.inputs[1], call.axis(-2), call.input(2)

    def element(old: Readable, new: Readable, *given: Any) -> Expr:
        at = given[bool(starts) :]
        j = at[axis] - given[0][at[0]] if starts else at[axis]
        j = j % cache.shape[axis] if call.setting("mode") == "circular" else j
        return where((j >= 0) & (j < update.shape[axis]), new[replaced(at, axis, j)], old[at])

    return call.graph.compute([cache, update, *filter(None, [starts])], cache.shape, cache.dtype, element)


def _one_hot(call: Call) -> Value:
    x, values, [depth] = call.x, call.inputs[2], call.numbers("depth", (), 1)
    [axis] = call.axes(call.setting("axis", -1), len(x.shape) + 1)
    indices = elements.cast(call.graph, x, "int64")

    def element(index: Readable, choices: Readable, *at: Expr) -> Expr:
        own: Expr = index[replaced(at, axis)]
        own = from_the_front(own, int(depth)) if call.opset >= 11 else own
        return where(equal(own, at[axis]), choices[1], choices[0])

    shape = (*x.shape[:axis], int(depth), *x.shape[axis:])
    return call.graph.compute([indices, values], shape, call.typed(values.dtype), element)


def _range(call: Call) -> Value:
    def whole(name: str, position: int) -> Any:
        [number] = call.numbers(name, (), position, sizes=True)
        up, down = (number.numerator, number.denominator) if isinstance(number, Quotient) else (number, 1)
        require(down == 1 and (varies(up) or float(up).is_integer()), "in fractions, by sizes that vary")
        return up if varies(up) else int(up)

    start, limit, step = whole("start", 0), whole("limit", 1), whole("delta", 2)
    require(not varies(step) and step, "with a step that varies or is zero")
    count = settled(most(ceil_div(limit - start if step > 0 else start - limit, abs(step)), 0))
    require(extremes(count)[0] > 0, f"whose result {(count,)} is empty at some sizes")
    return positions.arange(call.graph, count, call.typed(call.x.dtype), start, step)


def _triangle(call: Call) -> Value:
    upper, k = bool(call.setting("upper", 1)), call.input(1)
    return positions.triangle(call.graph, table_of(call), k or 0, upper)


def _eye(call: Call) -> Value:
    dtype = call.typed(type_named(to) if (to := call.setting("dtype")) else call.x.dtype)
    require(dtype in ELEMENT_TYPES, f"to {dtype}")
    return call.graph.compute([], call.x.shape, dtype, lambda i, j: where(equal(i + call.setting("k", 0), j), 1, 0))


def _reverse_sequences(call: Call) -> Value:
    time, batch = call.setting("time_axis", 0), call.setting("batch_axis", 1)

    def element(x: Readable, lengths: Readable, *at: Expr) -> Expr:
        length = lengths[at[batch]]
        return x[replaced(at, time, where(at[time] < length, length - 1 - at[time], at[time]))]

    return call.graph.compute(call.inputs, call.x.shape, call.typed(call.x.dtype), element)


def _position(call: Call) -> Value:
    axis = call.axis(0)
    found = reductions.position_of(call.graph, call.x, axis, call.op.lower(), call.setting("select_last_index"))
    return found if call.setting("keepdims", 1) else call.reshaped(found, replaced(found.shape, axis))


def _hardmax(call: Call) -> Value:
    """Before opset 13 it runs over all axes from its own on."""
    axis = call.axis(-1 if call.opset >= 13 else 1)
    x = call.x if call.opset >= 13 else call.reshaped(call.x, (*call.x.shape[:axis], -1))

    def element(best: Readable, *at: Expr) -> Expr:
        return where(equal(best[replaced(at, axis, 0)], at[axis]), 1.0, 0.0)

    found = reductions.position_of(call.graph, x, axis, "argmax")
    return call.reshaped(call.graph.compute([found], x.shape, x.dtype, element), call.x.shape)


def _top(call: Call) -> list[Value]:
    [k], axis = call.numbers("k", (), 1), call.axis(-1)
    require(0 < k <= _LARGEST_K, f"with k outside 1 to {_LARGEST_K}")
    if extremes(call.x.shape[axis])[0] < k:
        raise ValueError(f"there are fewer than {k} elements")
    found = reductions.top_positions(call.graph, call.x, axis, k, bool(call.setting("largest", 1)))
    return [indexing.take_along(call.graph, call.x, found, axis), found]


def _scan(call: Call) -> Value:
    [axis] = call.axes(call.numbers("axis", (), 1))
    require(call.x.dtype in (*FLOATS, "int32", "int64"), f"on {call.x.dtype}")
    return reductions.cumsum(call.graph, call.x, axis, call.setting("exclusive"), call.setting("reverse"))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter),
    "ArgMax": _position,
    "ArgMin": _position,
    "CumSum": _scan,
    "EyeLike": _eye,
    "GatherElements": _gather_elements,
    "GatherND": _gather_points,
    "Hardmax": _hardmax,
    "OneHot": _one_hot,
    "Range": _range,
    "ReverseSequence": _reverse_sequences,
    "TensorScatter": _write_cache,
    "TopK": _top,
    "Trilu": _triangle,
}
