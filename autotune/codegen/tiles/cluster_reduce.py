"""Adds up the wgmma accumulators of a cluster's blocks, each of which ends with its share of the columns."""

from autotune.codegen import ir
from autotune.codegen.targets import ptx_hopper as hopper
from autotune.codegen.tiles import wgmma
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.specialized import GROUP, Warps
from autotune.spec.index import Index


def sum_across_cluster(tile: RegisterTile, warps: Warps, rank: Index) -> RegisterTile:
    """Always in the order of the ranks. It overwrites the start of shared memory."""
    b, own, atom, dtype = tile.b, tile.memory, tile.atom, tile.atom.register.dtype
    consumers, blocks, quads = GROUP * warps.groups, b.cluster, own.size // 4
    partial = b.shared("partial", dtype, consumers * own.size, 0)
    warps.sync_all()
    for i in b.unrolled("i", quads):
        b.store(partial, (i * consumers + b.thread) * 4, ir.join([own[i * 4 + part] for part in range(4)]))
    b.emit(hopper.CLUSTER_ARRIVE())
    b.emit(hopper.CLUSTER_WAIT())
    totals = wgmma.accumulators(b, "totals", atom.dtype, tile.values[0].extent * atom.m, atom.n // blocks)
    theirs, share = b.registers("theirs", ir.Type(dtype, 4), quads), atom.n // blocks // 8
    for i in b.unrolled("i", quads):
        source = i // blocks // share * (atom.n // 8) + rank * share + i // blocks % share
        place = partial.pointer((source * consumers + b.thread) * 4)
        b.emit(hopper.load_from_block(dtype)(theirs.pointer(i), place, i % blocks))
    for i in b.unrolled("i", quads):
        for part in range(4):
            total = totals.memory[i // blocks * 4 + part]
            b.assign(total, ir.apply("add", total, ir.lane(theirs[i], part)))
    return totals


def await_reads(totals: RegisterTile, free_byte_offset: int) -> None:
    """For a kernel that may not use every total. Another block may exit, and a read of it under way would fault."""
    b = totals.b
    witness = b.variable("witness", ir.Literal(0))
    for quad in b.unrolled("i", totals.memory.size // 4):
        b.assign(witness, ir.apply("add", witness, ir.cast(totals.memory[quad * 4], "float32")))
    b.emit(hopper.AWAIT_VALUE(b.shared("unused", "float32", 1, free_byte_offset).pointer(), witness))
