"""Decides which of a linked program's buffers share memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_WASTE = 4  # a buffer takes no slot more than this many times its size, which a later one may need


class Slots(NamedTuple):
    sizes: list[int]
    of: dict[str, int]


def assign_slots(uses: Sequence[Mapping[str, int]]) -> Slots:
    """`uses` gives the bytes of the buffers that each step touches. One is live from its first use to its last."""
    last_use = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
    slots, free = Slots([], {}), list[int]()
    for position, buffers in enumerate(uses):
        for buffer, nbytes in buffers.items():
            if buffer in slots.of:
                continue
            # The latest to be freed is the most likely to be in the cache still.
            fitting = (slot for slot in reversed(free) if nbytes <= slots.sizes[slot] <= _WASTE * nbytes)
            slot = next(fitting, min(free, key=lambda slot: abs(slots.sizes[slot] - nbytes), default=None))
            if slot is None:
                slot = len(slots.sizes)
                slots.sizes.append(0)
            else:
                free.remove(slot)
            slots.of[buffer], slots.sizes[slot] = slot, max(nbytes, slots.sizes[slot])
        free += [slots.of[buffer] for buffer in buffers if last_use[buffer] == position]
    return slots
