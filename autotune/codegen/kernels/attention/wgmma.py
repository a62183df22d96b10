"""Attention's wgmma stage: when it is legal, and what it costs."""

from dataclasses import dataclass

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.attention.wgmma_kernel import WgmmaKernel
from autotune.codegen.kernels.attention.wgmma_shape import WgmmaShape
from autotune.codegen.profile import Profile, register_limit, require
from autotune.codegen.tiles.specialized import GROUP, lent_registers
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.sizes import estimate, smaller

_OTHER_REGISTERS = 26


@dataclass(frozen=True)
class WgmmaAttention(WgmmaShape):
    @property
    def _registers(self) -> int:
        scores, sums = self.tile_kv // 2, round_up(self.problem.column.extent, 8) // 2
        is_held = self.pipelined and self.tiling.most_steps > 1
        tiles = scores + scores // 2 * is_held + sums if self.tiling.most_steps > 1 else max(scores, scores // 2 + sums)
        scoring = 12 * bool(self.problem.score_instructions) if self.problem.has_softmax else self.tile_kv // 4 + 12
        return _OTHER_REGISTERS + self.group_rows // 64 * (tiles + 6) + scoring

    @property
    def _register_limit(self) -> int:
        return lent_registers(self.groups) if self.lends_registers else register_limit(self.threads * self.resident)

    @property
    def traits(self) -> dict[str, int]:
        p, tiling = self.problem, self.tiling
        sizes = {"m": p.query.extent * p.group, "n": p.key.extent, "k": p.depth.extent, "edges": len(p.begins + p.ends)}
        spare = self._register_limit - self._registers  # with few, the compiler spills
        return sizes | {"steps": tiling.most_steps, "tiles": tiling.tiles, "spare_registers": spare}

    def _blocks(self, device: DeviceInfo) -> int:
        tiles = self.tiling.tiles
        return smaller(tiles, device.compute_units * self.resident) if self.persistent else tiles

    def _check(self, device: DeviceInfo) -> None:
        require(device.has_wgmma, "wgmma needs sm_90a")
        require(all(side.boxes.can_move() for side in self.sides[:3]), "TMA cannot describe an operand")
        require(not self.tma_store or (self.splits == 1 and self.sides[3].boxes.can_move()), "TMA cannot store it")
        require(self._registers <= self._register_limit, "too many registers")
        widest = max(self.tile_kv, self.problem.column.extent) // 2 + _OTHER_REGISTERS
        require(widest <= register_limit(self.threads), "one instruction cannot use lent registers")
        require(self.resident * (self.layout.end + 1024) <= device.shared_bytes + 1024, "too much shared memory")
        require(not self.takes_turns or self.groups > 1, "one group has nobody to take turns with")

    def _step_cycles(self, together: int) -> float:
        """Of a compute unit for one group's step, while that many groups share it."""
        p, lines = self.problem, self.group_rows / 64
        depth, columns = round_up(p.depth.extent, 16), round_up(p.column.extent, 8)
        scores = depth / 16 * max(self.tile_kv / 2, (64 + self.tile_kv) / 4)
        products = lines * (scores + self.tile_kv / 16 * max(16, columns / 2))
        rescaling = 0 if self.tiling.most_steps == 1 else 64 if self.lazy else 0.38 * columns
        softmax = lines * (self.tile_kv * (5.7 + p.score_instructions / 2) + rescaling) + 30
        alone = products + softmax - 0.6 * self.pipelined * min(products, softmax) + 100
        colliding = 1 if self.takes_turns or self.groups == 1 else 1.02
        return colliding * (1.56 * products**3 + softmax**3 + (alone / together) ** 3) ** (1 / 3)

    def profile(self, device: DeviceInfo) -> Profile:
        """The costs are rounded from a fit to trials on an H200."""
        self._check(device)
        p, rows, columns = self.problem, self.groups * self.group_rows, self.problem.column.extent
        (steps, most), tiles, blocks = self.tiling.steps(), estimate(self.tiling.tiles), estimate(self._blocks(device))
        per_unit, used_rows = ceil_div(blocks, device.compute_units), estimate(p.query.extent) * self.heads
        rounds, step = (
            ceil_div(tiles, blocks),
            self.groups * self._step_cycles(self.groups * min(self.resident, per_unit)),
        )
        work = rounds * steps
        if most > steps:  # long tiles even out with short ones only if they start first
            mean = steps * tiles / min(blocks, device.compute_units) / per_unit
            work = max(mean, most / per_unit) + most / per_unit * (0.09 if self.longest_first else 0.5)
        waits = rounds * max(0, steps - (0 if self.persistent else self.stages)) / self.stages**2
        finishing = rows * columns * (0.17 if self.tma_store else 0.22) + 20 * self.groups
        own_bytes = min(rows, used_rows) * columns * (4 if self.tma_store else 8)
        return Profile(
            blocks=blocks,
            threads=self.threads,
            shared_bytes=self.layout.end,
            registers=register_limit(self.threads * self.resident),
            math_cycles=work * step + rounds * finishing,
            cache_bytes=0.5 * (work * self.tile_kv * (p.depth.extent + columns) * p.size + rounds * own_bytes),
            memory_bytes=p.memory_bytes,
            round_trips=7 + 0.3 * waits + (rounds - 1) * (self.query_stages == 1),
            useful=used_rows / round_up(used_rows, rows),
            access_bytes=2 * self.sides[1].width,
            busy_warps=GROUP // 32,
        )

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        b = Builder("attention_wgmma", device, self._blocks(device), self.threads, overlap)
        b.function.resident_blocks = self.resident
        WgmmaKernel(self, b).emit()
        return b
