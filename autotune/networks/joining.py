"""Joins dense layers: a gate with what it scales, those side by side, what lies around them, and a narrow MLP."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial

import numpy as np

from autotune.language.activations import ACTIVATIONS
from autotune.language.elementwise import C
from autotune.language.expr import Call, Expr
from autotune.language.reference import Array
from autotune.networks.convolution_joins import CONVOLUTION_JOINS, ConvolutionJoiner
from autotune.networks.graph import PRODUCT_INPUTS, Graph, Node, Value
from autotune.networks.norm_joins import FOLDED_NORM, NORM, join_norms
from autotune.networks.patterns import Match
from autotune.networks.patterns.spelling import Spelling, dense, same_views
from autotune.networks.products import has_fixed_floats, input_types, is_affine
from autotune.networks.rotary_joins import ROTARY, join_rotations
from autotune.networks.views import View
from autotune.operators.formula import spell
from autotune.spec.dtypes import FLOATS, numpy_dtype
from autotune.spec.sizes import highest

# Gives one constant with the rows of several, in that type. None if they may change.
Stack = Callable[[tuple[Value, ...], str], Value | None]

GATE, SIBLINGS, MLP = "gate", "siblings", "mlp"
IF_MEASURED = (FOLDED_NORM, ROTARY, MLP, *CONVOLUTION_JOINS)  # these are made only where the logs show that they pay
JOINS = (GATE, SIBLINGS, NORM, *IF_MEASURED)

_ALIGNED = 8  # columns of each part, so that its rows can be read in place
_WIDEST_ENDS = 256  # of an MLP whose input and sums stay on the chip
_MANY_ROWS = 1024  # below them, its hidden activations are little beside its weights
_STACKED = ("w", "bias", "scales", "zeros")
_PLAIN_INPUTS = PRODUCT_INPUTS.index("zeros") + 1  # later ones belong to eight-bit arrays and to norms
_READ_VIEWS = ("attention", "compute", "elementwise")


def stacked_data(values: tuple[Value, ...], dtype: str) -> Value | None:
    def data() -> Array:
        with np.errstate(over="ignore"):
            arrays = [each.array() for each in values]
            return np.concatenate([n.astype(numpy_dtype(dtype), copy=False) if dtype in FLOATS else n for n in arrays])

    shape = (sum(each.shape[0] for each in values), *values[0].shape[1:])
    return Value(shape, dtype, data) if all(each.data and not each.is_wide for each in values) else None


def join_products(
    graph: Graph,
    apart: Container[Match] = (),
    stack: Stack = stacked_data,
    frozen: Container[Value] = (),
    written_to: Mapping[Value, Value] | None = None,
) -> list[Match]:
    """In place: the first layer of each join becomes the whole. Those in `apart` keep their parts.

    Those `IF_MEASURED` are the other way round, and are made only if they are among them. `frozen` inputs never change.
    """
    found: list[Match] = []
    stack = cache(stack)  # layers that share weights still do

    def wants(name: str, layers: Sequence[Node]) -> bool:
        found.append((name, tuple(each.inputs[1].shape for each in layers)))
        return (found[-1] in apart) == (name in IF_MEASURED)

    for join in (_Joiner.gates, _Joiner.siblings):
        if layers := list(filter(_is_plain, graph.nodes)):
            join(_Joiner(graph, stack, wants), layers)
    if layers := list(filter(_is_plain, graph.nodes)):
        join_norms(graph, layers, wants, lambda value: bool(value.data) or value in frozen)
    if layers and written_to:
        bare = [n for n in layers if is_affine(n.formula) and not any(map(n.settings.get, ("gate", "moments")))]
        join_rotations(graph, bare, wants, written_to)
    _Joiner(graph, stack, wants).convolutions(frozen)
    _Joiner(graph, stack, wants).mlps()
    return list(dict.fromkeys(found))


def _is_plain(node: Node, op: str = "dense") -> bool:
    """With floats in and out. Its weight may be codes."""
    x = node.inputs[0] if node.op == op else None
    is_float = x and not x.data and x.stored_as == node.output.stored_as == node.output.dtype in FLOATS
    return bool(is_float and not any(node.inputs[_PLAIN_INPUTS:]))


def _acts_on_rows(node: Node) -> bool:
    """A dense layer, or a convolution that is one for each pixel, with constant weights and nothing joined to it."""
    if not (_is_plain(node) or _is_plain(node, "conv2d")) or not has_fixed_floats(node):
        return False
    is_unset = all(set(np.ravel(value)) == {0 if key == "pad" else 1} for key, value in node.settings.items())
    return is_unset and math.prod(node.inputs[1].shape[2:]) == 1


def _activation(formula: Expr) -> str | None:
    is_one = isinstance(formula, Call) and formula.op in ACTIVATIONS and is_affine(formula.args[0])
    return formula.op if is_one else None  # type: ignore[attr-defined]


class _Joiner:
    def __init__(self, graph: Graph, stack: Stack, wants: Callable[[str, Sequence[Node]], bool]) -> None:
        self._graph, self._stack, self._wants = graph, stack, wants
        self._spelling, self._readers = Spelling(graph), graph.readers()
        self._becomes: dict[Node, list[Node]] = {}

    def _finish(self) -> None:
        self._graph.nodes = [new for node in self._graph.nodes for new in self._becomes.get(node, [node])]
        self._graph.drop_unused()

    def _source(self, layer: Node) -> tuple[object, ...]:
        """Equal for layers that read the same rows, with weights of one kind."""
        x, codes = layer.inputs[0], layer.given("scales") and (layer.inputs[1].dtype, bool(layer.given("zeros")))
        return self._spelling.reshaped_from(x)[-1], x.shape, codes, *layer.settings.items()

    def _private_maker(self, value: Value) -> Node | None:
        """Through reshapes, if nothing else reads any of them."""
        chain = [each for each, _ in self._spelling.views(value)]
        is_private = all(len(self._readers[each]) == 1 and each not in self._graph.outputs for each in chain)
        is_reshaped = chain[-1] is self._spelling.reshaped_from(value)[-1]
        return self._spelling.maker(chain[-1]) if is_private and is_reshaped else None

    def _operands(self, layers: Sequence[Node]) -> list[Value | None] | None:
        """The whole's inputs after x."""
        whole: dict[str, Value | None] = {}
        for name, dtype in input_types(layers[0], layers[0].output.dtype).items():
            if name in _STACKED:
                parts = tuple(layer.given(name) for layer in layers)
                whole[name] = self._stack(parts, dtype) if all(parts) else None
        is_whole = all(whole.get(name) for layer in layers for name in _STACKED if layer.given(name))
        return [*map(whole.get, PRODUCT_INPUTS[1:])] if is_whole else None

    def gates(self, layers: list[Node]) -> None:
        """The product of two layers has become the residual of either."""
        for layer in layers:
            formula = layer.formula
            if not (isinstance(formula, Call) and formula.op == "mul" and formula.args[1] is C):
                continue
            other = self._private_maker(layer.inputs[3])
            if not other or not _is_plain(other) or self._source(other) != self._source(layer):
                continue
            both = {layer: formula.args[0], other: other.formula}
            gate, up = (layer, other) if _activation(both[layer]) else (other, layer)
            if not (name := _activation(both[gate])) or not is_affine(both[up]):
                continue
            if (operands := self._operands([gate, up])) and self._wants(GATE, [gate, up]):
                layer.inputs, layer.formula = [layer.inputs[0], *operands], both[up]
                layer.settings = layer.settings | {"gate": name}
        self._finish()

    def siblings(self, layers: list[Node]) -> None:
        groups: dict[object, list[Node]] = {}
        for layer in layers:
            is_free = not layer.inputs[3] and "gate" not in layer.settings and layer.output.shape[-1] % _ALIGNED == 0
            if is_free and self._is_read_in_place(layer.output, dense(layer.output)):
                groups.setdefault((*self._source(layer), spell(layer.formula)), []).append(layer)
        for group in groups.values():
            if len(group) < 2 or not (operands := self._operands(group)) or not self._wants(SIBLINGS, group):
                continue
            first, ends = group[0], np.cumsum([0, *(each.output.shape[-1] for each in group)]).tolist()
            whole = Value((*first.output.shape[:-1], ends[-1]), first.output.dtype)
            for layer, start, stop in zip(group, ends, ends[1:], strict=False):
                part = {"rearrange": partial(_columns, start, stop)}
                self._becomes[layer] = [Node("view", [whole], layer.output, part, label=layer.label)]
            first.inputs, first.output = [first.inputs[0], *operands], whole
            self._becomes[first].insert(0, first)
        self._finish()

    def _is_read_in_place(self, value: Value, view: View | None) -> bool:
        """Whether being a slice would cost it no copy that it does not need already."""
        may_need_copy = same_views(view, dense(value))
        return not (may_need_copy and value in self._graph.outputs) and all(
            self._is_read_in_place(reader.output, view and view.rearranged(reader.settings["rearrange"]))
            if reader.op == "view"
            else reader.op in _READ_VIEWS or not may_need_copy
            for reader in self._readers[value]
        )

    def convolutions(self, frozen: Container[Value]) -> None:
        def is_fixed(value: Value) -> bool:
            return bool(value.data) or any(each in frozen for each, _ in self._spelling.views(value))

        floats = (node for node in self._graph.nodes if _is_plain(node, "conv2d") and not node.given("scales"))
        layers = [node for node in floats if all(map(is_fixed, filter(None, node.inputs[1:3])))]
        ConvolutionJoiner(self._graph, layers, self._wants, self._private_maker).join()

    def mlps(self) -> None:
        for second in filter(_acts_on_rows, self._graph.nodes):
            hidden, (n, width, *_) = second.inputs[0], second.inputs[1].shape
            first = self._private_maker(hidden)
            if not first or first.op != second.op or not _acts_on_rows(first) or first.inputs[3]:
                continue
            is_whole = first.output is hidden or (first.op == "dense" and first.inputs[1].shape[0] == width)
            is_narrow = max(first.inputs[1].shape[1], n) <= _WIDEST_ENDS
            has_rows = is_whole and highest(hidden.size) >= _MANY_ROWS * width and hidden not in second.inputs[1:]
            if is_narrow and has_rows and self._wants(MLP, [first, second]):
                second.inputs = [*first.inputs[:2], second.inputs[1], first.inputs[2], *second.inputs[2:4]]
                second.op, second.settings = "mlp", {"inner": first.formula, "is_pointwise": first.op == "conv2d"}
        self._finish()


def _columns(start: int, stop: int, array: Array) -> Array:
    return array[(*[slice(None)] * (len(array.shape) - 1), slice(start, stop))]
