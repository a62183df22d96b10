"""Finds a softmax between two products, and scales random inputs so that its rows range from flat to peaked."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.language.expr import Access, Axis, Call, Expr, Reduce, Tensor, accesses, in_order, operands, reductions
from autotune.language.reference import Array, values_over
from autotune.spec.dtypes import DTYPES, FLOAT32, FLOATS

# The deviations of the scores in successive rows. The last overflows an exponential, and is beyond float32's tolerance.
_GAINS = (3, 0.25, 1, 2, 24)
_COARSE = 1e-3  # a tolerance
_LINEAR = ("add", "sub", "mul", "div", "where", *(f"as_{dtype}" for dtype in FLOATS))


def query_gains(shape: Sequence[int], tolerance: float) -> Array:
    gains = np.array(_GAINS if tolerance > _COARSE else _GAINS[:-1], np.float32)
    return gains[np.arange(math.prod(shape)) % len(gains)].reshape(shape)


def key_gains(count: int) -> Array:
    """Later keys are longer, so a row's maximum keeps rising."""
    return np.linspace(1.25, 0.5, count, dtype=np.float32)[::-1]


def unit_gain(slope: float, depth: int) -> float:
    """For queries, so that scores have a deviation of one. It stays well within float16."""
    return 1 / max(abs(slope) * math.sqrt(depth), 1 / 16)


@dataclass(frozen=True)
class _Found:
    """A node, the axis that was followed to it, and the constant factor on the way."""

    node: Expr
    axis: Axis
    slope: float


@dataclass(frozen=True)
class _Input:
    tensor: Tensor
    dimension: int
    slope: float


@dataclass(frozen=True)
class Softmax:
    q: _Input | None  # along the depth; none if it comes out of another product
    k: _Input | None  # along the keys
    v: _Input | None
    slope: float
    depth: int
    subtracts_maximum: bool
    gives_rows: bool  # whether the first output is linear in the weighted values

    def scales(self, usual: dict[str, float], tolerance: float) -> dict[str, float | Array]:
        scales: dict[str, float | Array] = {**usual}
        if self.v:
            scales[self.v.tensor.name] = 1.0
        if not (self.q and self.k):
            return scales
        q, k = self.q.tensor, self.k.tensor
        rows = [1 if place == self.q.dimension else extent for place, extent in enumerate(q.shape)]
        gains = query_gains(rows, tolerance if self.subtracts_maximum else 0)
        gains *= unit_gain(self.slope * self.q.slope * self.k.slope, self.depth)
        if q is k:
            return scales | {q.name: np.sqrt(gains)}
        later = (1,) * (len(k.shape) - 1 - self.k.dimension)
        return scales | {q.name: gains, k.name: key_gains(k.shape[self.k.dimension]).reshape(-1, *later)}


def softmax_in(outputs: Sequence[Tensor]) -> Softmax | None:
    """Only if there is just one. Scores that are rounded to 16 bits cannot be peaked and stay within the tolerance."""
    tensors = in_order(outputs)
    sums = [node for tensor in tensors for node in reductions(tensor.body) if _is_sum(node)]
    weighted = [(node, found) for node in sums for found in _along(node.body, node.axes[0], _is_exponential)]
    normalized = {found.node for node, found in weighted if not _other_factors(node)}
    products = [(node, found) for node, found in weighted if _other_factors(node)]
    if not normalized or len(products) != 1:
        return None
    [(second, weights)] = products
    scores = weights.node.children[0]
    dots = [found for found in _along(scores, weights.axis, _is_sum) if len(_data_factors(found.node)) == 2]
    upstream = list(_upstream(scores))
    subtracts = any(isinstance(node, Reduce) and node.op == "maximum" for node in upstream)
    if len(dots) != 1 or any(map(_rounds, upstream if subtracts else _upstream(second))):
        return None
    [dot] = dots
    assert isinstance(dot.node, Reduce)
    q, k = sorted(_data_factors(dot.node), key=lambda factor: dot.axis in factor.free_axes)
    inner = math.prod(_constant(factor) for factor in operands(dot.node.body, "mul"))
    return Softmax(
        _input(q, dot.node.axes[0]),
        _input(k, dot.axis),
        _input(_other_factors(second)[0], second.axes[0]),
        dot.slope * inner,
        dot.node.length,
        subtracts,
        outputs[0].dtype in FLOATS and _is_linear_in(outputs[0], second),
    )


