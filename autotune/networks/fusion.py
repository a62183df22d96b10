"""Fusion, which is inlining: a node takes the formulas of its inputs into its own.

A product's epilogue grows first, for both front ends. Other chains grow while a graph is lowered, since a formula can
be read through a reshape in one layout and not in another. Stored logs name the workloads that these rules give.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.language.elementwise import OPERANDS, A, B, C, composed, ops_of
from autotune.language.expr import Expr, as_expr, call
from autotune.networks import quantized
from autotune.networks.activations import recognise
from autotune.networks.conversions import move_conversions, needs_floats
from autotune.networks.graph import FACTORS, Graph, Node, Value
from autotune.networks.joining import join_products
from autotune.networks.patterns import Match, replace_patterns
from autotune.networks.patterns.spelling import is_cast_to_float
from autotune.networks.precision import ProductRanges, widen
from autotune.networks.products import apply_folds, is_by_channel
from autotune.operators.formula import LONGEST, words
from autotune.operators.products import PRODUCTS
from autotune.operators.quantization import EIGHT_BITS
from autotune.spec.sizes import variables

_MOST_ACTIVATION_NODES = 12
_CHEAP = {"add", "sub", "mul", "maximum", "minimum", "abs", "leaky", "relu", "relu6", "hardswish"}


@dataclass(frozen=True)
class Fused:
    formula: Expr
    operands: tuple[Any, ...]  # a product's accumulator, or views of buffers


def inlined(node: Node, inputs: Mapping[Value, Fused]) -> Fused | None:
    """None if an input is neither given nor a number, or if no workload can spell that much."""
    tensors = [each for each in node.inputs if each.number is None]
    if any(each not in inputs for each in tensors):
        return None
    operands = tuple(dict.fromkeys(operand for each in tensors for operand in inputs[each].operands))
    if len(operands) > len(OPERANDS):
        return None
    names = dict(zip(operands, OPERANDS.values(), strict=False))
    inner = {each: composed(inputs[each].formula, [names[own] for own in inputs[each].operands]) for each in tensors}
    formula = composed(node.formula, [inner[each] if each in inner else as_expr(each.number) for each in node.inputs])
    return Fused(formula, operands) if len(words(formula)) <= LONGEST else None


def is_shared(value: Value, readers: set[Node], is_output: bool) -> bool:
    """Whether its readers would compute it more than once. In a split, each takes only a part."""
    read = sum(min(value.size, each.output.size) if each.op == "view" else value.size for each in readers)
    return read + value.size * is_output > value.size


def is_costly_to_broadcast(value: Value, formula: Expr, reader: Node) -> bool:
    return value.size < reader.output.size and not ops_of(formula) <= _CHEAP


def fuse(graph: Graph, residuals: bool = True, apart: Container[Match] = ()) -> list[Match]:
    """Gives the patterns and the joins that it met. Those in `apart` keep their parts."""
    graph.drop_unused()
    patterns = replace_patterns(graph, apart)
    return patterns + fuse_products(graph, residuals, apart) + join_products(graph, apart)


def fuse_products(graph: Graph, residuals: bool, apart: Container[Match] = ()) -> list[Match]:
    graph.drop_unused()
    move_conversions(graph)
    fuser = _Fuser(graph)
    for product in [node for node in graph.nodes if node.op in PRODUCTS]:
        is_whole = product.output.dtype == "int32"
        fuser.take_padding(product)
        fuser.take_codes(product, graph.knows_constants)
        if product.output.dtype == "int32":
            continue
        ranges = ProductRanges(product) if graph.knows_constants else None
        while fuser.take_scale_or_shift(product, ranges) or fuser.take_input_scale(product):
            pass
        is_unscaled = is_whole and not any(op in FACTORS for op, _ in product.folds)  # no 16 bits hold such sums
        apply_folds(product)
        product.formula = A + B if product.inputs[2] else A
        fuser.take_activation(product)
        if residuals and fuser.take_residual(product):
            fuser.take_activation(product)
        product.output.is_wide = is_unscaled or bool(ranges and ranges.is_wide)
        fuser.take_quantize(product)
    graph.nodes = fuser.nodes()
    graph.drop_unused()
    found = _take_qdqs(graph, residuals, apart)
    if graph.knows_constants:
        widen(graph)
    return found


def _take_qdqs(graph: Graph, residuals: bool, apart: Container[Match]) -> list[Match]:
    """Once every product has taken the codes that it can, so that a `dequantize` has only its true readers."""
    fuser, found = _Fuser(graph), dict[Match, None]()

    def wants(product: Node) -> bool:
        found[match := ("qdq", (product.inputs[1].shape, product.output.shape))] = None
        return match not in apart

    for product in [node for node in graph.nodes if node.op in PRODUCTS and node.given("out_scale")]:
        fuser.take_qdq(product, residuals, wants)
    graph.nodes = fuser.nodes()
    graph.drop_unused()
    return [*found]


def extend_epilogues(graph: Graph, unfinished: Container[Node], residuals: bool) -> None:
    """Of products that have one already. Only the `unfinished` take more than a `quantize`."""
    move_conversions(graph)
    fuser = _Fuser(graph)
    for product in [node for node in graph.nodes if node.op in PRODUCTS and node.output.dtype not in EIGHT_BITS]:
        if product in unfinished:
            fuser.take_activation(product)
            if residuals and not product.inputs[3] and fuser.take_residual(product):
                fuser.take_activation(product)
        if "precision" not in product.settings:
            fuser.take_quantize(product)
    graph.nodes = fuser.nodes()


class _Fuser:
    """It keeps each node's place and each value's readers up to date, so that no step scans the graph."""

    def __init__(self, graph: Graph) -> None:
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self._outputs, self._readers = set(graph.outputs), graph.readers()
        self._makers = {node.output: node for node in graph.nodes}

    def nodes(self) -> list[Node]:
        return sorted(self.places, key=self.places.__getitem__)

    def _absorb(self, product: Node, *nodes: Node) -> None:
        """The product moves to the place of the last, where all of its new inputs exist."""
        for node in nodes:
            self.places[product], product.output = self.places.pop(node), node.output
            self._makers[node.output] = product
            for value in node.inputs:
                self._readers[value].discard(node)

    def _is_private(self, value: Value, readers: Sequence[Node]) -> bool:
        return value not in self._outputs and self._readers[value] <= set(readers)

    def _only_reader(self, y: Value, in_place: bool = True) -> Node | None:
        reader = next(iter(self._readers[y]), None)
        return (
            reader if reader and self._is_private(y, [reader]) and (not in_place or _is_in_place(reader, y)) else None
        )

    def _note_reads(self, product: Node) -> None:
        for value in filter(None, product.inputs):
            self._readers[value].add(product)

    def take_codes(self, product: Node, knows_constants: bool) -> None:
        """Of its weight, and then of its input. A product of whole numbers needs both, and a cast of its result."""
        maker, cast = self._makers.get(product.inputs[0]), None
        has_codes = quantized.can_take_input(product, maker)
        if product.output.dtype == "int32":
            for each in filter(is_cast_to_float, self._readers[product.output]):
                each.output.is_wide, cast = True, self._only_reader(product.output, in_place=False)
            if not (cast and has_codes):
                return
        if quantized.take_weight(product, knows_constants) and maker and has_codes:
            quantized.take_input(product, maker)
            self._absorb(product, *filter(None, [cast]))
            self._note_reads(product)

    def take_input_scale(self, product: Node) -> bool:
        """A factor that is computed while the model runs, alone or times a constant, for codes that have no scale."""
        y, has_terms = product.output, product.inputs[2] or any(op not in FACTORS for op, _ in product.folds)
        if product.inputs[0].dtype not in EIGHT_BITS or product.given("x_scale") or has_terms:
            return False
        if not (reader := self._only_reader(y)) or reader.binary_op != "mul":
            return False
        factors = [each for each in reader.inputs if each is not y]
        if factors and (maker := self._makers.get(factors[0])) and maker.binary_op == "mul":
            factors = maker.inputs if any(each.data for each in maker.inputs) else factors
        constants, running = ([each for each in factors if bool(each.data) == kind] for kind in (True, False))
        if not running or not quantized.serves_rows(product, *running, product.given("x_zero")):
            return False
        if not all(is_by_channel(each, product) for each in constants):
            return False
        product.give("x_scale", *running)
        product.folds += [("mul", each) for each in constants]
        self._absorb(product, reader)
        self._note_reads(product)
        return True

    def take_quantize(self, product: Node) -> None:
        y, reader = product.output, self._only_reader(product.output, in_place=False)
        is_rounded_less = y.is_wide and product.inputs[0].dtype not in EIGHT_BITS  # its weights need float32
        if not reader or reader.op != "quantize" or reader.inputs[0] is not y or is_rounded_less:
            return
        if quantized.take_output(product, reader, self._makers):
            self._absorb(product, reader)
            self._note_reads(product)

    def take_qdq(self, product: Node, residuals: bool, wants: Callable[[Node], bool]) -> None:
        """The `dequantize` of the codes that it writes, and what follows, if that saves a kernel."""
        if not (first := self._only_reader(product.output, in_place=False)) or first.op != "dequantize":
            return
        combining, residual = (residuals and self._residual_of(first.output)) or (None, None)
        nodes = [first, *filter(None, [combining])]
        post, run = self._activation_of(nodes[-1].output)
        y, op = (nodes := nodes + run)[-1].output, combining and combining.binary_op
        if not (whole := quantized.with_qdq(product, first, op or None, residual, post)):
            return
        last = self._only_reader(y, in_place=False)
        if last and last.op == "quantize" and last.inputs[0] is y and quantized.take_output(whole, last, self._makers):
            nodes.append(last)
        elif not self._is_stored(y, product) or (
            (maker := self._makers.get(whole.inputs[3])) and maker.op == "dequantize"
        ):
            return
        if wants(product):
            product.inputs, product.settings, product.formula = whole.inputs, whole.settings, whole.formula
            self._absorb(product, *nodes)
            self._note_reads(product)

    def _is_stored(self, y: Value, product: Node) -> bool:
        """As the product would write it. An output's channels come first, so a convolution's is copied anyway."""
        return (y in self._outputs and product.op == "dense") or any(map(needs_floats, self._readers[y]))

    def take_padding(self, product: Node) -> None:
        """Zeros around the image, as exports from TensorFlow put before a convolution."""
        if product.op != "conv2d" or not (pad := self._makers.get(product.inputs[0])) or pad.op != "pad":
            return
        before, after, mode, value = (pad.settings[key] for key in ("before", "after", "mode", "value"))
        if variables(*before, *after, *product.settings["pad"]):  # the only padding of a range that varies is `same`
            return
        if (mode, value, len(before)) == ("constant", 0, 4) and not any(before[:2] + after[:2]):
            sides = zip(product.settings["pad"], before[2:] + after[2:], strict=True)
            product.inputs[0], product.settings["pad"] = pad.inputs[0], tuple(map(sum, sides))

    def take_scale_or_shift(self, product: Node, ranges: ProductRanges | None) -> bool:
        """A constant factor for the weights, or a constant term for the bias. Batch norm is one of each."""
        y, (w, bias) = product.output, product.inputs[1:3]
        if not (reader := self._only_reader(y)):
            return False
        if reader.formula is not A:
            op, is_first = reader.binary_op, reader.inputs[0] is y
            constant = reader.inputs[-1 if is_first else 0]
            if op not in (*FACTORS, "add", "sub") or (op in ("sub", "div") and not is_first):
                return False
            if not is_by_channel(constant, product) or (bias and not bias.data) or (op in FACTORS and not w.data):
                return False
            if ranges and not ranges.admit(op, constant.array().ravel(), reader.settings.get("deviation")):
                return False
            product.folds.append((op, constant))
        self._absorb(product, reader)
        return True

    def take_activation(self, product: Node) -> None:
        name, run = self._activation_of(product.output)
        product.formula = call(name, product.formula) if name else product.formula
        self._absorb(product, *run)

    def _activation_of(self, y: Value) -> tuple[str | None, list[Node]]:
        """The longest run of nodes that depend on `y` alone, and amount to an activation or to nothing."""
        known, waiting, run = {y: Fused(A, (y,))}, set(self._readers[y]), list[Node]()
        found: tuple[str | None, list[Node]] = None, []
        while waiting and len(run) < _MOST_ACTIVATION_NODES:
            waiting.remove(node := min(waiting, key=self.places.__getitem__))
            if not _is_in_place(node, y) or not (fused := inlined(node, known)):
                break  # it reads an inner value, so no longer run is private
            run.append(node)
            if all(self._is_private(value, run) for value in known) and (name := recognise(fused.formula, y.dtype)):
                found = None if name == "identity" else name, list(run)
            known[node.output] = fused
            waiting |= self._readers[node.output]
        return found

    def take_residual(self, product: Node) -> bool:
        if not (found := self._residual_of(product.output)):
            return False
        reader, residual = found
        product.inputs[3], product.formula = residual, call(str(reader.binary_op), product.formula, C)
        self._absorb(product, reader)
        self._readers[residual].add(product)
        return True

    def _residual_of(self, y: Value) -> tuple[Node, Value] | None:
        """The sum or the product that alone reads `y`, and its other operand."""
        if not (reader := self._only_reader(y)) or reader.binary_op not in ("add", "mul"):
            return None
        residual = next((each for each in reader.inputs if each is not y), None)
        if not residual or residual.data or (residual.shape, residual.dtype) != (y.shape, y.dtype):
            return None
        return reader, residual


def _is_in_place(node: Node, y: Value) -> bool:
    return node.op == "elementwise" and (node.output.shape, node.output.dtype) == (y.shape, y.dtype)
