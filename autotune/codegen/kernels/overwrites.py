"""A tensor with some rows replaced, as a cache is. Written over the old one, the other rows need not move."""

from collections.abc import Sequence
from functools import partial, reduce

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.lowering import Lowering, Point
from autotune.language.expr import Access, Axis, Call, Expr, Tensor, call, reductions
from autotune.spec.index import ALWAYS, Guard, below

_DIFFER = "#define addresses_differ(a, b) ((a) != (b))"
_ADDRESSES_DIFFER = ir.Intrinsic("addresses_differ", _DIFFER, _DIFFER)


def _changes(output: Tensor, along: Axis) -> tuple[Expr, Tensor] | None:
    """What is 1 where a row along that axis may differ from the same row of an input, and that input."""
    if not isinstance(body := output.body, Call) or body.op != "where":
        return None
    condition, *ways = body.args
    for old, flags in zip(ways, ((0, 1), (1, 0)), strict=True):
        if not isinstance(old, Access) or old.tensor.body or old.tensor.layout or old.tensor.is_constant or old.limits:
            continue
        is_alike = (old.tensor.shape, old.dtype, old.indices) == (output.shape, output.dtype, output.axes)
        if is_alike and not output.layout and along not in condition.free_axes and not reductions(condition):
            return call("where", condition, *flags), old.tensor
    return None


def unless_in_place(b: Builder, output: Tensor, along: Axis, points: Sequence[Point]) -> Guard:
    """Whether any of those vectors has to be written."""
    if not (found := _changes(output, along)):
        return ALWAYS
    flags = [ir.cast(each, "int32") for each in Lowering(b).values(found[0], points)]
    old, new = (b.memory(each).pointer() for each in (found[1], output))
    flags.append(_ADDRESSES_DIFFER(old, new, returns=ir.Type("int32")))
    return below(0, b.index_from("is_written", reduce(partial(ir.apply, "maximum"), flags), 2))
