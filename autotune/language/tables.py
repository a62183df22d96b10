"""Short sums with known coefficients, such as Winograd's transforms."""

from autotune.language.expr import Access, Call, Expr, Reduce
from autotune.spec.sizes import varies

_LONGEST_SUM = 64
_LARGEST_SIDE = 8


def is_small_table(expr: Expr) -> bool:
    if not isinstance(expr, Access) or expr.tensor.table is None:
        return False
    return max(expr.tensor.shape) <= _LARGEST_SIDE and not expr.data_indices


def is_short_sum(node: Reduce) -> bool:
    return node.op == "add" and not varies(node.length) and node.length <= _LONGEST_SUM


def table_factor(node: Reduce) -> Access | None:
    """The coefficients, if the sum has the form `table[...] * anything`."""
    if is_short_sum(node) and isinstance(node.body, Call) and node.body.op == "mul":
        first = node.body.args[0]
        return first if isinstance(first, Access) and is_small_table(first) else None
    return None
