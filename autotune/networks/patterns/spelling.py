"""Says what a value is made of, in the same terms whichever nodes a front end gave."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autotune.language.elementwise import composed
from autotune.language.expr import Access, Axis, Call, Const, Expr, as_expr, substitute, tensor
from autotune.networks.graph import Graph, Node, Readable, Value
from autotune.networks.lengths import same, same_shapes
from autotune.networks.views import Rearrange, View, reshaped_to
from autotune.spec.dtypes import FLOATS
from autotune.spec.integers import dense_strides

_CASTS = {f"as_{dtype}" for dtype in FLOATS}


@dataclass(frozen=True, eq=False)
class Leaf(Expr):
    """A value in a formula."""

    value: Value


def dense(value: Value) -> View:
    strides = (0 if n == 1 else stride for n, stride in zip(value.shape, dense_strides(value.shape), strict=True))
    return View(0, "", value.shape, tuple(strides))


def same_views(left: View | None, right: View) -> bool:
    return bool(
        left and same_shapes((*left.shape, *left.strides, left.offset), (*right.shape, *right.strides, right.offset))
    )


def padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


class Spelling:
    """Patterns add their nodes to `graph`, whose own are set aside meanwhile."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._readers, self._outputs = graph, graph.readers(), set(graph.outputs)
        self._makers = {node.output: node for node in graph.nodes}
        self._formulas: dict[Node, Expr | None] = {}
        self._repeats: dict[Value, set[int]] = {}
        self._shared: dict[Any, tuple[Value, list[Node]]] = {}

    def once(self, make: Callable[..., Value], *arguments: Any) -> Value:
        """`make(self, *arguments)`, which all matches share. Each adds the same nodes, and the earliest place stays."""
        if (key := (make, arguments)) in self._shared:
            self.graph.nodes += self._shared[key][1]
        else:
            count = len(self.graph.nodes)
            self._shared[key] = make(self, *arguments), self.graph.nodes[count:]
        return self._shared[key][0]

    def maker(self, term: Expr | Value, op: str = "") -> Node | None:
        value: Any = term.value if isinstance(term, Leaf) else term
        node = self._makers.get(value) or next((new for new in self.graph.nodes if new.output is value), None)
        return node if node and op in ("", node.op) else None

    def formula(self, value: Value) -> Expr | None:
        """Of leaves, if its node works element by element."""
        if (node := self.maker(value)) and node not in self._formulas:
            is_formula = node.op == "elementwise"
            self._formulas[node] = composed(node.formula, [*map(Leaf, node.inputs)]) if is_formula else _pointwise(node)
        return self._formulas[node] if node else None

    def plain(self, term: Expr) -> Expr:
        """Without casts between floats, and without views that change nothing."""
        if isinstance(term, Call) and term.op in _CASTS and self._is_float(term.args[0]):
            return self.plain(term.args[0])
        if not isinstance(term, Leaf):
            return term
        if source := next((x for x in self.reshaped_from(term.value)[1:] if x.shape == term.value.shape), None):
            return self.plain(Leaf(source))
        inner = self.formula(term.value)
        inner = inner.args[0] if isinstance(inner, Call) and inner.op in _CASTS else inner
        is_cast = isinstance(inner, Leaf) and self._is_float(inner) and self._is_float(term)
        return self.plain(inner) if inner and is_cast else term

    @staticmethod
    def _is_float(term: Expr) -> bool:
        return isinstance(term, Leaf) and term.value.dtype in FLOATS

    def value(self, term: Expr) -> Value | None:
        return own.value if isinstance(own := self.plain(term), Leaf) else None

    def arguments(self, term: Expr, op: str) -> tuple[Expr, ...]:
        """None of them, unless it is a call of `op`."""
        own = self.formula(value) if (value := self.value(term)) else self.plain(term)
        return own.args if isinstance(own, Call) and own.op == op else ()

    def pairs(self, term: Expr, op: str) -> list[tuple[Expr, ...]]:
        """The arguments of an op that commutes, both ways round."""
        return [own, own[::-1]] if (own := self.arguments(term, op)) else []

    def number(self, term: Expr) -> float | None:
        if isinstance(own := self.plain(term), Const):
            return float(own.value) if isinstance(own.value, int | float) else None
        if not isinstance(own, Leaf):
            return None
        is_known = own.value.data and self.graph.knows_constants and own.value.size == 1
        return float(own.value.array().item()) if is_known else own.value.number

    def scaled(self, term: Expr) -> tuple[Expr, float] | None:
        """What it is a multiple of, and the factor."""
        for x, factor in self.pairs(term, "mul"):
            if number := self.number(factor):
                return x, number
        if (own := self.arguments(term, "div")) and (number := self.number(own[1])):
            return own[0], 1 / number
        return None

    def same(self, left: Expr, right: Expr) -> bool:
        return left is right or (self.value(left) or left) is self.value(right)

    def views(self, value: Value) -> Iterator[tuple[Value, View | None]]:
        """Itself and each value that it is a view of, with how it would lie in a dense one, if strides can say."""
        steps: list[Rearrange] = []
        while True:
            view: View | None = dense(value)
            for step in reversed(steps):
                view = view and view.rearranged(step)
            yield value, view
            if not (node := self.maker(value, "view")) or node.inputs[0].data:
                return
            value, steps = node.inputs[0], [*steps, node.settings["rearrange"]]

    def reshaped_from(self, value: Value) -> list[Value]:
        """Itself first, then those that hold its elements in the same order."""
        return [x for x, view in self.views(value) if same(x.size, value.size) and same_views(view, dense(value))]

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        """From as far back as possible, since a reshape between may need a copy."""
        source = [value, *(x for x in self.reshaped_from(value) if x.shape == tuple(shape))][-1]
        return source if source.shape == tuple(shape) else self.graph.view(source, reshaped_to(shape))

    def repeats(self, value: Value, depth: int = 16) -> set[int]:
        """The axes along which it is known not to change."""
        if value not in self._repeats:
            ones = {axis for axis, length in enumerate(value.shape) if length == 1}
            self._repeats[value] = ones | (self._find_repeats(value, depth) if depth else set())
        return self._repeats[value]

    def _find_repeats(self, value: Value, depth: int) -> set[int]:
        rank = len(value.shape)
        if value.data:
            array = value.array() if self.graph.knows_constants else None
            return set() if array is None else {n for n in range(rank) if np.all(array == array.take([0], n))}
        if not (node := self.maker(value)) or (node.op != "view" and not self.formula(value)):
            return set()
        found = set(range(rank))
        for x in node.inputs:
            own = self.repeats(x, depth - 1)
            if node.op == "view":
                strides = tuple(0 if axis in own else step for axis, step in enumerate(dense(x).strides))
                view = View(0, "", x.shape, strides).rearranged(node.settings["rearrange"])
                return {axis for axis, stride in enumerate(view.strides) if not stride} if view else set()
            added = rank - len(x.shape)
            found &= {*range(added), *(added + axis for axis in own)}
        return found

    def narrowed(self, value: Value, axes: set[int]) -> Value:
        """Its first element along those axes."""
        part = tuple(slice(1 if axis in axes else None) for axis in range(len(value.shape)))
        return self.graph.view(value, lambda array: array[part]) if any(value.shape[n] != 1 for n in axes) else value

    def only_feeds(self, inner: Value, end: Value) -> bool:
        """Whether nothing needs it once `end` is made another way."""
        seen, waiting = {inner, end}, [inner] * (inner is not end)
        while waiting and len(seen) < 32:
            if (value := waiting.pop()) in self._outputs:
                return False
            waiting += (fresh := {node.output for node in self._readers[value]} - seen)
            seen |= fresh
        return not waiting

    def parts_of(self, end: Value) -> set[Node]:
        """The element-wise nodes and views just before it, which serve nothing else."""
        node = self.maker(end)
        if not node or (node.op != "view" and not self.formula(end)):
            return {node} if node and node.op == "batch_matmul" else set()
        return {node}.union(*(self.parts_of(x) for x in node.inputs if len(self._readers[x]) == 1))


