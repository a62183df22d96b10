"""Sums along the rows of a left operand, taken from its shared tile while tensor cores multiply it."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.tiles.atoms import ROW_TEAM
from autotune.codegen.tiles.block_reduce import across_team
from autotune.codegen.tiles.registers import Fragment
from autotune.language.expr import Expr, Reduce, operands
from autotune.spec.index import Index

Rows = Callable[[], Iterator[tuple[Index, Index]]]  # each with its number

ROW_SUM_REGISTERS = 20
_VECTOR_BYTES = 16


class RowSums:
    """Each sum's terms are an element, or its square. The threads that hold a row's accumulators share out its k."""

    def __init__(self, b: Builder, nodes: Sequence[Reduce], count: int, rows: Rows) -> None:
        """`rows` goes through the `count` that a thread has."""
        self._b, self._nodes, self._rows = b, nodes, rows
        self._sums = b.registers("row_sums", ir.Type("float32"), count * len(nodes), zeroed=True)

    def add(self, memory: ir.Memory, width: int, first_row: Index, offset: Callable[[Index, Index], Index]) -> None:
        """Of `width` elements in each row. `offset` finds a line of the shared tile, and a place along it."""
        b, share = self._b, width // ROW_TEAM
        lanes = min(share, _VECTOR_BYTES // memory.element.nbytes)
        for i, row in self._rows():
            for piece in b.unrolled("piece", share // lanes):
                # With its pieces side by side, a thread meets neither its team nor the next row in a bank.
                at = offset(first_row + row, b.thread % ROW_TEAM * share + piece * lanes)
                elements = b.load(memory, at, lanes, "float32")
                for (place, node), lane in itertools.product(enumerate(self._nodes), range(lanes)):
                    total, element = self._sums[i * len(self._nodes) + place], ir.lane(elements, lane)
                    factors = [element] * len(operands(node.body, "mul"))
                    b.assign(total, ir.apply("fma" if len(factors) > 1 else "add", *factors, total))

    def met(self) -> Callable[[Fragment], dict[Expr, ir.Value]]:
        """Completes them. The function gives those of a fragment's row."""
        across_team(self._b, "add", ir.Literal(0.0), self._sums, ROW_TEAM)
        return lambda fragment: {
            node: self._sums[fragment.own_row * len(self._nodes) + at] for at, node in enumerate(self._nodes)
        }
