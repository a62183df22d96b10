"""Keeps in float32 the angles that a model works out from positions. Sixteen bits would be off by whole radians."""

from autotune.language.elementwise import A, ops_of
from autotune.language.expr import Expr
from autotune.networks.definitions.elements import broadcast_read
from autotune.networks.graph import Graph, Node, Readable, Value
from autotune.spec.dtypes import FLOATS

_PLAIN = ("compute", "concat", "elementwise", "view")


def widen_angles(graph: Graph) -> None:
    of_positions: dict[Value, Node] = {}  # the floats that come of whole numbers and constants alone
    for node in graph.nodes:
        running = [x for x in node.inputs if x and not x.data and x.dtype in FLOATS]
        is_plain = node.op in _PLAIN or (node.op in ("dense", "batch_matmul") and node.inputs[0].shape[-1] == 1)
        if is_plain and node.output.dtype in FLOATS and all(x in of_positions for x in running):
            of_positions[node.output] = node
    for node in (node for node in of_positions.values() if ops_of(node.formula) & {"sin", "cos"}):
        values, waiting = set[Value](), list(node.inputs)
        while waiting:
            if (value := waiting.pop()) and value not in values and value.dtype in FLOATS:
                values.add(value)
                waiting += of_positions[value].inputs if value in of_positions else []
        makers = [of_positions[value] for value in values if value in of_positions]
        if any(each.op == "compute" for each in makers):
            for value in values:
                value.is_wide = True
            for product in (each for each in makers if each.op not in _PLAIN):
                _as_outer_product(product)


def _as_outer_product(node: Node) -> None:
    """With nothing to add up, it needs no tuned product, and tensor cores must not round it."""
    x, w = node.inputs = node.inputs[:2]

    def element(rows: Readable, columns: Readable, *at: Expr) -> Expr:
        return broadcast_read(rows, x.shape, (*at[:-1], 0)) * broadcast_read(columns, w.shape, (*at[:-2], at[-1], 0))

    node.op, node.settings, node.formula = "compute", {"element": element}, A
