"""Rules that reshape the graph of tensors, in the order that they are tried. Each changes one thing."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.codegen.lowering import identity
from autotune.language.expr import (
    POSITIONS,
    Access,
    Axis,
    Call,
    Const,
    Expr,
    Reduce,
    Tensor,
    accesses,
    call,
    converted,
    operands,
    reductions,
    substitute,
)
from autotune.language.linear import Linear, linear, linear_indices
from autotune.language.tables import is_short_sum, is_small_table, table_factor
from autotune.schedule.sketch import forms
from autotune.schedule.sketch.draft import Draft, Rule, body_of
from autotune.spec.dtypes import FLOAT32, INT32, INT64
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import highest, varies

_SPLIT_LENGTH = 4096  # of each part of a long reduction


def _rewritten(tensor: Tensor, values: dict[Expr, Expr]) -> Tensor:
    return replace(tensor, body=substitute(body_of(tensor), values))


def _inlined(draft: Draft, producer: Tensor) -> Draft:
    for reader, reads in draft.readers(producer).items():
        elements = {read.indices: forms.element(producer, read) for read in reads}  # equal reads share one value
        draft = draft.replacing(reader, _rewritten(reader, {read: elements[read.indices] for read in reads}))
    return draft.replacing(producer)


def _movable(draft: Draft) -> Iterator[tuple[Tensor, dict[Tensor, list[Access]]]]:
    """The tensors that need not be stored, with their reads."""
    for tensor in draft.pending:
        readers = draft.readers(tensor)
        reads_zeros = any(read.is_padding or read.data_indices for reads in readers.values() for read in reads)
        if not (draft.is_output(tensor) or draft.is_marked("stored", tensor) or reads_zeros):
            yield tensor, readers


def rank_positions(draft: Draft) -> Iterator[Draft]:
    """Writes an argmax or argmin with plain extrema, which every kernel can share among threads."""
    for tensor in draft.pending:
        for node in reductions(tensor.body):
            if node.op in POSITIONS:
                yield draft.replacing(tensor, _rewritten(tensor, {node: _position(node)})).noting(f"in {tensor.label}")
                return


def _position(node: Reduce) -> Expr:
    """The largest int64 that has a value's rank in its upper half, and in the lower how early the value comes."""
    [axis], rank = node.axes, node.body
    if rank.dtype.is_float:  # both zeros rank the same, and a NaN above all
        bits = call("bits", rank if node.op == "argmax" else -rank)
        ordered = call("where", bits < 0, INT32.limits[0] - bits, bits)
        rank = call("where", call("equal", rank, rank), ordered, INT32.limits[1])
    elif node.op == "argmin":
        rank = -1 - rank
    last, half = axis.extent - 1, 1 << 32
    if rank.dtype != INT64 and last < half:
        return last - Reduce(converted(rank, INT64) * half + (last - axis), node.axes, "maximum") % half
    other = replace(axis)  # with no room for both, the best rank is found first
    best = Reduce(substitute(rank, {axis: other}), (other,), "maximum")
    return converted(Reduce(call("where", call("equal", rank, best), axis, last), node.axes, "minimum"), INT64)


def fold_tables(draft: Draft) -> Iterator[Draft]:
    """Writes a short sum over small tables as nested `table * rest` sums, whose zeros and ones then vanish."""
    for tensor in draft.pending:
        for node in filter(is_short_sum, reductions(tensor.body)):
            factors = operands(node.body, "mul")
            tables = [each for each in factors if is_small_table(each) and set(each.free_axes) & set(node.axes)]
            if not tables or len(factors) < 2:
                continue
            rest = forms.product_of([*tables[1:], *(each for each in factors if each not in tables)])
            inner = tuple(axis for axis in node.axes if axis not in tables[0].free_axes) if len(tables) > 1 else ()
            if inner or not table_factor(node):
                folded = Reduce(
                    tables[0] * (Reduce(rest, inner) if inner else rest), tuple(a for a in node.axes if a not in inner)
                )
                yield draft.replacing(tensor, _rewritten(tensor, {node: folded})).noting(f"in {tensor.label}")
                return


def _holds_inside(condition: Expr, read: Access) -> bool:
    """Whether the condition is just one of the read's own bounds."""
    gap = (
        linear(condition.args[0] - condition.args[1])
        if isinstance(condition, Call) and condition.op == "less"
        else None
    )
    bounds = [
        bound
        for form, extent in zip(linear_indices(read) or (), read.tensor.shape, strict=False)
        for bound in (Linear({}, -1).plus(form, -1), Linear({}, -extent).plus(form, 1))
    ]
    return gap in bounds


