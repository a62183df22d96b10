"""Products by `wgmma`: a group of four warps multiplies swizzled tiles on tensor cores, while it goes on."""

from collections.abc import Callable, Iterator

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.targets import ptx_hopper as hopper
from autotune.codegen.tiles import atoms
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.swizzled import Lines
from autotune.spec.index import Index, IndexLike, as_index

LinesOf = Callable[[Index, Index], Lines]  # (a box along k, a first line) -> the lines from there on


def accumulators(b: Builder, name: str, dtype: str, rows: int, columns: int) -> RegisterTile:
    atom = atoms.wgmma(dtype, columns)
    return RegisterTile.zeros(b, name, atom, atom.repeated(rows, columns), atom.origin(b.thread), atoms.ROW_TEAM)


def own_rows(b: Builder, rows: int) -> Iterator[tuple[Index, Index]]:
    """Those of a thread's accumulators, each with its number among them."""
    atom = atoms.wgmma("float16", 8)
    count, step = atom.values[-2].extent, atom.values[-2].rows
    for i in b.unrolled("i", rows // atom.m * count):
        yield i, atom.origin(b.thread)[0] + i // count * atom.m + i % count * step


def start(
    tile: RegisterTile, boxes: int, swizzle: int, left: LinesOf, right: LinesOf, clears: bool = False, slices: int = 0
) -> None:
    """Begins to add the product of as many boxes of each operand. They and `tile` are in use until it is awaited.

    `slices` of k may stop short of the last box's end.
    """
    atom, count, slices = tile.atom, slices, swizzle // atoms.K_BYTES
    for part, i, first in _instructions(tile, count or boxes * slices):
        rows, columns = left(part // slices, i * atom.m), right(part // slices, as_index(0))
        multiply, skip = hopper.wgmma(atom.dtype, atom.n, swizzle, rows.step, 0, clears), part % slices * atoms.K_BYTES
        tile.b.emit(multiply(first, rows.first, columns.first, skip, *[part] * clears))


def start_from_registers(
    tile: RegisterTile, swizzle: int, left: ir.Memory, right: Callable[[Index], Lines], skipped: IndexLike = 0
) -> None:
    """Likewise. `left` holds squares as `RegisterTile.as_operand` counts them, and `right` is of their first k.

    Where its lines run along k, they are one box's, the same for every slice, and read from slice `skipped` on.
    """
    atom, slices = tile.atom, left.size // tile.values[0].extent
    for part, i, first in _instructions(tile, slices):
        columns = right(part * atom.k)
        multiply = hopper.wgmma(atom.dtype, atom.n, swizzle, 0, columns.box_bytes, False)
        skip = 0 if columns.box_bytes else (part + skipped) * atoms.K_BYTES
        tile.b.emit(multiply(first, left[i * slices + part], columns.first, skip))


def _instructions(tile: RegisterTile, slices: int) -> Iterator[tuple[Index, Index, ir.Pointer]]:
    """Each one's slice of k, its number down the tile, and its first accumulator."""
    tile.b.emit(hopper.WGMMA_FENCE())
    for part in tile.b.unrolled("part", slices):
        for i in tile.b.unrolled("i", tile.values[0].extent):
            yield part, i, tile.memory.pointer(i * atoms.volume(tile.atom.values))
    tile.b.emit(hopper.WGMMA_COMMIT())


def await_previous(b: Builder, *finished: RegisterTile) -> None:
    """All but the product that was started last. The `finished` tiles can then be read."""
    b.emit(hopper.WGMMA_AWAIT_PREVIOUS())
    for tile in finished:
        pin(tile)


def pin(tile: RegisterTile) -> None:
    """No work on the tile moves across this."""
    tile.b.emit(hopper.pin(tile.atom.register.dtype, False)(tile.memory.pointer(), tile.memory.size))


def await_all(tile: RegisterTile) -> None:
    tile.b.emit(hopper.pin(tile.atom.register.dtype, True)(tile.memory.pointer(), tile.memory.size))
