"""Products by `mma.sync`: each warp multiplies its own part of the tile on tensor cores, from sm_80 on."""

from collections.abc import Iterator, Sequence

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.long_sums import if_finite
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles import atoms
from autotune.codegen.tiles.atoms import OPERAND
from autotune.codegen.tiles.codes import Coded, FragmentDecoder
from autotune.codegen.tiles.fma import offset_in
from autotune.codegen.tiles.padded import PaddedTile
from autotune.codegen.tiles.registers import RegisterTile
from autotune.spec.index import Index


class MmaProduct:
    """The left operand may be an earlier product's accumulators. A 16-bit tile need not have k innermost."""

    def __init__(self, b: Builder, tiles: tuple[PaddedTile | RegisterTile, PaddedTile], shape: tuple[int, int]) -> None:
        """`shape` is a warp's share of the result."""
        atom = atoms.mma(tiles[0].layout.dtype if isinstance(tiles[0], PaddedTile) else tiles[1].layout.dtype)
        self._b, self._tiles, self._atom = b, tiles, atom
        warp, self._lane = b.index("warp", b.thread // 32), b.index("lane", b.thread % 32)
        across = tiles[1].layout.lines // shape[1]
        self._origins = warp // across * shape[0], warp % across * shape[1]
        self._counts = shape[0] // atom.m, shape[1] // atom.n
        self._slots = [b.registers(name, OPERAND, 2 * self._counts[at]) for at, name in enumerate(("left", "right"))]
        team = atoms.ROW_TEAM if across == 1 else 0
        own = RegisterTile.zeros(b, "acc", atom, atom.repeated(*shape), atom.origin(self._lane), team)
        self.accumulators = own.moved(*self._origins)

    def read(self, stage: Index, part: Index, slot: Index) -> None:
        for side, count in enumerate(self._counts):
            for i in self._b.unrolled("i", count):
                self._read_square(side, i, stage, part, self._slots[side].pointer(slot * count + i))

    def _read_square(self, side: int, i: Index, stage: Index, part: Index, target: ir.Pointer) -> None:
        tile, lane, k = self._tiles[side], self._lane, (part * 2 + self._lane // 16) * (self._atom.k // 2)
        if isinstance(tile, RegisterTile):
            square = tile.as_operand(i * tile.values[1].extent + part, self._atom.dtype)
            self._b.assign(target.memory[target.offset], square)
            return
        transposes = not tile.layout.k_major
        assert not transposes or self._atom.dtype != "float32"
        line, along = (lane % 16 // 8 * 8, lane % 8) if transposes else (lane % 16, 0)
        source = tile.memory.pointer(offset_in(tile, stage, self._origins[side] + i * 16 + line, k + along))
        self._b.emit(ptx_ampere.load_matrices(transposes)(target, source))

    def _atoms(self) -> Iterator[tuple[Index, Index, Index]]:
        """Each one's number down and across, and its first accumulator."""
        for i in self._b.unrolled("i", self._counts[0]):
            for j in self._b.unrolled("j", self._counts[1]):
                yield i, j, (i * self._counts[1] + j) * 4

    def multiply(self, slot: Index) -> None:
        (rows, columns), (left, right), mma = self._counts, self._slots, ptx_ampere.mma(self._atom.dtype)
        for i, j, first in self._atoms():
            self._b.emit(mma(self.accumulators.memory.pointer(first), left[slot * rows + i], right[slot * columns + j]))

    def _add(self, first: Index, products: ir.Memory) -> None:
        totals = self.accumulators.memory
        for pair in self._b.unrolled("pair", 4):
            self._b.assign(totals[first + pair], ir.apply("add", totals[first + pair], products[pair]))

    def add_all(self, stage: Index) -> None:
        """Of a stage's slices, for the compiler to order."""
        for part in self._b.unrolled("part", self._tiles[1].layout.k // self._atom.k):
            self.read(stage, part, part % 2)
            self.multiply(part % 2)

    def result(self) -> RegisterTile:
        return self.accumulators


class DecodingMmaProduct(MmaProduct):
    """The right tile holds words of codes, and any third one their factors."""

    def __init__(self, b: Builder, tiles: Sequence[PaddedTile], shape: tuple[int, int], codes: Coded) -> None:
        super().__init__(b, (tiles[0], tiles[1]), shape)
        self._words, self._factors, self._decoder = tiles[1], tiles[-1], FragmentDecoder(b, codes, self._counts[1])

    def _read_square(self, side: int, i: Index, stage: Index, part: Index, target: ir.Pointer) -> None:
        if not side:
            return super()._read_square(side, i, stage, part, target)
        words, factors, first = self._words, self._factors, self._origins[1] + i * 16
        square = self._decoder.fragment(
            i,
            part,
            lambda line, word: words.memory.pointer(words.layout.offset(stage, first + line, word)),
            lambda group, line: factors.memory.pointer(factors.layout.offset(stage, group, (first + line) * 2)),
        )
        self._b.assign(target.memory[target.offset], square)


class Float8MmaProduct(MmaProduct):
    """Tensor cores keep about 14 bits of a sum of fp8 products, so each slice's is added outside them."""

    def multiply(self, slot: Index) -> None:
        (rows, columns), (left, right), totals = self._counts, self._slots, self.accumulators.memory
        for i, j, first in self._atoms():
            products = self._b.registers("products", totals.element, 4, zeroed=True)
            mma = ptx_ampere.mma(self._atom.dtype)
            self._b.emit(mma(products.pointer(), left[slot * rows + i], right[slot * columns + j]))
            self._add(first, products)


class SplitMmaProduct(MmaProduct):
    """Float32 accuracy from three TF32 products: high * high, corrected by low * high + high * low.

    Tensor cores cut a sum short rather than round it, so its error would grow with k, not with its root.
    Each slice's high * high is therefore added outside them. The corrections are too small for that to matter.
    """

    def __init__(self, b: Builder, tiles: tuple[PaddedTile, PaddedTile], shape: tuple[int, int]) -> None:
        super().__init__(b, tiles, shape)
        self._corrections = self.accumulators.zeros_like("corrections").memory

    def _split(self, side: int, slot: Index) -> tuple[ir.Memory, ir.Memory]:
        b, slots, count = self._b, self._slots[side], self._counts[side]
        high, low = (b.registers(name, OPERAND, count) for name in ("high", "low"))
        for i in b.unrolled("i", count):
            b.emit(ptx_ampere.SPLIT_INTO_TF32(high.pointer(i), low.pointer(i), slots[slot * count + i]))
        return high, low

    def multiply(self, slot: Index) -> None:
        b, totals, mma = self._b, self.accumulators.memory, ptx_ampere.mma("float32")
        (left_high, left_low), (right_high, right_low) = self._split(0, slot), self._split(1, slot)
        for i, j, first in self._atoms():
            products = b.registers("products", totals.element, 4, zeroed=True)
            b.emit(mma(self._corrections.pointer(first), left_low[i], right_high[j]))
            b.emit(mma(products.pointer(), left_high[i], right_high[j]))
            b.emit(mma(self._corrections.pointer(first), left_high[i], right_low[j]))
            self._add(first, products)

    def result(self) -> RegisterTile:
        """An infinite operand makes a correction NaN, where the sum alone is already right."""
        totals = self.accumulators.memory
        for i in self._b.unrolled("i", totals.size):
            self._b.assign(totals[i], ir.apply("add", totals[i], if_finite(self._corrections[i])))
        return self.accumulators
