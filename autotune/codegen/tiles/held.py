"""A left operand of wgmma that lies in registers for all of k: 64 rows, as squares of 16."""

from collections.abc import Callable

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.tiles import wgmma
from autotune.codegen.tiles.atoms import K_BYTES, OPERAND
from autotune.codegen.tiles.registers import RegisterTile
from autotune.codegen.tiles.swizzled import Lines
from autotune.spec.index import Index, as_index


class HeldOperand:
    def __init__(self, b: Builder, count: int, swizzle: int, square: Callable[[Index], ir.Value]) -> None:
        """`square` gives a thread's share of each. They are held by the boxes of the right operand."""
        self._swizzle, per_box = swizzle, swizzle // K_BYTES
        self._boxes = [b.registers("left", OPERAND, min(per_box, count - at)) for at in range(0, count, per_box)]
        for number, box in enumerate(self._boxes):
            for i in b.unrolled("i", box.size):
                b.assign(box[i], square(number * per_box + i))

    def start(self, accumulators: RegisterTile, right: Callable[[Index], Lines]) -> None:
        """Begins to add their product with the boxes that `right` gives."""
        for number, box in enumerate(self._boxes):
            lines = right(as_index(number))
            wgmma.start_from_registers(accumulators, self._swizzle, box, lambda _: lines)  # noqa: B023
