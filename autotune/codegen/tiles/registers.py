"""Register tiles: a matrix that threads hold between them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles.atoms import OPERAND, ROW_TEAM, Atom, Mode, volume
from autotune.codegen.tiles.block_reduce import across_team
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Index, as_index, unflatten


class Fragment(NamedTuple):
    """A thread's neighbouring columns of one row."""

    row: Index
    column: Index
    registers: tuple[ir.Load, ...]  # one vector, or a scalar for each column
    own_row: Index  # counted among the thread's
    number: Index  # likewise

    @property
    def value(self) -> ir.Value:
        return ir.join([*self.registers])

    def assign(self, b: Builder, value: ir.Value) -> None:
        for lane, register in enumerate(self.registers):
            b.assign(register, ir.lane(value, lane) if len(self.registers) > 1 else value)


@dataclass(frozen=True)
class RegisterTile:
    b: Builder
    atom: Atom
    values: tuple[Mode, ...]  # of one thread, in the order of its registers
    origin: tuple[Index, Index]  # of this thread's first value
    memory: ir.Memory
    team: int  # neighbouring threads that hold whole rows between them; zero if rows are spread otherwise

    @classmethod
    def zeros(
        cls, b: Builder, name: str, atom: Atom, values: tuple[Mode, ...], origin: tuple[Index, Index], team: int = 0
    ) -> Self:
        count = volume(values) // atom.register.lanes
        return cls(b, atom, values, origin, b.registers(name, atom.register, count, zeroed=True), team)

    def zeros_like(self, name: str) -> Self:
        return self.zeros(self.b, name, self.atom, self.values, self.origin, self.team)

    def moved(self, row: Index, column: Index) -> Self:
        return replace(self, origin=(row + self.origin[0], column + self.origin[1]))

    def count(self, side: int) -> int:
        """A thread's rows (side 0), or its fragments in each (side 1)."""
        return volume([mode for mode in self.values[:-1] if mode[1 + side]])

    def _locate(self, side: int, number: Index) -> tuple[Index, Index]:
        """Where that row or fragment lies in the tile, and among the thread's values."""
        modes = [(mode, volume(self.values[at + 1 :])) for at, mode in enumerate(self.values[:-1]) if mode[1 + side]]
        position = value = as_index(0)
        for digit, (mode, stride) in zip(unflatten(number, [mode.extent for mode, _ in modes]), modes, strict=True):
            position, value = position + digit * mode[1 + side], value + digit * stride
        return self.origin[side] + position.recombined(), value.recombined()

    def fragment(self, i: Index, j: Index) -> Fragment:
        (row, down), (column, across), lanes = self._locate(0, i), self._locate(1, j), self.memory.element.lanes
        first = (down + across) // lanes
        registers = tuple(self.memory[first + n] for n in range(self.values[-1].extent // lanes))
        return Fragment(row, column, registers, i, i * self.count(1) + j)

    def own_rows(self) -> Iterator[tuple[Index, Index]]:
        """Each with its number among them."""
        for i in self.b.unrolled("i", self.count(0)):
            yield i, self.b.index("row", self._locate(0, i)[0])

    def by_rows(self) -> Iterator[Fragment]:
        for i, row in self.own_rows():
            for j in self.b.unrolled("j", self.count(1)):
                yield self.fragment(i, j)._replace(row=row)

    def by_columns(self) -> Iterator[Fragment]:
        for j in self.b.unrolled("j", self.count(1)):
            for i in self.b.unrolled("i", self.count(0)):
                yield self.fragment(i, j)

    def add(self, other: "RegisterTile") -> None:
        for i in self.b.unrolled("i", self.memory.size):
            self.b.assign(self.memory[i], ir.apply("add", self.memory[i], other.memory[i]))

    def map(self, function: Callable[[Fragment], ir.Value]) -> None:
        for each in self.by_rows():
            each.assign(self.b, self.b.let("mapped", function(each)))

    def meet_rows(self, op: str, identity: ir.Literal, totals: ir.Memory) -> None:
        """Makes `totals` those of the whole rows."""
        assert self.team
        across_team(self.b, op, identity, totals, self.team)

    def as_operand(self, number: Index, dtype: str) -> ir.Value:
        """One of a warp's squares of 16, counted along the rows, as tensor cores take a 16-bit left operand.

        It is where they leave their accumulators, so nothing moves between threads.
        """
        assert SIZES[dtype] == 2 and self.team == ROW_TEAM
        count = 8 // self.memory.element.lanes
        registers = [self.memory[number * count + n] for n in range(count)]
        floats = ir.join([ir.lane(each, lane) for each in registers for lane in range(each.type.lanes)])
        return ptx_ampere.AS_WORDS(ir.cast(floats, dtype), returns=OPERAND)