def _is_sum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.op == "add" and len(node.axes) == 1


def _is_exponential(node: Expr) -> bool:
    return isinstance(node, Call) and node.op == "exp"


def _is_input(node: Expr) -> bool:
    return isinstance(node, Access) and node.tensor.body is None and node.tensor.dtype in FLOATS


def _rounds(node: Expr) -> bool:
    is_made = node.tensor.body is not None if isinstance(node, Access) else isinstance(node, Call)
    return is_made and DTYPES[node.dtype].is_float and node.dtype != FLOAT32


def _data_factors(node: Expr) -> list[Expr]:
    assert isinstance(node, Reduce)
    return [each for each in operands(node.children[0], "mul") if node.axes[0] in each.free_axes and accesses(each)]


def _other_factors(node: Reduce) -> list[Expr]:
    """Of a sum over weights, those that hold none."""
    return [each for each in _data_factors(node) if not any(_along(each, node.axes[0], _is_exponential))]


def _constant(expr: Expr) -> float:
    """Its value, or one if it varies."""
    if expr.free_axes or accesses(expr):
        return 1.0
    value = float(values_over(expr, [Axis(1)]).item())
    return value if value and math.isfinite(value) else 1.0


def _along(expr: Expr, axis: Axis, is_wanted: Callable[[Expr], bool]) -> Iterator[_Found]:
    """The wanted nodes that `expr` is an element-wise function of, through tensors, and that vary with `axis`."""
    pending, seen = [_Found(expr, axis, 1.0)], set[Expr]()
    while pending:
        node, own, slope = vars(found := pending.pop()).values()
        if node in seen or own not in node.free_axes:
            continue
        seen.add(node)
        if is_wanted(node):
            yield found
        elif isinstance(node, Access) and node.tensor.body is not None:
            pending.append(_Found(node.tensor.body, node.tensor.axes[_dimension(node, own)], slope))
        elif isinstance(node, Call):
            if node.op in ("mul", "div"):
                slope *= _constant(node.args[0]) * _constant(node.args[1]) ** (1 if node.op == "mul" else -1)
            pending += [_Found(arg, own, slope) for arg in reversed(node.operands)]


def _dimension(read: Access, axis: Axis) -> int:
    return max((place for place, index in enumerate(read.indices) if axis in index.free_axes), default=0)


def _input(expr: Expr, axis: Axis) -> _Input | None:
    """The largest that it is an element-wise function of, unless it also holds a product's results."""
    if any(_along(expr, axis, _is_sum)):
        return None
    reads = ((found.node, found) for found in _along(expr, axis, _is_input) if isinstance(found.node, Access))
    inputs = (_Input(read.tensor, _dimension(read, found.axis), found.slope) for read, found in reads)
    return max(inputs, key=lambda each: each.tensor.size, default=None)


def _upstream(expr: Expr) -> Iterator[Expr]:
    yield from expr.walk()
    for tensor in in_order([read.tensor for read in accesses(expr)]):
        yield from tensor.body.walk() if tensor.body is not None else ()


def _is_linear_in(output: Tensor, product: Expr) -> bool:
    after: set[Expr | Tensor] = set()
    for tensor in in_order([output]):
        nodes = list(tensor.body.walk()) if tensor.body is not None else []
        sources = {node for node in nodes if node is product or (isinstance(node, Access) and node.tensor in after)}
        for node in nodes if sources else ():
            is_linear = not isinstance(node, Call | Reduce) or node.op in _LINEAR
            if not is_linear and not sources.isdisjoint(node.walk()):
                return False
        after |= {tensor} if sources else set()
    return output in after