def pad_by_predicate(draft: Draft) -> Iterator[Draft]:
    """`where(in bounds, x[...], 0)` becomes a plain read with a validity, which loaders and TMA can do."""
    for tensor in draft.pending:
        for node in body_of(tensor).walk():
            match node:
                case Call("where", (condition, Access() as read, Const(0))) if read.tensor.table is None:
                    if all(_holds_inside(part, read) for part in operands(condition, "and")):
                        value: Expr = replace(read, is_padding=True)
                        if not read.dtype.is_float:
                            value = converted(value, node.dtype)
                        padded = _rewritten(tensor, {node: value})
                        yield draft.replacing(tensor, padded).noting(f"{read.tensor.label} in {tensor.label}")
                        return


def hoist_reduction(draft: Draft) -> Iterator[Draft]:
    """Gives a reduction its own tensor, unless it is the only one and each element needs its own."""
    for tensor in draft.pending:
        nodes = forms.loops(tensor)
        if nodes and not draft.is_marked("rows", tensor):
            is_alone = len(reductions(tensor.body)) == 1
            if not is_alone or not forms.long_axes(tensor.axes) <= set(nodes[0].free_axes):
                free = nodes[0].free_axes
                axes = (*(a for a in tensor.axes if a in free), *(a for a in free if a not in tensor.axes))
                hoisted, read = forms.as_tensor(draft.fresh_name(tensor, "reduced"), nodes[0], axes)
                yield draft.replacing(tensor, hoisted, _rewritten(tensor, {nodes[0]: read})).noting(hoisted.label)
                return


def fold_constants(draft: Draft) -> Iterator[Draft]:
    """Stores what is computed from constants alone, so that it is computed once."""
    for tensor, readers in _movable(draft):
        is_work = not isinstance(tensor.body, Access) and (
            accesses(body_of(tensor)) or forms.is_costly(body_of(tensor))
        )
        if tensor.is_constant and is_work and not all(reader.is_constant for reader in readers):
            yield draft.marking("stored", tensor).noting(tensor.label)
            return


def keep_operands(draft: Draft) -> Iterator[Draft]:
    """Stores what a contraction reads, unless it is only a view. Inlined, it would be computed for every tile.

    Coming before the rules that inline and fuse, this keeps Winograd's transforms out of its product.
    """
    for tensor, readers in _movable(draft):
        for reader, reads in readers.items():
            product = forms.contraction_in(reader)
            for read in (read for read in reads if product and read in (product.left, product.right)):
                if not forms.is_operand(forms.element(tensor, read)):
                    draft = draft.marking("stored", tensor)
                    yield draft.noting(f"{tensor.label} for {reader.label}")
                    return


def inline_producer(draft: Draft) -> Iterator[Draft]:
    """Computes an element-wise tensor where it is read. A costly one that is read again may also be stored."""
    for tensor, readers in _movable(draft):
        if not reductions(tensor.body):
            yield _inlined(draft, tensor).noting(tensor.label)
            uses = sum(
                len(reads) * reader.size * max((n.length for n in forms.loops(reader)), default=1)
                for reader, reads in readers.items()
            )
            if forms.is_costly(body_of(tensor)) and uses > 3 * tensor.size:
                yield draft.marking("stored", tensor).noting(f"not {tensor.label}")
            return


def isolate_operands(draft: Draft) -> Iterator[Draft]:
    """Leaves a contraction as the sum of two plain reads: other factors move out, or into a stored operand."""
    for tensor in draft.pending:
        product = None if draft.is_marked("rows", tensor) else forms.contraction_in(tensor)
        if product and (product.outside or not (forms.is_operand(product.left) and forms.is_operand(product.right))):
            stored, sides = [], []
            for word, side, other in (("left", product.left, product.right), ("right", product.right, product.left)):
                if not forms.is_operand(side):
                    axes = tuple(axis for axis in tensor.axes + product.node.axes if axis in side.free_axes)
                    operand, side = forms.as_tensor(
                        draft.fresh_name(tensor, word), side, axes, forms.operand_type(side, other)
                    )
                    stored.append(operand)
                    draft = draft.marking("stored", operand)
                sides.append(side)
            total = forms.product_of([Reduce(sides[0] * sides[1], product.node.axes), *product.outside])
            yield draft.replacing(tensor, *stored, _rewritten(tensor, {product.node: total})).noting(
                f"of {tensor.label}"
            )
            return


