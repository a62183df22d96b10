"""Shared tiles in the layout that TMA moves and wgmma reads: boxes whose lines are 16 to 128 bytes."""

from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.spec.dtypes import SIZES
from autotune.spec.index import Index, below, unflatten
from autotune.spec.integers import ceil_div, round_up

PERIOD = 1024  # bytes; a box starts on a multiple of it


def box_bytes(lines: int, line_bytes: int) -> int:
    return round_up(lines * line_bytes, PERIOD)


class Lines(NamedTuple):
    first: ir.Pointer
    step: int = 8  # lines from the start of each eight to the next eight
    box_bytes: int = 0  # from one box to the next, if the lines count k


class SwizzledTile:
    def __init__(self, b: Builder, name: str, dtype: str, shape: tuple[int, int, int], byte_offset: int) -> None:
        """`shape` counts boxes, the lines of one and the elements of one of those."""
        boxes, lines, self.width = shape
        self._size = SIZES[dtype]
        self._box = box_bytes(lines, self.width * self._size) // self._size
        self.memory = b.shared(name, dtype, boxes * self._box, byte_offset)

    def line(self, box: Index, line: Index) -> ir.Pointer:
        return self.memory.pointer(box * self._box + line * self.width)

    def transposed(self, first_box: Index, line: Index) -> Lines:
        """As a 16-bit right operand whose columns run along the lines, through this box and the next ones."""
        return Lines(self.line(first_box, line), box_bytes=self._box * self._size)

    def clear_from(self, b: Builder, member: Index, boxes: tuple[Index, int], lines: int, first: Index) -> None:
        """A group of 128 threads writes zeros from line `first` on, in some boxes: the first, and how many."""
        piece, (box, count) = 16 // self._size, boxes
        pieces = self.width // piece
        with b.loop("turn", ceil_div(count * lines * pieces, 128), unroll=1) as turn:
            own, line, column = unflatten(turn * 128 + member, (count, lines, pieces))
            with b.when(below(turn * 128 + member, count * lines * pieces) & below(first - 1, line)):
                zeros = ir.cast(ir.Literal(0, ir.Type("float32", piece)), self.memory.element.dtype)
                b.store(self.memory, (box + own) * self._box + line * self.width + column * piece, zeros)

    def offset(self, first_box: Index, line: Index, column: Index) -> Index:
        """A 16-byte piece's place in its line is mixed with the number of its 128 bytes."""
        width, piece = self.width, 16 // self._size
        mixed = line // (128 // (width * self._size)) % (width // piece)
        within = (column % width // piece ^ mixed) * piece + column % piece
        return (first_box + column // width) * self._box + line * width + within
