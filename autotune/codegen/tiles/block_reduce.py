"""Combines partial results across a vector's lanes and a block's threads, always in the same order."""

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.targets import ptx
from autotune.spec.device import DeviceInfo
from autotune.spec.index import Index, below

_MOST_PARTS = 32  # that one thread combines; more take rounds first
_FAN_IN = 8  # of such a round


def shared_parts(device: DeviceInfo, team: int, gap: int = 1) -> int:
    """How many parts of a result meet in shared memory, after those in a warp have met in registers."""
    return team // min(team, max(1, 32 // gap)) if device.kind == "cuda" else team


def across_lanes(op: str, vector: ir.Value) -> ir.Value:
    values = [ir.lane(vector, position) for position in range(vector.type.lanes)]
    while len(values) > 1:
        half = len(values) // 2
        values = [ir.apply(op, *pair) for pair in zip(values[:half], values[half:], strict=True)]
    return values[0]


def across_warp(b: Builder, op: str, value: ir.Value, threads: int, gap: int = 1) -> ir.Value:
    """Each of `threads` that lie `gap` apart ends with the whole result."""
    total, scalar = b.variable("total", value), ir.Type(value.type.dtype)
    while threads := threads // 2:
        shuffle = ptx.from_lane_across(scalar.dtype)
        theirs = ir.join([shuffle(ir.lane(total, i), threads * gap, returns=scalar) for i in range(total.type.lanes)])
        b.assign(total, ir.apply(op, total, theirs))
    return total


class BlockReduction:
    """Of `slots` results, each of which a `team` of threads holds in parts. A team's members lie `gap` apart.

    Every thread of the block must reach `meet` or `combine`.
    """

    def __init__(
        self, b: Builder, op: str, identity: ir.Literal, slots: int, team: int, gap: int = 1, dealt: bool = False
    ) -> None:
        """Results that are `dealt` to other threads go through memory, even where a warp holds all their parts."""
        self._b, self._op, self._identity, self._slots, self._gap = b, op, identity, slots, gap
        self._parts = shared_parts(b.device, team, gap)
        self._together, (dtype, lanes) = team // self._parts, identity.type
        size = slots * self._parts * lanes * (dealt or self._parts > 1)
        is_private = dealt and b.function.threads == 1
        self._memory = b.registers("totals", ir.Type(dtype), size) if is_private else b.shared("partial", dtype, size)

    def combine(self, slot: Index, member: Index, value: ir.Value) -> ir.Value:
        """For one slot to a team, whose every member gets the result."""
        if self._parts == 1:
            return across_warp(self._b, self._op, value, self._together, self._gap)
        self.offer(slot, member, value)
        self.meet()
        return self.total(slot)

    def offer(self, slot: Index, member: Index, value: ir.Value) -> None:
        value = across_warp(self._b, self._op, value, self._together, self._gap)
        with self._b.when(below(member % self._together, 1)):
            self._b.store(self._memory, self._at(member // self._together, slot), value)

    def meet(self) -> None:
        b = self._b
        if b.function.threads > 1:
            b.barrier()
        while self._parts > _MOST_PARTS:
            self._parts //= _FAN_IN
            for item in b.in_turns("item", self._parts * self._slots):
                b.store(self._memory, item * self._identity.type.lanes, self._gather(item, _FAN_IN, self._parts))
            b.barrier()

    def total(self, slot: Index) -> ir.Value:
        """After `meet`, for any thread."""
        return self._gather(slot, self._parts, 1)

    def _at(self, part: Index, slot: Index) -> Index:
        return (part * self._slots + slot) * self._identity.type.lanes

    def _gather(self, slot: Index, parts: int, step: int) -> ir.Value:
        b, (dtype, lanes) = self._b, self._identity.type
        total = b.variable("total", self._identity)
        with b.loop("part", parts) as part:
            at = self._at(part * step, slot)
            theirs = b.load(self._memory, at, lanes, dtype) if lanes > 1 else self._memory[at]
            b.assign(total, ir.apply(self._op, total, theirs))
        return total


def across_team(b: Builder, op: str, identity: ir.Literal, values: ir.Memory, team: int) -> None:
    """Combines each of `values` in place, among `team` neighbouring threads. It may stand in a loop."""
    if shared_parts(b.device, team) == 1:
        for i in b.unrolled("i", values.size):
            b.assign(values[i], across_warp(b, op, values[i], team))
        return
    reduction = BlockReduction(b, op, identity, b.function.threads // team * values.size, team)
    for i in b.unrolled("i", values.size):
        reduction.offer(b.thread // team * values.size + i, b.thread % team, values[i])
    reduction.meet()
    for i in b.unrolled("i", values.size):
        b.assign(values[i], reduction.total(b.thread // team * values.size + i))
    b.barrier()
