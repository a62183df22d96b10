"""Attention's two stages for a CPU: when they are legal, and what they cost. A work-item takes a tile of queries."""

from dataclasses import dataclass

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.cpu_panel import Panel
from autotune.codegen.kernels.attention.cpu_rows import Rows
from autotune.codegen.kernels.attention.stage import Tiled
from autotune.codegen.profile import Profile, require
from autotune.spec.device import DeviceInfo
from autotune.spec.index import ALWAYS, below
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.sizes import estimate, varies


@dataclass(frozen=True)
class _OnVectors(Tiled):
    vector: int
    vectors: int  # across a register tile

    def _profile(self, device: DeviceInfo, registers: int, cycles: float) -> Profile:
        require(registers <= (32 if device.vector_lanes >= 16 else 16), "too many vector registers")
        return Profile(
            blocks=self.tiling.tiles,
            threads=1,
            shared_bytes=0,
            registers=registers,
            math_cycles=cycles * self.unevenness(device.compute_units),
            cache_bytes=self._keys * self.key_bytes,
            memory_bytes=self.problem.memory_bytes,
            round_trips=0,
            useful=self.useful,
            access_bytes=4 * self.vector,
        )

    @property
    def _keys(self) -> float:
        """That a tile reads, on average. Its last step stops at its last key."""
        return min(self.tiling.steps()[0] * self.tile_kv, estimate(self.problem.key.extent) / self.splits)


@dataclass(frozen=True)
class CpuPanel(_OnVectors):
    lines: int  # of a register tile
    unroll: int

    @property
    def _last_vectors(self) -> int:
        """A second copy of the code serves a last tile that needs no more than these."""
        queries = self.problem.query.extent
        if varies(queries):
            return ceil_div(self.vectors, 2)
        return ceil_div(((queries - 1) % self.queries + 1) * self.heads, self.vector)

    def _cycles(self, vectors: int) -> float:
        """Two multiply-adds and two loads a cycle, with a latency of four."""
        p, steps = self.problem, self.tiling.steps()[0]

        def product(lines: int, length: float) -> float:
            turn = max(4, lines * vectors / 2, (lines + vectors) / 2) + (lines + vectors) / 8 + 0.5 / self.unroll
            return length * turn + 1.5 * lines * vectors + 20

        keys, (whole, rest), widths = self._keys / steps, divmod(p.column.extent, self.lines), self.key_bytes // p.size
        step = ceil_div(round(keys), self.lines) * product(self.lines, p.depth.extent) + 50 * vectors
        step += whole * product(self.lines, keys) + bool(rest) * product(rest, keys)
        step += keys * (vectors * (8 + 3 * p.score_instructions) + (2 + (p.size < 4)) * widths / self.vector + 8)
        return steps * step + 10 * vectors * widths + 200

    def profile(self, device: DeviceInfo) -> Profile:
        tiles, left = divmod(estimate(self.problem.query.extent) - 1, self.queries)
        last = self._last_vectors if (left + 1) * self.heads <= self._last_vectors * self.vector else self.vectors
        cycles = (tiles * self._cycles(self.vectors) + self._cycles(last)) / (tiles + 1)
        return self._profile(device, (self.lines + 1) * self.vectors + 1, cycles)

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        b = Builder("attention_cpu", device, self.tiling.tiles, 1, overlap)
        work, few = self.tiling.work(b, b.block), self._last_vectors
        is_long = below(work.query + few * self.vector // self.heads, self.problem.query.extent)
        with b.when(is_long if few < self.vectors else ALWAYS):
            Panel(b, work, self.vector, self.vectors, self.lines, self.unroll).attend()
        if few < self.vectors:
            with b.unless(is_long):
                Panel(b, work, self.vector, few, self.lines, self.unroll).attend()
        return b


@dataclass(frozen=True)
class CpuRows(_OnVectors):
    def profile(self, device: DeviceInfo) -> Profile:
        p, rows, lanes = self.problem, self.rows, self.vector
        depth, columns = p.depth.extent // lanes, p.column.extent // lanes
        require(rows * (columns + self.tile_kv // lanes) <= 160, "too much unrolled code")
        turn = max(4, rows * self.vectors / 2 + (rows + self.vectors) / 4)
        key = depth * (rows + 1) * 0.6 + 4 * rows + ceil_div(columns, self.vectors) * turn + 4
        key += (p.size < 4) * (depth + columns)
        step = rows * (self.tile_kv / lanes * (10 + 3 * p.score_instructions) + 3 * columns + 40) + 60
        cycles = round_up(round(self._keys), lanes) * key + self.tiling.steps()[0] * step + 200
        return self._profile(device, rows * self.vectors + rows + 1, cycles)

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        b = Builder("attention_cpu_rows", device, self.tiling.tiles, 1, overlap)
        Rows(b, self.tiling.work(b, b.block), self.vector, self.vectors).attend()
        return b
