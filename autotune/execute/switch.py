"""Makes one program of those that serve parts of a range. A kernel whose part it is not gets a grid of no blocks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.spec.program import Buffer, Launch, Program
from autotune.spec.sizes import Sizes, at_most, bound, larger, smaller


def switched(ranges: Sizes, cases: Sequence[tuple[Sizes, Program]]) -> Program:
    """The first case whose sizes are all at least the call's runs. Programs that pack alike share the result."""
    buffers: dict[str, Buffer] = {}
    packings: dict[tuple[Launch, ...], dict[str, str]] = {}
    run: list[Launch] = []
    for program in dict.fromkeys(program for _, program in cases):
        is_active = _serves(ranges, cases, program)
        suffix = f".{count}" if (count := sum(map(bool, packings))) else ""  # the first is also a fixed size's
        packed = {each.name: each.name + suffix for each in program.with_role("packed")}
        names = packings.setdefault(program.prepare, packed)
        run += (replace(each.renamed(names), grid=(each.grid[0] * is_active,)) for each in program.run)
        # So that scratch memory is planned for the sizes that use it.
        most = {n: smaller(size, max(at[n] for at, own in cases if own == program)) for n, size in ranges.items()}
        for buffer in program.buffers:
            name, nbytes = names.get(buffer.name, buffer.name), buffer.nbytes
            if buffer.role == "scratch":
                nbytes = larger(bound(nbytes, most) * is_active, buffers[name].nbytes if name in buffers else 0)
            buffers[name] = Buffer(name, nbytes, buffer.role)
    prepare = (launch.renamed(names) for launches, names in packings.items() for launch in launches)
    return Program(tuple(buffers.values()), tuple(prepare), tuple(run))


def _serves(ranges: Sizes, cases: Sequence[tuple[Sizes, Program]], program: Program) -> int:
    """One or zero."""

    def within(point: Sizes, sizes: Sizes = ranges) -> int:
        return math.prod(at_most(sizes[name], value) for name, value in point.items())

    count, taken = 0, list[Sizes]()  # the largest points of other programs so far
    for point, own in cases:
        if own == program:
            count += within(point) * math.prod(1 - within(other) for other in taken)
        else:
            taken = [*(other for other in taken if not within(point, other)), point]
    return smaller(count, 1)
