"""Moves `quantize` and `dequantize` nodes to where others can take them in. No rounding is added or dropped."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.language.elementwise import A, op_on
from autotune.networks.definitions.convolutions import pool, slides_in, whole_product
from autotune.networks.definitions.joining import concat
from autotune.networks.definitions.quantization import CONVERSIONS, element_of
from autotune.networks.definitions.reductions import as_definition
from autotune.networks.definitions.sampling import nearest
from autotune.networks.graph import Graph, Node, Value
from autotune.networks.lengths import same
from autotune.operators.network.rearrange import MOST_PARTS
from autotune.operators.products import PRODUCTS
from autotune.spec.dtypes import DTYPES, FLOATS
from autotune.spec.sizes import variables

_DEFINED_REDUCTIONS = ("sum", "mean", "max", "min")


def is_per_tensor(conversion: Node) -> bool:
    return all(each.size == 1 for each in conversion.inputs[1:] if each)


def are_alike(ours: Sequence[Value | None], theirs: Sequence[Value | None]) -> bool:
    """Of two conversions' scales and zero points."""
    pairs = zip(ours, theirs, strict=True)
    return all(a is b or (a and b and a.number is not None and a.number == b.number) for a, b in pairs)


def needs_floats(reader: Node) -> bool:
    """Whether a `dequantize` before it would be a kernel of its own. A product has taken any codes that it can."""
    is_reduction = reader.op == "reduce" and reader.settings["kind"] not in _DEFINED_REDUCTIONS
    return is_reduction or reader.op in (*PRODUCTS, "attention", "pad", "task")


def move_conversions(graph: Graph) -> None:
    """What only moves or chooses elements then works on codes. Codes that are only decoded and encoded again stay."""
    if any(node.op in CONVERSIONS for node in graph.nodes):
        mover = _Mover(graph)
        for node in graph.nodes:
            mover.place(node)
        graph.nodes = list(mover.makers.values())
        graph.drop_unused()


class _Mover:
    def __init__(self, graph: Graph) -> None:
        self.makers: dict[Value, Node] = {}
        self._readers, self._outputs = graph.readers(), set(graph.outputs)

    def place(self, node: Node) -> Value:
        maker = self.makers.get(node.inputs[0]) if node.inputs else None
        if maker and maker.op == "dequantize" and is_per_tensor(maker):
            codes, scale, zero = maker.inputs
            if _only_reorders(node) or (_only_chooses(node) and scale and (scale.number or 0) > 0):
                moved = self.place(replace(node, inputs=[codes], output=Value(node.output.shape, codes.dtype)))
                node = replace(maker, inputs=[moved, scale, zero], output=node.output)
            elif node.op == "quantize" and _undoes(node, maker):
                node = Node("view", [codes], node.output, {"rearrange": lambda whole: whole}, label=node.label)
            elif encoder := self._encoder_to_pass(node, maker):
                x = encoder.inputs[0]
                x = self.place(replace(node, inputs=[x], output=Value(x.shape, x.dtype)))
                moved = self.place(replace(encoder, inputs=[x, scale, zero], output=Value(x.shape, codes.dtype)))
                node = replace(maker, inputs=[moved, scale, zero], output=node.output)
        elif maker and node.op == "quantize" and is_per_tensor(node) and self._may_follow(maker):
            parts = (
                replace(node, inputs=[x, *node.inputs[1:]], output=Value(x.shape, node.output.dtype))
                for x in maker.inputs
            )
            node = replace(maker, inputs=list(map(self.place, parts)), output=node.output)
        self.makers[node.output] = node
        return node.output

    def _is_private(self, value: Value) -> bool:
        return len(self._readers[value]) < 2 and value not in self._outputs

    def _encoder_to_pass(self, node: Node, dequantize: Node) -> Node | None:
        """The `quantize` before a ReLU, which may as well come first: rounding keeps zero, and the order of values."""
        (codes, scale, _), is_relu = dequantize.inputs, node.op == "elementwise" and op_on(node.formula, A) == "relu"
        encoder = self.makers.get(codes) if is_relu and all(map(self._is_private, (codes, dequantize.output))) else None
        if not encoder or encoder.op != "quantize" or encoder.inputs[0].data:
            return None
        return encoder if _undoes(encoder, dequantize) and scale.number > 0 else None

    def _may_follow(self, node: Node) -> bool:
        """Whether it may as well come after the `quantize` that reads it."""
        if not self._is_private(node.output) or any(x not in self.makers for x in node.inputs):
            return False
        if node.op == "concat":
            return len(node.inputs) <= MOST_PARTS and all(self.makers[x].op == "dequantize" for x in node.inputs)
        if not _only_reorders(node) or not self._is_private(node.inputs[0]):
            return False
        source = self.makers[node.inputs[0]]  # attention writes in the order that suits the views after it
        return self._may_follow(source) if source.op == "view" else source.op != "attention"


