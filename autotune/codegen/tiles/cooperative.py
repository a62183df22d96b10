"""The cooperative pipeline: every thread loads tiles some steps ahead of the one that it works on."""

from collections.abc import Sequence

from autotune.codegen.builder import Builder
from autotune.codegen.targets import ptx_ampere
from autotune.codegen.tiles.padded import PaddedTile
from autotune.spec.index import Index, IndexLike, as_index, below


class CooperativePipeline:
    """After `fill`, each step is `begin`, the reads of its stage, and `advance`. Each returns the stage to read."""

    def __init__(self, b: Builder, tiles: Sequence[PaddedTile], stages: int, steps: IndexLike) -> None:
        self._b, self._tiles, self._stages, self._steps = b, tiles, stages, as_index(steps)
        self._ahead, self._is_async = max(1, stages - 1), any(tile.layout.is_async for tile in tiles)

    def fill(self) -> Index:
        self._b.comment("Fill the pipeline.")
        for early in self._b.unrolled("early", self._ahead):
            self._start(early)
            self._finish(early)
        return self._enter(as_index(0))

    def begin(self, step: Index) -> Index:
        self._start(step + self._ahead)
        return self._b.index("stage", step % self._stages)

    def advance(self, step: Index) -> Index:
        if self._stages == 1:
            self._b.barrier()
        self._finish(step + self._ahead)
        return self._enter(step + 1)

    def _start(self, step: Index) -> None:
        b = self._b
        if step.low < self._steps.high:
            with b.when(below(step, self._steps)):
                step = b.index("loaded_step", step, self._steps)
                for tile in self._tiles:
                    tile.start(step, step % self._stages)
        if self._is_async:
            b.emit(ptx_ampere.COMMIT_COPIES())

    def _finish(self, step: Index) -> None:
        for tile in self._tiles:
            tile.finish(step % self._stages)

    def _enter(self, step: Index) -> Index:
        if self._is_async:
            self._b.emit(ptx_ampere.await_copies(self._stages - 2)())
        self._b.barrier()
        return step % self._stages
