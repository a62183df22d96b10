"""The pipeline of specialized warps: one thread issues TMA loads, and groups of four warps consume them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from autotune.codegen import ir
from autotune.codegen.builder import Builder
from autotune.codegen.profile import register_limit
from autotune.codegen.targets import ptx_hopper as hopper
from autotune.spec.index import ALWAYS, Index, IndexLike, as_index, below, less, variable

GROUP = 128  # threads
_ALL_GROUPS = 1  # the name of a hardware barrier; each group's own follow it, then those of their turns
_PRODUCER_REGISTERS = 24


def lent_registers(groups: int) -> int:
    """For a consumer, once the producer's group has given up its own."""
    return (register_limit((groups + 1) * GROUP) * (groups + 1) - _PRODUCER_REGISTERS) // groups // 8 * 8


class Barriers:
    """In shared memory. One flips when all its arrivals, and the bytes that they announced, are in."""

    def __init__(self, b: Builder, name: str, count: int, byte_offset: int) -> None:
        self._b, self.memory = b, b.shared(name, "uint64", count, byte_offset)

    def set_up(self, number: Index, arrivals: int = 1) -> None:
        self._b.emit(hopper.INIT_BARRIER(self.memory.pointer(number), arrivals))

    def expect(self, number: Index, nbytes: IndexLike) -> ir.Pointer:
        """Returns the barrier, for the copies to complete."""
        self._b.emit(hopper.EXPECT_BYTES(self.memory.pointer(number), nbytes))
        return self.memory.pointer(number)

    def wait(self, number: Index, earlier_flips: Index) -> None:
        self._b.emit(hopper.AWAIT_BARRIER(self.memory.pointer(number), earlier_flips % 2))


class Slot(NamedTuple):
    load: Index  # counted over all of the block's
    stage: Index


class _Carried:
    """An index below `count` that one turn of a loop leaves to the next."""

    def __init__(self, b: Builder, name: str, first: Index, count: int) -> None:
        self._b, self._name = b, b.variable(name, ir.Count(first, ir.Type("int32")))
        self.value = variable(self._name.name, 0, count - 1)

    def assign(self, value: Index) -> None:
        self._b.assign(self._name, ir.Count(value, self._name.type))