def is_cast_to_float(node: Node) -> bool:
    formula = _pointwise(node)
    return isinstance(formula, Call) and formula.op in _CASTS and isinstance(formula.args[0], Leaf)


def _pointwise(node: Node) -> Expr | None:
    """The element of a `compute` node, if it reads each input at its own position alone."""
    if node.op != "compute":
        return None
    axes = [Axis(length) for length in node.output.shape]
    inputs = {
        tensor(f"x{n}", x.shape or (1,), x.dtype.replace("float64", "float32")): x for n, x in enumerate(node.inputs)
    }
    readables = (Readable(own, tuple(range(len(x.shape)))) for own, x in inputs.items())
    body, leaves = as_expr(node.settings["element"](*readables, *axes)), dict[Expr, Expr]()
    for access in (each for each in body.walk() if isinstance(each, Access)):
        x = inputs.get(access.tensor)
        if not x or access.limits or len(x.shape) > len(axes):
            return None
        for index, length, axis in zip(access.indices[::-1], x.shape[::-1], axes[::-1], strict=False):
            is_first = length == 1 and isinstance(index, Const) and index.value == 0
            if not is_first and not (index is axis and same(length, axis.extent)):
                return None
        leaves[access] = Leaf(x)
    formula = substitute(body, leaves)
    return formula if all(isinstance(each, Leaf | Const | Call) for each in formula.walk()) else None
