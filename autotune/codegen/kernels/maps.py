"""Several maps that do not depend on each other, as one launch. Each has its own blocks."""

from dataclasses import dataclass
from functools import cached_property

from autotune.codegen.builder import Builder
from autotune.codegen.kernels.map import Map, last_long_axis
from autotune.codegen.profile import Profile
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.index import below, maximum
from autotune.spec.integers import power_of_two_in


@dataclass(frozen=True)
class Maps:
    outputs: tuple[Tensor, ...]
    vector: int  # at most
    threads: int

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @cached_property
    def _maps(self) -> list[Map]:
        def of(output: Tensor) -> Map:
            tile, along = [1] * len(output.shape), last_long_axis(output)
            tile[along] = power_of_two_in(output.shape[along], self.vector)
            return Map(output, tuple(tile), self.threads)

        return list(map(of, self.outputs))

    def profile(self, device: DeviceInfo) -> Profile:
        """A block is taken to be like those of the map that has the most."""
        own = [each.profile(device) for each in self._maps]
        blocks, nbytes = sum(each.blocks for each in own), sum(each.memory_bytes for each in own)
        return max(own, key=lambda each: each.blocks)._replace(blocks=blocks, memory_bytes=nbytes)

    def emit(self, device: DeviceInfo, overlap: str | None) -> Builder:
        counts, first = [each.blocks(device) for each in self._maps], 0
        b = Builder("maps", device, sum(counts), self.threads, overlap)
        b.await_inputs()
        for each, count in zip(self._maps, counts, strict=True):
            with b.when(below(first - 1, b.block) & below(b.block, first + count)):
                each.compute(b, b.index("own_block", maximum(b.block - first, 0), count))
            first += count
        b.release_next_kernel("end")
        return b