class Ring:
    """A stage is `full` when its bytes have arrived, and `empty` when every warp of every block is done with it."""

    def __init__(
        self, b: Builder, stages: int, byte_offset: int, groups: int, blocks: int = 1, loads: Index | None = None
    ) -> None:
        """If several `blocks` of the cluster get each load by multicast, it must know this one's `loads` in all."""
        self._b, self._stages, self._groups, self._blocks, self._loads = b, stages, groups, blocks, loads
        self._full = Barriers(b, "full", stages, byte_offset)
        self._empty = Barriers(b, "empty", stages, byte_offset + 8 * stages)
        self._carried: dict[Index, Index] = {}  # within a `loop`, the variable that stands for each division

    def set_up(self) -> None:
        for stage in self._b.unrolled("stage", self._stages):
            self._full.set_up(stage)
            self._empty.set_up(stage, 4 * self._groups * self._blocks)

    def slot(self, load: Index) -> Slot:
        return Slot(load, self._b.index("stage", self._stage(load)))

    @contextmanager
    def loop(self, first: Index, count: Index) -> Iterator[tuple[Index, Slot]]:
        """Over `count` loads from `first` on, each with the number of those before it.

        Unless the stages are a power of two, it carries what it would divide for. Those divisions are a chain of twenty
        instructions and a branch, which stands between the wait for one product and the start of the next.
        """
        b, stages = self._b, self._stages
        if stages.bit_count() == 1 or count.high == 1 or (first + count).high <= stages:
            with b.loop("step", count, unroll=1) as number:
                yield number, self.slot(first + number)
            return
        last = _Carried(b, "last_stage", (first - 1) % stages, stages)
        lap, stage = _Carried(b, "lap", first // stages, 1 << 30), _Carried(b, "stage", first % stages, stages)
        with b.loop("step", count, unroll=1) as number:
            load = first + number
            self._carried = {(load - 1) % stages: last.value, load // stages: lap.value, load % stages: stage.value}
            yield number, self.slot(load)
            self._carried, wraps = {}, less(as_index(stages - 2), stage.value)
            last.assign(stage.value)
            lap.assign(lap.value + wraps)
            stage.assign(stage.value + 1 - wraps * stages)

    def _stage(self, load: Index) -> Index:
        return self._carried.get(load % self._stages, load % self._stages)

    def _lap(self, load: Index) -> Index:
        return self._carried.get(load // self._stages, load // self._stages)

    def await_empty(self, slot: Slot) -> None:
        self._empty.wait(slot.stage, self._lap(slot.load) + 1)

    def full(self, stage: Index) -> ir.Pointer:
        return self._full.memory.pointer(stage)

    def expect(self, slot: Slot, nbytes: IndexLike) -> ir.Pointer:
        return self._full.expect(slot.stage, nbytes)

    def await_full(self, slot: Slot) -> None:
        self._full.wait(slot.stage, self._lap(slot.load))

    def release(self, load: Index) -> None:
        """Frees its stage, if a later load needs that.

        An arrival that no producer waits for could reach the partner after it has exited, which is a fault.
        """
        b, lane, successor = self._b, self._b.thread % 32, load + self._stages
        barrier = self._empty.memory.pointer(self._stage(load))
        with b.when(below(lane, self._blocks) & (ALWAYS if self._loads is None else below(successor, self._loads))):
            b.emit(hopper.ARRIVE_AT_BLOCK(barrier, lane) if self._blocks > 1 else hopper.ARRIVE(barrier))


class Warps:
    """A block's roles: `groups` of consumers, then the producer's warp.

    If the block has a whole group for the producer, and a multiprocessor to itself, the consumers get its registers.
    """

    def __init__(self, b: Builder, groups: int) -> None:
        self._b, self.groups = b, groups
        self._group = b.index_from(
            "group", hopper.WARP_UNIFORM(b.thread // GROUP, returns=ir.Type("int32")), groups + 1
        )
        first = groups * GROUP if b.function.threads > groups * GROUP else 32  # with no producer, any idle thread
        self._is_producer = below(first - 1, b.thread) & below(b.thread, first + 1)
        self._lends = groups > 1 and b.function.threads == (groups + 1) * GROUP and b.function.resident_blocks == 1
        self.member = b.thread % GROUP
        self.is_leader = below(self.member, 1)

    @contextmanager
    def setting_up(self, maps: Sequence[ir.Pointer], multicasts: bool) -> Iterator[None]:
        """Around the set-up of all barriers."""
        b = self._b
        with b.when(self._is_producer):
            for tensor_map in maps:
                b.emit(hopper.PREFETCH_MAP(tensor_map))
        with b.when(below(b.thread, 1)):
            yield
            b.emit(hopper.PUBLISH_BARRIERS())
        b.barrier()
        if multicasts:
            b.emit(hopper.CLUSTER_ARRIVE_RELAXED())
            b.emit(hopper.CLUSTER_WAIT())

    @contextmanager
    def consumers(self) -> Iterator[Index]:
        with self._b.when(below(self._group, self.groups)):
            if self._lends:
                self._b.emit(hopper.set_registers("inc", lent_registers(self.groups))())
            yield self._b.index("consumer", self._group, self.groups)

    @contextmanager
    def producer(self) -> Iterator[None]:
        """Comes straight after `consumers`."""
        with self._b.otherwise():
            if self._lends:
                self._b.emit(hopper.set_registers("dec", _PRODUCER_REGISTERS)())
            with self._b.when(self._is_producer):
                yield

    def begin_turns(self, group: Index) -> None:
        with self._b.when(below(self.groups - 2, group)):
            self._pass_turn(group)

    @contextmanager
    def turn(self, group: Index) -> Iterator[None]:
        """Two or more groups go through these in order, so that one has the tensor cores while the others compute."""
        self._b.emit(hopper.SYNC_GROUP(_ALL_GROUPS + 1 + self.groups + group, 2 * GROUP))
        yield
        self._pass_turn(group)

    def _pass_turn(self, group: Index) -> None:
        self._b.emit(hopper.ARRIVE_AT_GROUP(_ALL_GROUPS + 1 + self.groups + (group + 1) % self.groups, 2 * GROUP))

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Around the consumers' last work. A block must outlive its cluster's use of its shared memory."""
        if self._b.cluster > 1:
            self._b.emit(hopper.CLUSTER_ARRIVE_RELAXED())
        yield
        if self._b.cluster > 1:
            self._b.emit(hopper.CLUSTER_WAIT())

    def sync(self, group: Index) -> None:
        for number in range(self.groups):  # a name known only at run time would reserve all sixteen barriers
            with self._b.when(below(number - 1, group) & below(group, number + 1)):
                self._b.emit(hopper.SYNC_GROUP(_ALL_GROUPS + 1 + number, GROUP))

    def sync_all(self) -> None:
        self._b.emit(hopper.SYNC_GROUP(_ALL_GROUPS, GROUP * self.groups))

    def publish(self, group: Index) -> None:
        """Lets TMA and the tensor cores see what the group has written to shared memory."""
        self._b.emit(hopper.PUBLISH_TO_TMA())
        self.sync(group)

    @contextmanager
    def storing(self, group: Index) -> Iterator[None]:
        """Around the TMA stores of what the group has written to shared memory."""
        self.publish(group)
        with self._b.when(self.is_leader):
            yield
            self._b.emit(hopper.COMMIT_STORES())

    def await_stores(self) -> None:
        """For a leader, until TMA has read all that it stored."""
        self._b.emit(hopper.AWAIT_STORES_READ())
