"""Tensors with a part overwritten, as a cache is.

Each element of the result reads only that same element of the old tensor. The node says so by `overwrites`, and may
then be written to the old one's memory.
"""

from autotune.language.expr import Axis, Expr, as_expr, call
from autotune.language.indices import from_the_front, last_naming
from autotune.networks.definitions.positions import replaced
from autotune.networks.graph import Graph, Readable, Value


def put(graph: Graph, x: Value, index: Value, source: Value, axis: int) -> Value:
    """`x[..., index[j], ...] = source[..., j, ...]`. The last of equal indices wins, and one out of range is lost."""
    length = x.shape[axis]

    def row_of(indices: Readable, i: Expr) -> Expr:
        j = as_expr(0) if index.shape == (1,) else Axis(index.shape[0])
        return last_naming(i, from_the_front(indices[j], length), j)

    def element(old: Readable, rows: Readable, new: Readable, *at: Expr) -> Expr:
        row = rows[at[axis]]
        return call("where", row < 0, old[at], new[replaced(at, axis, row)])

    # Every layer's cache is written at the same positions.
    alike = (node.output for node in graph.nodes if node.inputs == [index] and node.settings.get("rows") == length)
    rows = next(alike, None) or graph.add("compute", [index], (length,), "int32", element=row_of, rows=length)
    inputs = [x, rows, source]
    return graph.add("compute", inputs, x.shape, x.dtype, element=element, overwrites=True, positions=index, axis=axis)


def put_slice(graph: Graph, x: Value, source: Value, axis: int, start: int, step: int = 1) -> Value:
    """`x[..., start + j * step, ...] = source[..., j, ...]`."""

    def element(old: Readable, new: Readable, *at: Expr) -> Expr:
        i = at[axis] - start
        is_inside = (i >= 0) & (i < source.shape[axis] * step)
        is_written = is_inside if step == 1 else is_inside & call("equal", i % step, 0)
        return call("where", is_written, new[replaced(at, axis, i if step == 1 else i // step)], old[at])

    return graph.add("compute", [x, source], x.shape, x.dtype, element=element, overwrites=True)
