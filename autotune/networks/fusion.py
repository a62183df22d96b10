"""The passes that both front ends share. Each product takes in what surrounds it, as far as its tail allows."""

from autotune.language.network.formula import LONGEST, Formula, composed
from autotune.language.tail import PRODUCTS
from autotune.networks.activations import IDENTITY, recognise
from autotune.networks.graph import Graph, Node, Value, folded, rearranged

_MOST_ACTIVATION_NODES = 12
_BINARY: dict[Formula, str] = {("a", "b", op): op for op in ("add", "sub", "mul", "div")}


def fuse(graph: Graph, residuals: bool = True) -> None:
    graph.drop_unused()
    for node in [node for node in graph.nodes if node.op in PRODUCTS]:
        product = _Product(graph, node)
        product.take_padding()
        while product.take_scale_or_shift():
            pass
        product.take_activation("act")
        if residuals and product.take_residual():
            product.take_activation("post")
    graph.drop_unused()


class _Product:
    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self._node, self._readers = graph, node, graph.readers()
        self._channel_axis = 1 - len(node.output.shape) if node.op == "conv2d" else -1

    def _absorb(self, nodes: list[Node]) -> None:
        """The product moves to the place of the last, where all of its new inputs exist."""
        order = self._graph.nodes
        order.remove(self._node)
        order[order.index(nodes[-1])] = self._node
        for node in nodes[:-1]:
            order.remove(node)
        self._node.output = nodes[-1].output

    def _is_private(self, value: Value, readers: list[Node]) -> bool:
        return value not in self._graph.outputs and all(each in readers for each in self._readers.get(value, ()))

    def _is_in_place(self, node: Node) -> bool:
        y = self._node.output
        return node.op == "elementwise" and (node.output.shape, node.output.dtype) == (y.shape, y.dtype)

    def _only_reader(self) -> Node | None:
        first = self._readers.get(self._node.output, [])[:1]
        return (
            first[0] if first and self._is_private(self._node.output, first) and self._is_in_place(first[0]) else None
        )

    def take_padding(self) -> None:
        """Zeros around the image, as exports from TensorFlow put before a convolution."""
        node = self._node
        source = next((each for each in self._graph.nodes if each.output is node.inputs[0]), None)
        if node.op != "conv2d" or not source or source.op != "pad":
            return
        before, after, mode, value = (source.settings[key] for key in ("before", "after", "mode", "value"))
        if (mode, value, len(before)) == ("constant", 0, 4) and not any(before[:2] + after[:2]):
            node.settings["pad"] = tuple(map(sum, zip(node.settings["pad"], before[2:] + after[2:], strict=True)))
            node.inputs[0] = source.inputs[0]

    def _by_channel(self, constant: Value) -> Value | None:
        """As a vector, if it is one number for each channel or for all."""
        shape, count = constant.shape, self._node.output.shape[self._channel_axis]
        others = (length for axis, length in enumerate(shape, -len(shape)) if axis != self._channel_axis)
        if not constant.data or not isinstance(count, int) or any(length != 1 for length in others):
            return None
        return rearranged(constant, lambda array: array.reshape(-1).repeat(count // array.size))

    def take_scale_or_shift(self) -> bool:
        """Folds a constant factor into the weights and a constant term into the bias. Batch norm is one of each."""
        node, reader = self._node, self._only_reader()
        if reader and reader.settings["formula"] == IDENTITY:
            self._absorb([reader])
            return True
        if not reader or not (op := _BINARY.get(reader.settings["formula"])):
            return False
        (first, second), (_, w, bias, _) = reader.inputs, node.inputs
        vector = self._by_channel(second if first is node.output else first)
        if not vector or (first is not node.output and op in ("sub", "div")) or (bias and not bias.data):
            return False
        if op in ("mul", "div"):
            if not w.data:
                return False
            trailing = len(w.shape) - 1 if node.op == "conv2d" else 1
            node.inputs[1] = folded(("a", "b", op), w, rearranged(vector, lambda v: v.reshape(-1, *[1] * trailing)))
        if bias:
            node.inputs[2] = folded(("a", "b", op), bias, vector)
        elif op in ("add", "sub"):
            node.inputs[2] = folded((0.0, "a", op), vector)
        self._absorb([reader])
        return True

    def take_activation(self, key: str) -> None:
        """The longest run of nodes that depend on the output alone, and amount to an activation."""
        y, order = self._node.output, self._graph.nodes
        formulas, run, found = {y: IDENTITY}, list[Node](), None
        for node in order[order.index(self._node) + 1 :]:
            if not self._is_in_place(node) or not any(each in formulas for each in node.inputs):
                continue
            operands = [formulas.get(each) or _number(each) for each in node.inputs]
            if not all(operands):
                continue
            formula = formulas[node.output] = composed(node.settings["formula"], operands)
            if len(run) == _MOST_ACTIVATION_NODES or len(formula) > LONGEST:
                break
            run.append(node)
            inner = [y, *(each.output for each in run[:-1])]
            if all(self._is_private(value, run) for value in inner) and (name := recognise(formula, y.dtype)):
                found = name, list(run)
        if found:
            self._node.settings[key] = None if found[0] == "identity" else found[0]
            self._absorb(found[1])

    def take_residual(self) -> bool:
        y, reader = self._node.output, self._only_reader()
        if not reader or (op := _BINARY.get(reader.settings["formula"])) not in ("add", "mul"):
            return False
        others = [each for each in reader.inputs if each is not y]
        if not others or others[0].data or (others[0].shape, others[0].dtype) != (y.shape, y.dtype):
            return False
        self._node.inputs[3], self._node.settings["residual"] = others[0], op
        self._absorb([reader])
        return True


def _number(value: Value) -> Formula:
    """Empty unless it is a constant number that can never change."""
    return (value.number,) if value.number is not None else ()