def _only_reorders(node: Node) -> bool:
    return node.op == "view" and same(node.inputs[0].size, node.output.size)


def _only_chooses(node: Node) -> bool:
    if node.op == "resize":
        return bool(node.settings["mode"] == "nearest")
    return _has_fixed_windows(node) and node.settings["kind"] == "max"


def _has_fixed_windows(node: Node) -> bool:
    """Whether it is a pool that the general definition has too."""
    sides = node.inputs[0].shape[2:] if node.settings.get("ceil") else ()
    return node.op == "pool" and not variables(*node.settings["pad"], *sides)


def _undoes(quantize: Node, dequantize: Node) -> bool:
    codes, scale, _ = dequantize.inputs
    is_alike = are_alike(quantize.inputs[1:], dequantize.inputs[1:])
    keeps_digits = DTYPES[codes.dtype].bits == 8 and dequantize.output.dtype != "bfloat16"
    return is_alike and keeps_digits and codes.dtype == quantize.output.dtype and bool(scale.number)


def with_definitions(graph: Graph) -> Graph:
    """With a `compute` node for each conversion that is left, and for what no other workload does on codes.

    So are the pools beside a conversion, which can then take it in. The graph itself does not change.
    """
    decoded = {node.output for node in graph.nodes if node.op == "dequantize"}
    encoded = {node.inputs[0] for node in graph.nodes if node.op == "quantize"}

    def defined(node: Node) -> Node:
        if node.op in CONVERSIONS:
            marked = {"element": element_of(node), "conversion": node.op}
            return replace(node, op="compute", inputs=list(filter(None, node.inputs)), settings=marked)
        if node.op not in ("concat", "pool", "reduce", "resize", *PRODUCTS):
            return node
        x, own, settings = node.inputs[0], Graph(), node.settings
        is_of_codes = node.output.dtype not in (*FLOATS, "float64")
        is_beside = x in decoded or is_of_codes or node.output in encoded
        if node.op in PRODUCTS and node.output.dtype == "int32":
            whole_product(own, node)
        elif node.op == "concat" and is_of_codes:
            concat(own, node.inputs, settings["axis"])
        elif node.op == "resize" and is_of_codes:
            nearest(
                own, x, node.output.shape, [*zip(settings["steps"], settings["starts"], settings["units"], strict=True)]
            )
        elif is_beside and _has_fixed_windows(node):
            pool(
                own, x, slides_in(settings, settings["kernel"][2 - len(x.shape) :]), settings["kind"], settings["ceil"]
            )
        elif is_beside and node.op == "reduce" and settings["kind"] in _DEFINED_REDUCTIONS:
            as_definition(own, x, settings["axes"], settings["kind"], node.output.dtype)
        return replace(own.nodes[0], output=node.output, label=node.label) if own.nodes else node

    return replace(graph, nodes=list(map(defined, graph.nodes)))
