"""The rule that puts attention into one tensor, and the one that gives that tensor to each core."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from autotune.codegen.kernels.attention.problem import Attention
from autotune.language.expr import Axis, Call, Const, Expr, Tensor, accesses, reductions, substitute
from autotune.schedule.attention import CORES
from autotune.schedule.sketch import forms
from autotune.schedule.sketch.attention.algebra import Values, product
from autotune.schedule.sketch.attention.problems import Attended, ProblemBuilder, quotients_of
from autotune.schedule.sketch.attention.softmax import WeightedMean, weighted_means
from autotune.schedule.sketch.consumers import shared_axes
from autotune.schedule.sketch.draft import Draft, Part, body_of

KIND = "attention."  # and the core's name


def attention_in(tensor: Tensor) -> Attention | None:
    node = next((node for node in body_of(tensor).walk() if isinstance(node, Attended)), None)
    return replace(node.problem, output=tensor, result=node) if node else None


def fuse_attention(draft: Draft) -> Iterator[Draft]:
    """Makes one tensor of a product, a softmax and a product, and of the element-wise tensors that follow."""
    nodes = (node for tensor in draft.pending for node in body_of(tensor).walk())
    if not any(isinstance(node, Call) and node.op in ("exp", "pow") for node in nodes):
        return
    values = Values(draft)
    for old in (tensor for tensor in draft.pending if not tensor.is_constant and not attention_in(tensor)):
        for tensor in _shapes_of(old):
            for node in (node for node in body_of(tensor).walk() if node.dtype.is_float and node.free_axes):
                for mean in weighted_means(values, node):
                    own = draft if tensor is old else draft.replacing(old, tensor).marking("stored", tensor)
                    if fused := _fused(own, values, tensor, node, mean):
                        yield fused
                        return


def _shapes_of(tensor: Tensor) -> Iterator[Tensor]:
    """Itself, and the same memory with an axis `x` made two, where it says `x // n`: heads may lie side by side."""
    yield tensor
    body = body_of(tensor)
    for at, axis in enumerate(tensor.axes):
        quotients = quotients_of(axis, body)
        for width in sorted({by for by in quotients.values() if by > 1 and axis.extent % by == 0}):
            outer, inner = Axis(axis.extent // width), Axis(width)
            parts: dict[Expr, Expr] = {axis: outer * width + inner}
            for node in body.walk():
                match node:
                    case Call("floordiv", (left, Const(int(by)))) if left is axis and by % width == 0:
                        parts[node] = outer if by == width else outer // (by // width)
                    case Call("mod", (left, Const(by))) if left is axis and by == width:
                        parts[node] = inner
            axes = (*tensor.axes[:at], outer, inner, *tensor.axes[at + 1 :])
            yield replace(tensor, shape=tuple(each.extent for each in axes), axes=axes, body=_renamed(body, parts))


def _renamed(expr: Expr, parts: dict[Expr, Expr]) -> Expr:
    """Quotients first: inside a reduction, `substitute` replaces either axes or other nodes."""
    axes = {node: value for node, value in parts.items() if isinstance(node, Axis)}
    return substitute(substitute(expr, {node: value for node, value in parts.items() if node not in axes}), axes)


def _fused(draft: Draft, values: Values, tensor: Tensor, node: Expr, mean: WeightedMean) -> Draft | None:
    """The mean gets a tensor, which `tensor` reads in the place of `node` unless it can be the epilogue."""
    axes = tuple(dict.fromkeys(axis for axis in (*tensor.axes, *node.free_axes) if axis in node.free_axes))
    own = Tensor(draft.fresh_name(tensor, "attended"), tuple(axis.extent for axis in axes), "float32", axes, node)
    builder = ProblemBuilder(draft, values, replace(own, name=tensor.name), mean)
    if not (built := builder.build()) or not any(core.applies(built[0], draft.device) for core in CORES):
        return None
    problem, outside = built
    own = replace(problem.output, name=own.name, body=product([(Attended(problem), 1), *outside]))
    reader = replace(
        tensor, body=substitute(body_of(tensor), {node: own[own.axes] if own.axes == axes else own[0, *axes]})
    )
    draft = _without_unread(draft.replacing(tensor, *builder.stored, own, reader))
    while joined := _with_epilogue(draft, own):
        draft, own = joined
    for each in (own, *own.sources):
        draft = draft.marking("stored", each)
    return draft.noting(own.label)


def _without_unread(draft: Draft) -> Draft:
    needed = {output.name for output in draft.definition.outputs}
    for tensor in reversed(draft.pending):
        if tensor.name in needed:
            needed |= {source.name for source in tensor.sources}
    return replace(draft, pending=tuple(tensor for tensor in draft.pending if tensor.name in needed))


def _with_epilogue(draft: Draft, tensor: Tensor) -> tuple[Draft, Tensor] | None:
    """Joins it to its only reader, if that reads each element once. The result keeps the tensor's axes."""
    if draft.is_output(tensor) or len(draft.readers(tensor)) != 1:
        return None
    [old] = draft.readers(tensor)
    if reductions(old.body) or attention_in(old):
        return None
    for reader in _shapes_of(old):
        reads = [read for read in accesses(body_of(reader)) if read.tensor.name == tensor.name]
        axes, *others = (shared_axes(reader, read, tensor) for read in reads)
        if axes is not None and all(other == axes for other in others):
            # A core needs all its axes, also those of one element, and in the reader's order where it has them.
            pairs = dict(zip(reads[0].indices[::-1], tensor.axes[::-1], strict=False))
            axes |= {axis: pairs[axis] for axis in reader.axes if axis in pairs and pairs[axis].extent == 1}
            own = [axes.get(axis, axis) for axis in reader.axes]
            own = [axis for axis in tensor.axes if axis not in own] + own
            value = forms.as_stored(body_of(tensor), tensor.dtype)
            body = substitute(body_of(reader), {**dict.fromkeys(reads, value), **axes})
            joined = replace(reader, shape=tuple(axis.extent for axis in own), axes=tuple(own), body=body)
            return draft.replacing(old, joined).replacing(tensor), joined
    return None


def tile_attention(draft: Draft) -> Iterator[Draft]:
    """Keeps the scores in registers, on each core that the device has for it."""
    tensor, device = draft.pending[0], draft.device
    if problem := attention_in(tensor):
        cores = [core for core in CORES if core.applies(problem, device)]
        chosen = {part.kind for part in draft.parts}
        for core in [core for core in cores if KIND + core.name in chosen][:1] or cores:
            stages, suggest = partial(core.stages, problem, device), partial(core.suggest, problem, device)
            part = Part(tensor, KIND + core.name, stages, suggest)
            yield draft.placing(part).noting(f"{tensor.label} on the {core.name} core")