def split_k(draft: Draft) -> Iterator[Draft]:
    """Splits a long reduction with few results in two steps. A contraction's core has a knob for the same."""
    for tensor in draft.pending:
        nodes = forms.loops(tensor)
        if (
            len(nodes) != 1
            or forms.contraction_in(tensor)
            or draft.fuses_statistics
            or draft.is_marked("whole", tensor)
            or draft.is_marked("rows", tensor)
        ):
            continue
        [node] = nodes
        longest = max(node.axes, key=lambda axis: axis.extent)
        room = 4 * draft.device.compute_units // highest(tensor.size)
        parts = min(highest(node.length) // _SPLIT_LENGTH, highest(longest.extent), room)
        if parts >= 4:
            within = Axis(ceil_div(longest.extent, parts))
            part = Axis(parts if varies(within.extent) else ceil_div(longest.extent, within.extent))
            position = part * within.extent + within
            value = substitute(node.body, {longest: position})
            if longest.extent != part.extent * within.extent:
                value = call("where", position < longest.extent, value, identity(node).value)
                value = value if node.dtype == FLOAT32 else converted(value, node.dtype)
            inner = Reduce(value, tuple(within if axis is longest else axis for axis in node.axes), node.op)
            partial, read = forms.as_tensor(draft.fresh_name(tensor, "parts"), inner, (*node.free_axes, part))
            draft = draft.marking("whole", tensor).marking("whole", partial).marking("stored", partial)
            yield draft.replacing(tensor, partial, _rewritten(tensor, {node: Reduce(read, (part,), node.op)})).noting(
                tensor.label
            )
            return


def fuse_consumer(draft: Draft) -> Iterator[Draft]:
    """Makes a reduction's only reader its epilogue, or joins two transforms, where nothing is computed twice."""
    for tensor, readers in _movable(draft):
        if len(readers) != 1 or draft.is_marked("rows", tensor):
            continue
        [(reader, reads)] = readers.items()
        if len({read.indices for read in reads}) > 1 or forms.loops(reader):
            continue
        if forms.is_transform(tensor):
            fits = forms.is_transform(reader) or reader.size <= tensor.size
        else:
            fits = not reductions(reader.body) and _own_axes(reader, reads[0]) == forms.long_axes(reader.axes)
        if fits:
            yield _inlined(draft, tensor).noting(f"{tensor.label} into {reader.label}")
            return


def _own_axes(reader: Tensor, read: Access) -> set[Axis] | None:
    """The reader's axes that index the read, if each index is one of them."""
    indices = [index for index, extent in zip(read.indices, read.tensor.shape, strict=True) if extent > 1]
    axes = {index for index in indices if isinstance(index, Axis) and index in reader.axes and index.extent > 1}
    return axes if len(axes) == len(indices) else None


def fuse_rows(draft: Draft) -> Iterator[Draft]:
    """Puts a row's reductions in the kernel of the elements that use them, or else leaves them apart."""
    for tensor, readers in reversed(list(_movable(draft))):
        if len(readers) != 1 or not forms.loops(tensor) or forms.contraction_in(tensor):
            continue
        [(reader, reads)] = readers.items()
        rows = _own_axes(reader, reads[0])
        if rows is None or len({read.indices for read in reads}) > 1 or draft.is_marked("apart", reader):
            continue
        if forms.contraction_in(reader) and not draft.is_marked("rows", reader):
            continue
        fused = _inlined(draft, tensor).marking("rows", reader)
        [body] = (each.body for each in fused.pending if each.name == reader.name)
        if all(not table_factor(n) and forms.long_axes(n.free_axes) == rows for n in reductions(body)):
            yield fused.noting(f"{tensor.label} into {reader.label}")
            if not draft.is_marked("rows", reader):
                yield draft.marking("apart", reader).noting(f"not into {reader.label}")
            return


REWRITES: list[Rule] = [
    rank_positions,
    fold_tables,
    pad_by_predicate,
    hoist_reduction,
    fold_constants,
    keep_operands,
    inline_producer,
    isolate_operands,
    split_k,
    fuse_consumer,
    fuse_rows,
]
