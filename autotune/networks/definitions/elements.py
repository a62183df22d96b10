"""Element-wise operators that formulas cannot spell, since those hold floats alone. Operands broadcast."""

from collections.abc import Callable, Sequence
from typing import Any

from autotune.language.elementwise import A
from autotune.language.expr import Expr, as_expr, call, converted
from autotune.networks.graph import Graph, Readable, Value
from autotune.networks.lengths import broadcast_shapes
from autotune.spec.dtypes import DTYPES, FLOATS

Operand = Value | float  # or a whole number, a size or a truth value


def literal(x: Operand) -> Expr | None:
    """What a kernel can hold in place of a tensor with one element."""
    if isinstance(x, Value):
        if x.number is None:
            return None
        x = x.number if DTYPES[x.dtype].is_float else x.array().item()
    return converted(as_expr(int(x)), "bool") if isinstance(x, bool) else as_expr(x)


def broadcast_read(x: Readable, shape: Sequence[int], at: Sequence[Any]) -> Expr:
    """The element of a tensor of that shape, for a position in a larger one."""
    return x[tuple(0 if length == 1 else i for length, i in zip(shape, at[len(at) - len(shape) :], strict=True))]


def type_of(*operands: Operand) -> str:
    """Constants take the type of what they meet."""
    values = [each for each in operands if isinstance(each, Value)]
    return next((each for each in values if not each.data), values[0]).dtype


def mapped(graph: Graph, function: Callable[..., Expr], *operands: Operand, dtype: str = "") -> Value:
    """`function` takes an element of each operand."""
    shape = broadcast_shapes((), *(each.shape for each in operands if isinstance(each, Value)))
    tensors = list(dict.fromkeys(each for each in operands if isinstance(each, Value) and each.number is None))

    def element(*given: Any) -> Expr:
        at = given[len(tensors) :]
        read: dict[Any, Expr] = {x: broadcast_read(own, x.shape, at) for x, own in zip(tensors, given, strict=False)}
        return function(*(read[each] if each in read else literal(each) for each in operands))

    return graph.compute(tensors, shape, dtype or type_of(*operands), element)


def cast(graph: Graph, x: Value, dtype: str) -> Value:
    """A float becomes a whole number by truncation, and one out of range gives the nearest."""
    if x.dtype == dtype:
        return x
    if x.dtype in FLOATS and dtype in FLOATS and not x.data:
        return graph.elementwise(A, x, dtype=dtype)
    return mapped(graph, lambda own: converted(own, dtype), x, dtype=dtype)


def where(graph: Graph, condition: Value, if_true: Operand, if_false: Operand, dtype: str = "") -> Value:
    dtype = dtype or type_of(if_true, if_false)
    return mapped(graph, lambda *own: call("where", *own), condition, if_true, if_false, dtype=dtype)


def is_nan(x: Expr) -> Expr:
    return ~call("equal", x, x)


def truncated(x: Expr, y: Expr) -> Expr:
    """The quotient of whole numbers, rounded towards zero."""
    return x // y + call("where", ~call("equal", x % y, 0) & ~call("equal", x < 0, y < 0), 1, 0)


TESTS: dict[str, Callable[..., Expr]] = {
    "equal": lambda x, y: call("equal", x, y),
    "not_equal": lambda x, y: ~call("equal", x, y),
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "and": lambda x, y: converted(x, "bool") & converted(y, "bool"),
    "or": lambda x, y: converted(x, "bool") | converted(y, "bool"),
    "xor": lambda x, y: ~call("equal", converted(x, "bool"), converted(y, "bool")),
    "not": lambda x: ~converted(x, "bool"),
    "is_nan": is_nan,
}
WHOLE: dict[str, Callable[..., Expr]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": truncated,
    "floordiv": lambda x, y: x // y,
    "mod": lambda x, y: x % y,  # with the divisor's sign
    "fmod": lambda x, y: x - truncated(x, y) * y,
    "maximum": lambda x, y: call("maximum", x, y),
    "minimum": lambda x, y: call("minimum", x, y),
    "neg": lambda x: -x,
    "abs": abs,
}


def predicate(graph: Graph, op: str, *operands: Operand) -> Value:
    """One of `TESTS`: a comparison, or logic."""
    return mapped(graph, TESTS[op], *operands, dtype="bool")


def whole(graph: Graph, op: str, *operands: Operand, dtype: str = "") -> Value:
    """One of `WHOLE`: arithmetic on whole numbers, which wraps around."""
    return mapped(graph, WHOLE[op], *operands, dtype=dtype)
