"""Inlines views, cheap element-wise nodes and `compute` nodes into the `compute` nodes that read them.

A cheap element-wise node after one becomes one too. So a mask's chain is one kernel, and so is a sum of embeddings.
So is all that lies between a `dequantize` and a `quantize`, with one reduction at most.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from operator import and_
from typing import Any

from autotune.language.elementwise import expanded, ops_of
from autotune.language.expr import (
    Access,
    Axis,
    Call,
    Const,
    Expr,
    Reduce,
    Tensor,
    accesses,
    as_expr,
    as_float,
    call,
    converted,
    substitute,
    volume,
)
from autotune.language.reference import values_over
from autotune.networks.definitions.elements import broadcast_read
from autotune.networks.graph import Graph, Node, Readable, Value
from autotune.networks.lengths import extremes
from autotune.networks.views import View
from autotune.spec.dtypes import ELEMENT_TYPES, FLOATS, SIZES
from autotune.spec.integers import dense_strides
from autotune.spec.sizes import highest, lowest, varies

# Other formulas stay formulas, whose neighbours are rewritten together so that they do not cancel.
_JOINING = {"add", "sub", "mul", "div", "maximum", "minimum", "abs", "relu", "leaky", "sin", "cos"}
_COSTLY = {"div", "fmod", "exp", "expm1", "log", "log1p", "pow", "sqrt", "rsqrt"}
_COSTLY |= {"sin", "cos", "tanh", "erf", "normal_cdf"}
_MOST_TERMS, _MOST_REPEATED_TERMS = 160, 96  # of an expression that is inlined
_MOST_READS = 2  # of one input, which its expression then replaces
_MOST_INPUTS, _MOST_JOINED_TERMS = 16, 800  # of the result, which a workload must spell
_MOST_TRIED = 1 << 16  # values of an index


@dataclass(frozen=True)
class _Form:
    """A value's element, as an expression of stand-ins for the values that it reads."""

    axes: tuple[Axis, ...]
    body: Expr
    has_compute: bool
    decodes: bool = False  # whether a `dequantize` is part of it

    @cached_property
    def terms(self) -> list[Expr]:
        return list(self.body.walk())

    @cached_property
    def reads(self) -> Counter[Tensor]:
        return Counter(each.tensor for each in accesses(self.body))

    @cached_property
    def reduces(self) -> bool:
        return any(isinstance(each, Reduce) for each in self.terms)

    def at(self, indices: Sequence[Expr]) -> Expr:
        return substitute(self.body, dict(zip(self.axes, indices, strict=False)))


def with_inlining(graph: Graph) -> Graph:
    """The graph itself does not change."""
    if not any(node.op == "compute" for node in graph.nodes):
        return graph
    inliner = _Inliner(graph)
    result = replace(graph, nodes=list(map(inliner.visit, graph.nodes)))
    result.drop_unused()
    return result


