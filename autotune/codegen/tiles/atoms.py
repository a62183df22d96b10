"""Atoms: each multiply-add instruction's shape and types, and where its accumulators lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autotune.codegen import ir
from autotune.spec.dtypes import DTYPES, SIZES
from autotune.spec.index import Index, as_index

K_BYTES = 32  # of each operand's line, in one tensor-core instruction
OPERAND = ir.Type("uint32", 4)  # a thread's share of 16 such lines
ROW_TEAM = 4  # threads that share a row of its accumulators


class Mode(NamedTuple):
    """A digit of a thread's or a value's number, and how far one step of it moves in the tile."""

    extent: int
    rows: int = 0
    columns: int = 0


def volume(modes: Sequence[Mode]) -> int:
    return math.prod(mode.extent for mode in modes)


class Atom(NamedTuple):
    dtype: str  # of the operands; beside a left one of uint8, the right one is int8
    m: int
    n: int
    k: int
    register: ir.Type  # that the instruction takes its accumulators in
    threads: tuple[Mode, ...]  # outermost first
    values: tuple[Mode, ...]  # of one thread; the last mode is a run of neighbouring columns

    def origin(self, thread: Index) -> tuple[Index, Index]:
        """The row and column of a thread's first value."""
        row = column = as_index(0)
        for position, mode in enumerate(self.threads):
            digit = thread % volume(self.threads[position:]) // volume(self.threads[position + 1 :])
            row, column = row + digit * mode.rows, column + digit * mode.columns
        return row, column

    def repeated(self, rows: int, columns: int) -> tuple[Mode, ...]:
        """A thread's values, where atoms lie side by side over a tile."""
        return Mode(rows // self.m, rows=self.m), Mode(columns // self.n, columns=self.n), *self.values


_WARP = (Mode(8, rows=1), Mode(ROW_TEAM, columns=2))
_PAIRS = (Mode(2, rows=8), Mode(2, columns=1))


def fma(dtype: str, lanes: int) -> Atom:
    return Atom(dtype, 1, lanes, 1, ir.Type(dtype, lanes), (), (Mode(lanes, columns=1),))


def mma(dtype: str) -> Atom:
    """Two `mma.sync` side by side, which one `ldmatrix` feeds."""
    register = ir.Type(DTYPES[dtype].accumulator, 2)
    return Atom(dtype, 16, 16, K_BYTES // SIZES[dtype], register, _WARP, (Mode(2, columns=8), *_PAIRS))


def wgmma(dtype: str, n: int) -> Atom:
    threads, values = (Mode(4, rows=16), *_WARP), (Mode(n // 8, columns=8), *_PAIRS)
    return Atom(dtype, 64, n, K_BYTES // SIZES[dtype], ir.Type(DTYPES[dtype].accumulator), threads, values)
