"""Makes a weighted mean into what a core computes: picks the axes, and stores what a core cannot read in place."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from autotune.codegen.kernels.attention.problem import Attention
from autotune.language.definition import tolerance_of
from autotune.language.expr import Access, Axis, Call, Const, Expr, Reduce, Tensor, accesses, reductions, substitute
from autotune.language.linear import linear
from autotune.schedule.sketch import forms
from autotune.schedule.sketch.attention.algebra import Factor, Sum, Values, factors, is_rounding, product
from autotune.schedule.sketch.attention.combination import Combination
from autotune.schedule.sketch.attention.masks import bounded
from autotune.schedule.sketch.attention.softmax import WeightedMean
from autotune.schedule.sketch.draft import Draft
from autotune.spec.dtypes import FLOATS, SIZES
from autotune.spec.sizes import highest, varies


@dataclass(frozen=True, eq=False)
class Attended(Expr):
    """What a core computes. Other rules see only which tensors it reads."""

    problem: Attention  # but for its output and result, which are the tensor that holds this node, and the node

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        p = self.problem
        reads = (read for part in (p.q, p.k, p.v, p.score, *p.lengths) for read in accesses(part))
        return tuple(each[(0,) * len(each.shape)] for each in dict.fromkeys(read.tensor for read in reads))

    @cached_property
    def free_axes(self) -> tuple[Axis, ...]:
        return self.problem.output.axes


class ProblemBuilder:
    """Of the problem for a mean over the axes of `tensor`. The tensors that it needs first gather in `stored`."""

    def __init__(self, draft: Draft, values: Values, tensor: Tensor, mean: WeightedMean) -> None:
        self._draft, self._values, self._tensor, self._mean = draft, values, tensor, mean
        self.stored: list[Tensor] = []

    def build(self) -> tuple[Attention, list[Factor]] | None:
        """With the factors that multiply its result."""
        mean, tensor, key = self._mean, self._tensor, self._mean.key
        found = max(self._products(), key=lambda each: each[0].length, default=None)
        if found is None:
            return None
        node, q, k, scales = found
        v, outside = self._plain(mean.value, key)
        shared = [axis for axis in tensor.axes if axis not in (*k.free_axes, *v.free_axes, mean.column)]
        compared = {axis for each in self._comparisons() for axis in each.free_axes if axis.extent > 1}
        query = max(shared, key=lambda axis: (axis in compared, axis in q.free_axes, axis.extent), default=Axis(1))
        if not shared:
            tensor = replace(tensor, shape=(1, *tensor.shape), axes=(query, *tensor.axes))
        [depth], dot = node.axes, Reduce(q * k, node.axes)
        score = Sum(conditions=mean.score.conditions)
        for coefficient, each in mean.score.terms:
            score.add(substitute(each, {node: product([(dot, 1), *scales])}), coefficient)
        score, bounds = bounded(self._values, score, query, key)
        lengths = tuple(self._hoisted(each) for each in bounds.lengths)
        groups = (
            (axis, _group(axis, [k, v, *lengths]))
            for axis in tensor.axes
            if axis not in (query, mean.column, *(a for each in bounds.begins + bounds.ends for a in each.free_axes))
        )
        head, group = max(groups, key=lambda pair: pair[1], default=(None, 1))
        head, dtype = head if group > 1 else None, self._dtype(q, k, v)
        q_read = self._operand("q", q, dtype, query, depth)
        k_read = self._operand("k", k, dtype, key, depth, head, group)
        v_read = self._operand("v", v, dtype, key, mean.column, head, group)
        own = Reduce(q_read * k_read, (depth,))
        problem = Attention(
            *(tensor, own, q_read, k_read, v_read, query, key, depth, mean.column),
            dot=own,
            score=self._hoisted(substitute(score.value(), {dot: own}), own),
            begins=tuple(bounds.begins),
            ends=tuple(bounds.ends),
            lengths=lengths,
            head=head,
            group=group,
        )
        return problem, [(self._hoisted(each), power) for each, power in outside + mean.outside]

    def _comparisons(self) -> Iterator[Expr]:
        """Of the key with other indices."""
        for part in (*self._mean.score.conditions, *(each for _, each in self._mean.score.terms)):
            for node in part.walk():
                if node.dtype == "bool" and self._mean.key in node.free_axes and not accesses(node):
                    yield node

    def _products(self) -> Iterator[tuple[Reduce, Expr, Expr, list[Factor]]]:
        """Each sum in the score that could be q . k, with those and the factors that it could be taken out of."""
        key = self._mean.key
        for node in (node for _, term in self._mean.score.terms for node in _outermost_reductions(term)):
            if node.op == "add" and len(node.axes) == 1 and node.dtype.is_float:
                [depth], parts = node.axes, factors(node.body)
                inside = [each for each in parts if depth in each[0].free_axes]
                sides = [[each for each in inside if (key in each[0].free_axes) == has] for has in (False, True)]
                if all(sides):
                    (q, q_scales), (k, k_scales) = (self._plain(product(side), depth) for side in sides)
                    scales = [
                        (self._values.inlined(each), power) for each, power in parts if (each, power) not in inside
                    ]
                    # Keys that differ for each query, as relative positions do, are no operand.
                    if forms.long_axes(k.free_axes) <= {depth, *self._mean.value.free_axes}:
                        yield node, q, k, scales + q_scales + k_scales

    def _plain(self, side: Expr, along: Axis) -> tuple[Expr, list[Factor]]:
        """The read behind any views, roundings and constant factors, if it is no wider. And those factors."""
        best: tuple[Expr, list[Factor]] = (side, [])
        scales: list[Factor] = []
        while (inner := self._values.opened(side)) is not None:
            parts = factors(inner)
            varying = [each for each in parts if each[0].free_axes]
            if len(varying) != 1 or varying[0][1] < 0 or along not in inner.free_axes:
                break
            side = varying[0][0]
            scales = scales + [(self._values.inlined(each), power) for each, power in parts if not each.free_axes]
            saved = SIZES[best[0].dtype] - SIZES[side.dtype]
            if (isinstance(side, Access) and side.dtype in FLOATS and saved >= 0) or (is_rounding(side) and saved > 0):
                best = side, scales
        return best

    def _dtype(self, q: Expr, k: Expr, v: Expr) -> str:
        """A core rounds the weights to its operands' type, which the tolerance has to allow."""
        dtype, *others = {forms.operand_type(side, other) for side, other in ((q, k), (k, q), (v, q))}
        return "float32" if others or tolerance_of(dtype) > self._draft.definition.tolerance else dtype

    def _operand(
        self, word: str, side: Expr, dtype: str, line: Axis, inner: Axis, head: Axis | None = None, group: int = 1
    ) -> Access:
        if isinstance(side, Access) and side.dtype == dtype and (read := self._in_place(side, line, inner)):
            return read
        axes = [axis for axis in self._tensor.axes if axis in side.free_axes and axis not in (line, inner)]
        indices: list[Expr] = [axis // group if axis is head else axis for axis in axes]
        if head in axes:
            axes[axes.index(head)] = shared = Axis(head.extent // group)
            side = substitute(side, dict.fromkeys(quotients_of(head, side), shared))
        return self._store(word, side, (*axes, line, inner), dtype).tensor[*indices, line, inner]

    def _in_place(self, read: Access, line: Axis, inner: Axis) -> Access | None:
        """With `inner` as its last index, and `line` stepping through one other."""
        if read.tensor.table is not None or read.data_indices or read.limits:
            return None
        (*outer, last), (*shape, width) = read.indices, read.tensor.shape
        if last is not inner:  # heads that lie side by side get an axis
            own, rest = Combination.of(self._values, last).split(inner)
            if own != [(1, inner)] or not rest.is_multiple_of(inner.extent) or width % inner.extent != 0:
                return None
            outer, shape, width = [*outer, rest.over(inner.extent)], [*shape, width // inner.extent], inner.extent
        if line.extent == 1 and line not in read.free_axes:
            outer, shape = [*outer, line], [*shape, 1]
        steps = [form and form.steps[line] for form in (linear(index) for index in outer if line in index.free_axes)]
        if steps != [1] or any(inner in index.free_axes for index in outer):
            return None
        return read if len(outer) < len(read.indices) else replace(read.tensor, shape=(*shape, width))[*outer, inner]

    def _hoisted(self, expr: Expr, dot: Expr | None = None) -> Expr:
        """With reads in place of other reductions, and of costly functions that all keys share."""
        if expr is dot or expr.is_index:
            return expr
        is_shared = dot is not None and self._mean.key not in expr.free_axes and bool(expr.free_axes)
        if isinstance(expr, Reduce) or (is_shared and expr.dtype.is_float and forms.is_costly(expr)):
            axes = tuple(axis for axis in (*self._tensor.axes, self._mean.key) if axis in expr.free_axes)
            return self._store("part", expr, axes)
        parts = {child: self._hoisted(child, dot) for child in expr.children if reductions(child) or dot is not None}
        return substitute(expr, parts)

    def _store(self, word: str, expr: Expr, axes: tuple[Axis, ...], dtype: str | None = None) -> Access:
        named = replace(self._draft, pending=(*self._draft.pending, *self.stored))
        tensor, read = forms.as_tensor(named.fresh_name(self._tensor, word), expr, axes, dtype)
        self.stored.append(tensor)
        return read


def _outermost_reductions(expr: Expr) -> Iterator[Reduce]:
    inner = {each for node in reductions(expr) for each in reductions(node.body)}
    return (node for node in reductions(expr) if node not in inner)


def quotients_of(axis: Axis, expr: Expr) -> dict[Expr, int]:
    """The nodes that divide the axis by a number, with those."""
    nodes = (node for node in expr.walk() if isinstance(node, Call) and node.op == "floordiv" and node.args[0] is axis)
    return {node: by.value for node in nodes if isinstance(by := node.args[1], Const) and isinstance(by.value, int)}


def _group(axis: Axis, parts: list[Expr]) -> int:
    """How many neighbours along the axis have all of `parts` in common."""
    quotients = {node: by for part in parts for node, by in quotients_of(axis, part).items()}
    group, *others = set(quotients.values()) or {highest(axis.extent)}
    is_bare = any(axis in substitute(part, dict.fromkeys(quotients, Const(0))).free_axes for part in parts)
    return 1 if others or is_bare or varies(axis.extent) or axis.extent % group else group
