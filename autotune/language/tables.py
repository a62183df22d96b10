"""Short sums with known coefficients, such as Winograd's transforms."""

from autotune.language.expr import Access, Call, Expr, Reduce

_LONGEST_SUM = 64
_LARGEST_SIDE = 8


def is_small_table(expr: Expr) -> bool:
    return isinstance(expr, Access) and expr.tensor.table is not None and max(expr.tensor.shape) <= _LARGEST_SIDE


def is_short_sum(node: Reduce) -> bool:
    return node.op == "add" and node.length <= _LONGEST_SUM


def table_factor(node: Reduce) -> Access | None:
    """The coefficients, if the sum has the form `table[...] * anything`."""
    if is_short_sum(node) and isinstance(node.body, Call) and node.body.op == "mul":
        first = node.body.args[0]
        return first if isinstance(first, Access) and is_small_table(first) else None
    return None
