"""Finds the values of a 16-bit model that must be kept in float32, since they would overflow or vanish.

Kernels compute in float32, so only what is stored is at risk. Inputs and the results of products are taken to be of
ordinary size. Probes of that size go through the nodes between, which shows a norm or a mask however it is spelled.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from autotune.language.activations import ACTIVATIONS
from autotune.language.elementwise import A, B, ops_of, values_of
from autotune.language.expr import Access, Axis, Call, Const, as_expr, call
from autotune.language.reference import Array
from autotune.networks.graph import FACTORS, Graph, Node, Readable, Value
from autotune.operators.products import CONVOLUTIONS, PRODUCTS
from autotune.operators.quantization import LIMITS
from autotune.spec.sizes import highest

_LARGEST_ORDINARY = 1e3
_SIZES = np.append(np.geomspace(1e-3, _LARGEST_ORDINARY, 13).repeat(16), 0)
_LEAST_PEAK = 1e-2  # of probes. Below it, a value of size one has become subnormal
_LEAST_LIVE_CHANNEL = 0.1  # its deviation, as a share of the largest
_MOST_CANCELLED = 8  # deviations between a mean and zero
_RANGES = {"float16": (2.0**-14, 65504.0)}  # of normal numbers
_FLOAT32_RANGE = (2.0**-126, 3.39e38)  # and bfloat16's


def fits(sizes: Array | float, dtype: str) -> Array:
    """Whether each keeps all of the type's digits."""
    least, most = _RANGES.get(dtype, _FLOAT32_RANGE)
    return np.asarray((sizes == 0) | ((least <= sizes) & (sizes <= most)))


def overflows(array: Array, dtype: str) -> bool:
    return bool(peak(array) > _RANGES.get(dtype, _FLOAT32_RANGE)[1])


def peak(array: Array) -> float:
    """The largest magnitude, apart from infinities, which every type holds."""
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def survives(array: Array, dtype: str) -> bool:
    """Small elements may vanish beside large ones."""
    return array.dtype.name == dtype or bool(fits(peak(array), dtype))


def needs_float32(deviation: Array, factor: Array, mean: Array, dtype: str) -> bool:
    """Of a batch norm on its own: its factor is out of range, or its product and its term all but cancel."""
    is_lost = _is_live(deviation) & ~fits(np.abs(factor).ravel(), dtype)
    return bool(is_lost.any()) or peak(mean * factor) > _MOST_CANCELLED * peak(deviation)


def _is_live(deviation: Array) -> Array:
    """Trained networks have channels that are all but switched off, and those may vanish."""
    return np.abs(deviation).ravel() > peak(deviation) * _LEAST_LIVE_CHANNEL


class ProductRanges:
    """Follows the size of a product's weights and bias, by channel, through what is folded into them."""

    def __init__(self, product: Node) -> None:
        (w, bias), self._dtype = product.inputs[1:3], product.output.dtype
        self._peaks, self._bias = np.zeros(1), bias.array() if bias and bias.data else np.zeros(1)
        if scales := product.given("scales"):  # without groups they stay in float32, and the codes are exact
            self._peaks = np.abs(scales.array()).max(1) * LIMITS[w.dtype][1] * ("group" in product.settings)
        elif w.data:
            by_channel = np.moveaxis(w.array(), 0 if product.op in CONVOLUTIONS else -2, 0)
            self._peaks = np.abs(by_channel).max(tuple(range(1, by_channel.ndim)))
        self._has_lost_a_channel = False

    @property
    def is_wide(self) -> bool:
        return self._has_lost_a_channel or not survives(self._peaks, self._dtype) or overflows(self._bias, self._dtype)

    def admit(self, op: str, vector: Array, deviation: Value | None) -> bool:
        """Whether to fold it. Batch norm's factor always folds, as the product alone may be out of range as well."""
        peaks, bias, dtype = self._peaks, values_of(call(op, A, B), [self._bias, vector]), self._dtype
        loses = overflows(bias, dtype) and not self.is_wide
        if op in FACTORS:
            peaks = np.abs(values_of(call(op, A, B), [peaks, vector]))
            if not np.isfinite(peaks).all():
                return False
            lost = fits(self._peaks, dtype) & ~fits(peaks, dtype)
            if deviation:
                self._has_lost_a_channel |= bool((lost & _is_live(deviation.array())).any())
            loses = not deviation and (loses or bool(lost.any()))
        elif (vector == vector[0]).all():  # an epsilon
            loses |= not survives(vector, dtype)
        if not loses:
            self._peaks, self._bias = peaks, bias
        return not loses


