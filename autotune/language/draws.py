"""How a definition's random inputs are drawn, so that they exercise it."""

import math
from collections.abc import Iterator, Sequence

from autotune.language.bounds import interval
from autotune.language.definition import weight_scale
from autotune.language.expr import (
    COMPARISONS,
    Access,
    Call,
    Const,
    Expr,
    External,
    Tensor,
    accesses,
    operands,
    reductions,
    substitute,
)
from autotune.spec.dtypes import DTYPES

_ORDINARY = (-128, 255)  # for a number that is put to no particular use

Range = tuple[int, int]


def weight_scales(tensors: Sequence[Tensor]) -> dict[str, float]:
    """An input that is the last factor of a sum of products is taken for a weight."""
    scales: dict[str, float] = {}
    for node in (node for tensor in tensors for node in reductions(tensor.body) if node.op == "add"):
        read = [f.tensor for f in operands(node.body, "mul") if isinstance(f, Access) and not f.tensor.by_value]
        if len(read) > 1 and read[-1] not in read[:-1] and not any(each.table for each in read):
            scales[read[-1].name] = weight_scale(node.length)
    return scales


def whole_ranges(inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> dict[str, Range]:
    """An index stays within all that it indexes, and a length or a label near the axis that it is compared with."""
    as_index: dict[Tensor, list[Range]] = {}
    otherwise: dict[Tensor, Range] = {}
    for node in (node for tensor in tensors if tensor.body is not None for node in tensor.body.walk()):
        if isinstance(node, Access):
            for index, extent in zip(node.indices, node.tensor.shape, strict=True):
                for source, own in _keeping_within(index, 0, extent - 1):
                    as_index.setdefault(source, []).append(own)
        elif isinstance(node, Call) and node.op in COMPARISONS:
            for data, index in (node.args, node.args[::-1]):
                if index.is_index and index.free_axes:
                    low, high = interval(index)
                    otherwise.update(_keeping_within(data, low, high + 1))
        elif isinstance(node, External):
            otherwise.update(dict.fromkeys(node.arguments, (0, _ORDINARY[1])))
    ranges = {}
    for tensor in (tensor for tensor in inputs if DTYPES[tensor.dtype].kind in ("bool", "int", "uint")):
        lows, highs = zip(*as_index.get(tensor, [otherwise.get(tensor, _ORDINARY)]), strict=True)
        least, most = DTYPES[tensor.dtype].limits
        low, high = max(least, *lows), min(most, *highs)
        if tensor.by_value and low < 2 < high:  # zero or one could hide that a kernel ignores it
            low = 2
        ranges[tensor.name] = (low, high) if low <= high and tensor.dtype != "bool" else (0, 1)
    return ranges


def _keeping_within(value: Expr, low: int, high: int) -> Iterator[tuple[Tensor, Range]]:
    """For each input that `value` is computed from, the range that keeps it between `low` and `high`."""
    reads = accesses(value)
    inner = {each for read in reads for index in read.indices for each in accesses(index)}
    for read in (read for read in reads if read not in inner and not read.dtype.is_float):
        own = (low, high)
        at_zero, at_one = (substitute(value, {read: Const(number)}) for number in (0, 1))
        if at_zero.is_index:
            least, most = interval(at_zero)
            if step := interval(at_one)[0] - least:
                ends = sorted(((low - least) / step, (high - most) / step))
                own = math.ceil(ends[0]), math.floor(ends[1])
        yield from [(read.tensor, own)] if read.tensor.body is None else _keeping_within(read.tensor.body, *own)
