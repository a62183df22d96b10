"""Finds the tensors that one rows stage can compute: each row's statistics, and the elements that use them."""

from dataclasses import replace
from typing import NamedTuple

from autotune.language.expr import Access, Axis, Const, Expr, Tensor, accesses, reductions, substitute
from autotune.language.tables import table_factor
from autotune.schedule.sketch import forms
from autotune.schedule.sketch.draft import Draft, body_of


class RowGroup(NamedTuple):
    """Its tensors share their axes of rows, and their reductions."""

    output: Tensor
    statistics: tuple[Tensor, ...]  # those that must be stored
    names: set[str]  # of all that it computes


def with_statistics(draft: Draft) -> RowGroup | None:
    """From the draft's next tensor on, if that has one element for each row and some such tensor must be stored."""
    first, unplaced = draft.pending[0], {tensor.name for tensor in draft.pending}
    rows = forms.long_axes(first.axes)
    if not forms.loops(first) or not _reduces_rows(draft, first, rows):
        return None
    joined, wide = {first.name: _over(first, {})}, list[Tensor]()
    for reader in draft.pending[1:]:
        reads = [read for read in accesses(body_of(reader)) if read.tensor.name in unplaced]
        if not reads or any(read.tensor.name not in joined for read in reads):
            continue
        axes, *others = (_row_axes(reader, read, joined[read.tensor.name]) for read in reads)
        if axes is None or any(other != axes for other in others) or not _reduces_rows(draft, reader, set(axes)):
            continue
        member = _over(reader, axes)
        values: dict[Expr, Expr] = {
            read: forms.as_stored(body_of(source), source.dtype)
            for read in accesses(body_of(member))
            if (source := joined.get(read.tensor.name))
        }
        member = replace(member, body=substitute(body_of(member), values))
        if forms.long_axes(member.axes) == rows:
            joined[member.name] = member
        elif not wide:
            wide.append(member)
    members = [*joined.values(), *wide]
    names = {each.name for each in members}
    *statistics, output = (
        each for each in members if draft.is_output(each) or any(r.name not in names for r in draft.readers(each))
    )
    return RowGroup(output, tuple(statistics), names) if statistics else None


def _reduces_rows(draft: Draft, tensor: Tensor, rows: set[Axis]) -> bool:
    is_product = forms.contraction_in(tensor) and not draft.is_marked("rows", tensor)
    nodes = reductions(tensor.body)
    return not is_product and all(not table_factor(n) and forms.long_axes(n.free_axes) == rows for n in nodes)


def _row_axes(reader: Tensor, read: Access, source: Tensor) -> dict[Axis, Axis] | None:
    """The source's axis for some of the reader's, if the read gives each element its own row's statistic."""
    pairs = dict(zip(read.indices, source.axes, strict=True))
    axes = {axis: pairs[axis] for axis in reader.axes if axis in pairs and 1 < axis.extent == pairs[axis].extent}
    is_first = (
        (isinstance(index, Axis) and index.extent == 1) or (isinstance(index, Const) and index.value == 0)
        for index, axis in zip(read.indices, source.axes, strict=True)
        if axis.extent == 1
    )
    is_whole = len(axes) == len(forms.long_axes(source.axes)) and all(is_first)
    return axes if is_whole and not (read.limits or read.is_padding) else None


def _over(tensor: Tensor, axes: dict[Axis, Axis]) -> Tensor:
    """With those axes for its own, and a body that names none of length one, which other tensors may lack."""
    zeros = {axis: Const(0) for axis in tensor.axes if axis.extent == 1}
    own = tuple(axes.get(axis, axis) for axis in tensor.axes)
    return replace(tensor, axes=own, body=substitute(body_of(tensor), {**zeros, **axes}))