def widen(graph: Graph) -> None:
    """Sets `is_wide` on each value that is out of float16's range, if a later node can bring it back."""
    if not any(value.dtype == "float16" for value in (*graph.inputs.values(), *(n.output for n in graph.nodes))):
        return
    readers, makers = graph.readers(), {node.output: node for node in graph.nodes}
    signs = np.random.default_rng(0)  # each source has its own, so that two never cancel
    probes = defaultdict[Value, Array](lambda: _SIZES * signs.choice([-1, 1], _SIZES.size))
    between, needed = [], set[Value]()
    for node in graph.nodes:
        kinds = [each.settings.get("kind") for each in readers[node.output]]
        if node.op in PRODUCTS:
            mask = node.inputs[3] if kinds in (["softmax"], ["log_softmax"]) else None
            if mask and overflows(probes[mask], "float16") and not _is_harmless_mask(mask, (), makers):
                node.output.is_wide = True
                needed.add(mask)
            probes[node.output] = probes[node.output] * (1e9 if node.output.is_wide else 1)
            if isinstance(last := node.formula, Call) and last.op in ACTIVATIONS:
                probes[node.output] = values_of(call(last.op, A), [probes[node.output]])
        elif node.op == "attention":
            for mask in (each for each in node.inputs[3:] if each.dtype != "bool"):
                needed.add(mask)
        elif node.op in ("quantize", "dequantize"):
            needed.update(node.inputs)
        elif node.op == "compute":
            needed.update(node.inputs)
            if node.output.dtype == "float16" and (chosen := _out_of_range_choices(node, probes)):
                between.append(node)
                probes[node.output] = max(chosen, key=peak)
        elif node.op not in ("opaque", "task"):
            if node.binary_op == "add" and kinds == ["softmax"]:
                [softmax] = readers[node.output]
                axes = [axis - len(node.output.shape) for axis in softmax.settings["axes"]]
                if any(_is_harmless_mask(term, axes, makers) for term in node.inputs):
                    continue
            between.append(node)
            for constant in (each for each in node.inputs if each.data):
                constant.is_wide |= node.output.dtype == "float16" and not _survives_in(node, constant.array())
            operands = [_largest(each.array()) if each.data else probes[each] for each in node.inputs]
            probes[node.output] = _probed(node, operands)
    for node in reversed(between):
        is_at_risk = _is_at_risk(probes[node.output])
        is_kept = is_at_risk and node.output in needed
        node.output.is_wide |= is_kept and node.output.dtype == "float16"
        if is_kept or node.op == "reduce" or (node.op == "elementwise" and not is_at_risk):
            needed.update(node.inputs)


def _out_of_range_choices(node: Node, probes: Mapping[Value, Array]) -> list[Array]:
    """Of the numbers and the inputs' elements that a `compute` node may give as they are, such as a mask's -1e9."""
    inputs = [(Readable.in_order(each), each) for each in node.inputs]
    values, found = {own.tensor: each for own, each in inputs}, []
    waiting = [as_expr(node.settings["element"](*(own for own, _ in inputs), *map(Axis, node.output.shape)))]
    while waiting:
        if isinstance(last := waiting.pop(), Call) and last.op == "where":
            waiting += last.operands
        elif isinstance(last, Const):
            found.append(np.full_like(_SIZES, highest(last.value)))
        elif isinstance(last, Access) and (x := values.get(last.tensor)) and x.stored_as != "bool":
            found.append(probes[x] if not x.data else _SIZES if x.stored_as == "float16" else _largest(x.array()))
    return [each for each in found if overflows(each, "float16")]


def _is_at_risk(probes: Array) -> bool:
    """An epsilon shows in the last probe, where every source is zero."""
    return overflows(probes, "float16") or 0 < peak(probes) < _LEAST_PEAK or not fits(peak(probes[-1:]), "float16")


def _survives_in(node: Node, array: Array) -> bool:
    if "div" in ops_of(node.formula) and array.dtype.name != "float16":
        return bool(fits(np.abs(array), "float16").all())
    return survives(array, "float16")


def _largest(constant: Array) -> Array:
    """It stands for the whole constant."""
    size = peak(constant)
    return np.full_like(_SIZES, size if (constant == size).any() else -size)


def _probed(node: Node, operands: list[Array]) -> Array:
    x, kind = operands[0], node.settings.get("kind")
    if node.op == "elementwise":
        is_power = ops_of(node.formula) == {"mul"} and not any(isinstance(each, Const) for each in node.formula.walk())
        if is_power and len(set(node.inputs)) == 1:
            return _SIZES**2  # even the squares of bounded values vanish
        values = values_of(node.formula, operands)
        return values.clip(-1e38, 1e38) if "exp" in ops_of(node.formula) else values  # elsewhere, a pole or a mask
    if node.op != "reduce":
        padding = np.full_like(x, node.settings.get("value", 0))
        return max(*operands, padding if overflows(padding, "float16") else x, key=peak)
    if kind == "sum":
        return x.clip(-1e38, 1e38) * math.prod(highest(node.inputs[0].shape[axis]) for axis in node.settings["axes"])
    if kind in ("max", "min"):
        return np.full_like(x, (np.fmax if kind == "max" else np.fmin).reduce(x))
    # A mean has its elements' size, yet does not cancel them.
    by_kind = {"mean": x / 2, "softmax": _SIZES.clip(0, 1), "standardize": np.copysign(_SIZES.clip(0, 8), x)}
    return by_kind.get(kind or "", x)


def _is_harmless_mask(term: Value, axes: Sequence[int], makers: dict[Value, Node]) -> bool:
    """Whether float16 serves as well for this term of a softmax's scores. `axes` count from the end."""
    if term.data:  # it may turn into minus infinity, if each row keeps an ordinary term
        tops = term.array().max(tuple(axis for axis in axes if -axis <= len(term.shape)))
        return peak(term.array()) > _LARGEST_ORDINARY and bool((np.abs(tops) <= _LARGEST_ORDINARY).all())
    while (maker := makers.get(term)) and maker.op == "view":
        term = maker.inputs[0]
    # Zeros and ones, times a number such as -10,000.
    factors = maker.inputs if maker and maker.binary_op == "mul" else ()
    return any(_LARGEST_ORDINARY < abs(each.number or 0) <= _RANGES["float16"][1] for each in factors)
