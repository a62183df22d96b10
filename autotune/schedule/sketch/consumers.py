"""Finds the element-wise readers of a contraction, which its epilogue can compute as further outputs."""

from dataclasses import replace

from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.language.expr import Access, Axis, Expr, Tensor, accesses, reductions, substitute
from autotune.schedule.sketch import forms
from autotune.schedule.sketch.draft import Draft, body_of
from autotune.spec.dtypes import FLOATS


def with_consumers(draft: Draft, problem: Contraction) -> tuple[Contraction, set[str]]:
    """The draft's next tensor and its consumers as one problem, and the names of all that this computes."""
    joined = {problem.output.name: problem.output}
    unplaced = {tensor.name for tensor in draft.pending}
    for reader in draft.pending[1:]:
        reads = [read for read in accesses(body_of(reader)) if read.tensor.name in unplaced]
        if reads and not reductions(reader.body) and all(read.tensor.name in joined for read in reads):
            axes, *others = (shared_axes(reader, read, joined[read.tensor.name]) for read in reads)
            if axes is not None and all(other == axes for other in others):
                values: dict[Expr, Expr] = {
                    read: forms.as_stored(body_of(source := joined[read.tensor.name]), source.dtype) for read in reads
                }
                own = tuple(axes.get(axis, axis) for axis in reader.axes)
                joined[reader.name] = replace(reader, axes=own, body=substitute(body_of(reader), {**values, **axes}))
    stored = [
        tensor
        for tensor in joined.values()
        if draft.is_output(tensor) or any(reader.name not in joined for reader in draft.readers(tensor))
    ]
    return replace(problem, outputs=tuple(sorted(stored, key=lambda each: each.dtype not in FLOATS))), set(joined)


def shared_axes(reader: Tensor, read: Access, source: Tensor) -> dict[Axis, Axis] | None:
    """The source's axis for each of the reader's, if the read pairs their elements one to one."""
    pairs = dict(zip(read.indices[::-1], source.axes[::-1], strict=False))  # a source may have gained a first axis
    axes = {axis: pairs[axis] for axis in reader.axes if axis in pairs and 1 < axis.extent == pairs[axis].extent}
    is_whole = len(axes) == len(forms.long_axes(reader.axes)) == len(forms.long_axes(source.axes))
    return axes if is_whole and not (read.limits or read.is_padding) else None