class _Inliner:
    def __init__(self, graph: Graph) -> None:
        self._readers, self._outputs = graph.readers(), set(graph.outputs)
        self._conversions = {node.output: node.settings.get("conversion") for node in graph.nodes}
        # Attention writes in whichever order suits the views after it.
        self._attended = {node.output for node in graph.nodes if node.op == "attention"}
        self._forms: dict[Value, _Form] = {}
        self._stand_ins: dict[Value, Readable] = {}
        self._values: dict[Tensor, Value] = {}

    def visit(self, node: Node) -> Node:
        if not (own := self._own_form(node)):
            return node
        taken = [x for x in dict.fromkeys(node.inputs) if self._takes(node, own, x)]
        # What may be written in place stays a kernel, which must read each old element only for itself.
        is_in_place = node.settings.get("overwrites") and node.output in self._outputs
        if old := self._stand_in(node.inputs[0]).tensor if is_in_place else None:
            taken = [x for x in taken if x is not node.inputs[0] and old not in self._forms[x].reads]
        form = self._joined(node, own, taken)
        is_too_long = len(form.reads) > _MOST_INPUTS or len(form.terms) > _MOST_JOINED_TERMS
        if not is_in_place:
            self._forms[node.output] = own if is_too_long else form
        if is_too_long:
            return node
        saves_a_kernel = any(self._forms[x].has_compute and x.size == node.output.size for x in taken)
        if not (taken if node.op == "compute" else node.op == "elementwise" and saves_a_kernel):
            return node
        # The first one's layout is the result's.
        read = sorted(form.reads, key=lambda each: (each is not old, -highest(each.size)))

        def element(*given: Any) -> Expr:
            readables = dict(zip(read, given, strict=False))

            def real(access: Access, at: list[Expr]) -> Expr:
                own = readables[access.tensor]
                return own[tuple(at[: len(own.order)])]

            return replace(form, body=_with_reads(form.body, real)).at(given[len(read) :])

        return Node(
            "compute", [self._values[each] for each in read], node.output, {"element": element}, label=node.label
        )

    def _stand_in(self, x: Value) -> Readable:
        if x not in self._stand_ins:
            self._stand_ins[x] = Readable.in_order(x)
            self._values[self._stand_ins[x].tensor] = x
        return self._stand_ins[x]

    def _own_form(self, node: Node) -> _Form | None:
        is_cheap = node.op in ("compute", "view") or (node.op == "elementwise" and self._may_join(node))
        if not is_cheap or any(x.dtype not in (*ELEMENT_TYPES, "float64") for x in (*node.inputs, node.output)):
            return None
        axes, inputs = tuple(map(Axis, node.output.shape)), list(map(self._stand_in, node.inputs))
        if node.op == "compute":
            body = as_expr(node.settings["element"](*inputs, *axes))
        elif node.op == "view":
            if (at := _source_indices(node, axes)) is None:
                return None
            body = inputs[0][at]
        else:
            read = {x: broadcast_read(own, x.shape, axes) for x, own in zip(node.inputs, inputs, strict=True)}
            body = expanded(node.formula, [read[x] if x.number is None else as_expr(x.number) for x in node.inputs])
            if node.output.dtype != next(x.dtype for x in node.inputs if not x.data):
                body = converted(body, node.output.stored_as)
        if any(each.limits or each.tensor not in self._values for each in accesses(body)):
            return None
        body = as_float(body) if node.output.dtype in FLOATS else converted(body, node.output.dtype)
        return _Form(axes, body, node.op == "compute", self._conversions[node.output] == "dequantize")

    def _may_join(self, node: Node) -> bool:
        is_encoded = any(self._conversions[each.output] == "quantize" for each in self._readers[node.output])
        is_decoded = any(self._forms[x].decodes for x in node.inputs if x in self._forms)
        return is_encoded or is_decoded or ops_of(node.formula) <= _JOINING

    def _takes(self, node: Node, own: _Form, x: Value) -> bool:
        """Whether computing `x` where it is read costs less than storing it."""
        form, reads = self._forms.get(x), own.reads[self._stand_in(x).tensor]
        if not form or not reads:
            return False
        is_private = len(self._readers[x]) == 1 and x not in self._outputs
        if form.reduces:
            return is_private and x is node.inputs[0] and bool(self._conversions[node.output])
        if self._conversions[node.output] == "dequantize" and form.has_compute and self._is_reread(node.output):
            return False
        if self._conversions[x] == "dequantize" and not ops_of(form.body) & _COSTLY:  # codes are less to read
            return True
        if own.reduces and x.dtype in FLOATS:
            return False
        if isinstance(form.body, Access) and not form.has_compute:
            return not self._conversions[node.output] or self._values[form.body.tensor] not in self._attended
        if is_private and reads == 1 and not own.reduces and highest(node.output.size) <= highest(x.size):
            return len(form.terms) <= _MOST_TERMS
        read_bytes = sum(highest(each.nbytes) for each in form.reads)
        is_light = is_private or read_bytes <= highest(x.size) * SIZES[x.stored_as] or x.dtype not in FLOATS
        is_light |= bool(node.settings.get("overwrites"))  # the write can then be launched together with x
        is_short = reads <= _MOST_READS and len(form.terms) <= _MOST_REPEATED_TERMS
        return is_light and is_short and not ops_of(form.body) & _COSTLY

    def _is_reread(self, x: Value) -> bool:
        """Whether its elements may be read more than once, so that what they are decoded from is best stored."""
        readers = self._readers[x]
        return len(readers) > 1 or any(each.op == "compute" and not self._conversions[each.output] for each in readers)

    def _joined(self, node: Node, own: _Form, taken: list[Value]) -> _Form:
        def inlined(access: Access, at: list[Expr]) -> Expr:
            if (x := self._values[access.tensor]) not in taken:
                return replace(access, indices=tuple(at))
            value = self._forms[x].at(at)
            open_ends = [(i, n) for i, n in zip(at, x.shape, strict=False) if not _is_within(i, n)]
            if node.op != "compute" or not open_ends:
                return value
            is_inside = reduce(and_, ((i >= 0) & (i < n) for i, n in open_ends))  # a read outside a tensor is zero
            return call("where", is_inside, value, converted(as_expr(0), "bool") if x.dtype == "bool" else 0)

        has_compute = own.has_compute or any(self._forms[x].has_compute for x in taken)
        decodes = own.decodes or any(self._forms[x].decodes for x in taken)
        return _Form(own.axes, _with_reads(own.body, inlined), has_compute, decodes) if taken else own


def _with_reads(body: Expr, read: Callable[[Access, list[Expr]], Expr]) -> Expr:
    """With what `read` gives for each access and its indices, in which that has been done already."""

    @cache
    def visit(node: Expr) -> Expr:
        children = list(map(visit, node.children))
        if isinstance(node, Access):
            return read(node, children)
        if isinstance(node, Reduce):
            return replace(node, body=children[0])
        return replace(node, args=tuple(children)) if isinstance(node, Call) else node

    return visit(body)


def _is_within(index: Expr, length: int) -> bool:
    if isinstance(index, Axis):
        return extremes(length - index.extent)[0] >= 0
    numbers = [each.value if isinstance(each, Const) else getattr(each, "extent", 0) for each in index.walk()]
    if not index.is_index or any(map(varies, numbers)) or volume(index.free_axes) > _MOST_TRIED:
        return False
    values = values_over(index, index.free_axes)
    return bool(values.min() >= 0 and values.max() < lowest(length))


def _source_indices(node: Node, at: Sequence[Axis]) -> tuple[Expr, ...] | None:
    """Of a view's input. Each is found as the address in a tensor that moves along that axis alone."""
    shape = node.inputs[0].shape

    def address(strides: Sequence[int]) -> Expr | None:
        own = tuple(0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True))
        if not (view := View(0, "", shape, own).rearranged(node.settings["rearrange"])):
            return None
        terms = [i if step == 1 else i * step for i, step in zip(at, view.strides, strict=True) if step != 0]
        return reduce(Expr.__add__, terms + [as_expr(view.offset)] * (view.offset != 0 or not terms))

    indices = []
    for axis, length in enumerate(shape):
        if (index := address([int(n == axis) for n in range(len(shape))])) is None:  # it is merged with others
            step = math.prod(shape[axis + 1 :])
            is_slow = node.output.dtype in FLOATS and (varies(step) or (axis and varies(length)))  # to divide by
            if is_slow or (flat := address(dense_strides(shape))) is None:
                return None
            index = flat // step % length if axis else flat // step
        indices.append(index)
    return tuple(indices)
