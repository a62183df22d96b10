"""Keeps a long sum accurate. Added one by one, terms of one sign can lose half a unit in the last place each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.spec.dtypes import INT32, INT64
from autotune.spec.index import Index, IndexLike, as_index, minimum

_LONGEST_CHAIN = 1024  # additions to one float32, which then lose at most 4e-5 of it

Accumulators = ir.Memory | Sequence[ir.Name]


def _each(b: Builder, sums: Accumulators) -> Iterator[tuple[IndexLike, ir.Name | ir.Load]]:
    return ((i, sums[i]) for i in b.unrolled("i", sums.size)) if isinstance(sums, ir.Memory) else enumerate(sums)


def if_finite(value: ir.Value) -> ir.Value:
    """Zero in place of an infinity or a NaN."""
    zero = ir.Literal(0)
    return ir.apply("where", ir.apply("equal", ir.apply("mul", value, zero), zero), value, zero)


@contextmanager
def summing_loop(
    b: Builder, name: str, count: IndexLike, unroll: int, sums: Accumulators, terms: int = 1
) -> Iterator[Index]:
    """A loop that adds `terms` numbers to each of `sums` in a turn. A long one moves them to totals now and then."""
    count, most = as_index(count), max(1, _LONGEST_CHAIN // max(1, terms))
    if count.high <= most or not terms or sums[0].type.dtype in (INT32, INT64):
        with b.loop(name, count, unroll) as turn:
            yield turn
        return
    length = next((even for even in range(most, most // 2, -1) if count.divisor % even == 0), most)
    chains, size = (count + length - 1) // length, sums.size if isinstance(sums, ir.Memory) else len(sums)
    # Two halves take turns. With an index that is not constant, they take memory and not the main loop's registers.
    totals = b.registers("totals", sums[0].type, 2 * size)
    for i, _ in _each(b, sums):
        b.assign(totals[i], ir.Literal(0))
    with b.loop("chain", chains, unroll=1) as chain:
        with b.loop(name, minimum(count - chain * length, length), unroll) as turn:
            yield b.index(name, chain * length + turn, count)
        for i, part in _each(b, sums):
            before = b.let("before", totals[chain % 2 * size + i])
            after = b.let("after", ir.apply("add", before, part))
            b.assign(totals[(chain + 1) % 2 * size + i], after)
            b.assign(part, if_finite(b.let("lost", ir.apply("sub", part, ir.apply("sub", after, before)))))
    for i, part in _each(b, sums):
        b.assign(part, ir.apply("add", totals[chains % 2 * size + i], part))
