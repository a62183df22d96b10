"""Runs a program: an operator's, a network's or a trial's. Every call takes this path, so it does little."""

import hashlib
from collections.abc import Sequence, Set
from contextlib import nullcontext
from functools import lru_cache
from itertools import compress, product
from typing import Any, cast

from autotune.execute.arrays import Array, Kind
from autotune.execute.arrays.base import CAPTURE_ADVICE, Span
from autotune.execute.constant import Constant, Layouts, Shared
from autotune.execute.kernels import compile_in_parallel, enqueue, load, picker
from autotune.execute.workspace import Constants, Workspace
from autotune.runtime.base import Buffers, Device, Handle, Stream
from autotune.runtime.memory import require_memory
from autotune.spec.errors import AutotuneError
from autotune.spec.program import Program
from autotune.spec.sizes import Sizes, evaluator, lowest, varies

# A CUDA graph holds no reference to the kernels and memory that it uses, and we cannot see it die.
_captured: dict[int, object] = {}


def outlive_graphs(*needed: object) -> None:
    _captured.update((id(each), each) for each in needed)


class Executor(Layouts):
    """`run` and `run_new` take arrays, and other memory from their library. `prepare` and `launch` take handles,
    and need the device to be current.

    Given the program's `constants`, it keeps a workspace, and its calls pass only the inputs and outputs.
    That of a range runs only through `at`.
    """

    def __init__(
        self,
        device: Device,
        program: Program,
        binaries: Sequence[bytes] | None = None,
        constants: Constants | None = None,
    ) -> None:
        super().__init__()
        used = {name for launch in program.run for name in launch.buffers}
        nbytes = sum(lowest(each.nbytes) for each in program.buffers if constants is None or each.name in used)
        require_memory("the workload", nbytes, device.memory_bytes, device.info.name)
        variables = program.variables
        # A hand-written kernel may count on OpenCL's alignment, which host arrays lack.
        self._borrows = device.info.is_cpu and not any(launch.is_hand_written for launch in program.launches)
        binaries = binaries or (compile_in_parallel(device, program) if variables else None)
        with device.current():
            loaded = load(device, program.launches, binaries)
            # Where constants come as plain arrays, anything may have just written them.
            cautious = [launch.after_writes() for launch in program.launches]
            differs = constants is None and cautious != list(program.launches)
            self._after_writes = load(device, cautious, binaries)[len(program.prepare) :] if differs else []
            if constants is not None:
                self.workspace = Workspace(device, program, constants, loaded)
                ends = program.with_role("input", "output")
                program, loaded = Program(ends, (), ()), [(self.workspace, picker(tuple(each.name for each in ends)))]
        self._device = device
        self._prepare, self._kernels = loaded[: len(program.prepare)], loaded[len(program.prepare) :]
        self._read_bytes = {buffer.name: buffer.nbytes for buffer in program.given if buffer.role != "scalar"}
        self._inputs, self._scalars, self._updated = (
            [(position, buffer.name) for position, buffer in enumerate(program.given) if buffer.role in roles]
            for roles in (("input", "constant"), ("scalar",), ("updated",))
        )
        unchanging = {buffer.name for buffer in program.with_role("constant")}
        self._constants = [each for each in self._inputs if each[1] in unchanging]
        self._changing = [each for each in self._inputs if each[1] not in unchanging]
        self._packed, self._scratch = ({b.name: b.nbytes for b in program.with_role(r)} for r in ("packed", "scratch"))
        self._outputs = [buffer.updates or buffer.name for buffer in program.with_role("output")]
        # The parts of a quantized weight leave the device once they are packed.
        self._only_packed = [each for each in self._constants if each[1] not in used and len(self._constants) > 1]
        packing = repr((program.prepare, self._only_packed))
        self._layout_key = f"{id(device)} {hashlib.sha256(packing.encode()).hexdigest()}"
        self._wanted = set(self._packed)  # those that its kernels read, or that those are packed from
        self._packs_into = [self._wanted.intersection(launch.buffers) for launch in program.prepare]
        self._is_new, self._sizes = True, cast("Sizes | None", None)
        if variables:
            self._bytes_at = evaluator([*self._read_bytes.values(), *self._packed.values(), *self._scratch.values()])
            self._blocks_at = evaluator([launch.grid[0] for launch in program.run] or [1])
            extents = [each for launch in program.prepare for each in launch.extents if varies(each)]
            self._packing_at = evaluator(extents) if extents else lambda _: ""
            self._wanted_by = [self._wanted.intersection(launch.buffers) for launch in program.run]
            for wanted, packs_into in product(self._wanted_by, reversed(self._packs_into)):
                wanted.update(packs_into if wanted & packs_into else ())

    @property
    def packed_bytes(self) -> int:
        """What a call packs anew, where no constant keeps it."""
        return sum(self._packed[name] for name in self._wanted)

    def at(self, sizes: Sizes) -> "Executor":
        """For those values of its variables. It shares the kernels and what they pack, so it takes microseconds."""
        bound, nbytes = object.__new__(Executor), iter(self._bytes_at(sizes))
        bound.__dict__ = self.__dict__.copy()
        bound._read_bytes = dict(zip(self._read_bytes, nbytes, strict=False))
        bound._kernels = list(compress(self._kernels, blocks := self._blocks_at(sizes)))
        if self._after_writes:
            bound._after_writes = list(compress(self._after_writes, blocks))
        if self._packed:
            bound._packed = dict(zip(self._packed, nbytes, strict=False))
            bound._wanted = set().union(*compress(self._wanted_by, blocks))
            bound._layout_key += str(self._packing_at(sizes))
        if self._scratch:
            bound._scratch = {name: own for name, own in zip(self._scratch, nbytes, strict=False) if own}
        bound._sizes, bound._is_new = sizes, False
        return bound

    def prepare(self, buffers: Buffers, stream: Stream) -> None:
        enqueue(self._prepare, buffers, stream, self._sizes)

    def launch(self, buffers: Buffers, stream: Stream) -> None:
        enqueue(self._kernels, buffers, stream, self._sizes)

    def run(self, kind: Kind, like: Array, inputs: Sequence[Any], shape: tuple[int, ...], out: Array) -> Array:
        """`inputs` start with the program's, as arrays, constants, spans or scalars' bytes. `like` gives the stream."""
        if self._device.is_current():
            return self._run(kind, like, inputs, shape, out, {}, [])
        with self._device.current():
            return self._run(kind, like, inputs, shape, out, {}, [])

    def run_into(self, kind: Kind, like: Array, inputs: Sequence[Any], out: Span) -> Array:
        """Writes a view, which the caller has found to overlap no input."""
        with nullcontext() if self._device.is_current() else self._device.current():
            self._run(kind, like, inputs, (), out.owner, {self._outputs[0]: out.handle}, list(inputs))
            if not kind.is_cuda:
                kind.deliver(out.owner, out.owner, self._device, kind.stream(like, self._device))
        return out.owner

    def run_new(
        self, kind: Kind, like: Array, inputs: Sequence[Any], outputs: Sequence[tuple[str, tuple[int, ...], str]]
    ) -> list[Array]:
        """Gives new arrays for any number of outputs, each a name, a shape and a type.

        For one that updates an input, it gives that input.
        """
        device, updated = self._device, {name: position for position, name in self._updated}
        with nullcontext() if device.is_current() else device.current():
            stream = kind.stream(like, device)
            results, stores = [], []
            for name, (_, shape, dtype) in zip(self._outputs, outputs, strict=True):
                if name in updated:
                    results.append(inputs[updated[name]])
                    stores.append(kind.store_of(self._apart(kind, inputs, updated[name]), device, stream))
                else:
                    results.append(kind.empty_as(shape, dtype, like))
                    stores.append(self._output_store(kind, results[-1], stream))
            buffers = dict(zip(self._outputs, map(kind.handle, stores), strict=True))
            self._run(kind, like, inputs, (), results[0], buffers, [*inputs, *stores])
            for store, result in zip(stores, results, strict=True):
                kind.deliver(store, result, device, stream)
        return results

    def _output_store(self, kind: Kind, result: Array, stream: Stream) -> Any:
        borrowed = self._borrows and kind.borrowed(result, self._device, writes=True)
        return borrowed or kind.output_store(result, self._device, stream)

    def _apart(self, kind: Kind, inputs: Sequence[Any], position: int) -> Array:
        """That input, or a copy if writing to it would change another, which no candidate was checked for."""
        if not kind.is_on_device:
            return inputs[position]
        others = ((name, inputs[at]) for at, name in self._inputs + self._updated if at != position)
        handles = {name: kind.handle(array) for name, array in others if type(array) is not Constant}
        is_apart = kind.writable_in_place(inputs[position], handles, self._read_bytes)
        return inputs[position] if is_apart else kind.snapshot(inputs[position])

    def _run(
        self,
        kind: Kind,
        like: Array,
        inputs: Sequence[Any],
        shape: tuple[int, ...],
        out: Array,
        buffers: dict[str, Handle],
        temporary: list[Any],
    ) -> Array:
        """Where `buffers` has the outputs already, the caller delivers them."""
        device = self._device
        stream = kind.stream(like, device)
        layout, remaining = None, self._inputs
        if (self._constants or self._prepare) and (holder := self._holder(inputs)):
            layout = holder[0]._layouts.get(holder[1]) or self._pack_once(kind, like, inputs, holder, stream)
            if stream not in layout.streams:
                layout.read_on(kind, device, stream)
            buffers.update(layout.handles)
            remaining = self._changing
        for position, name in remaining:
            array = inputs[position]
            if type(array) is Constant:
                array = array._as_input(kind, like, device, stream)
            if type(array) is Span:
                buffers[name] = array.handle
            elif handle := kind.ready_address(array):
                buffers[name] = handle
            else:
                borrowed = self._borrows and kind.borrowed(array, device)
                temporary.append(borrowed or kind.store_of(array, device, stream))
                buffers[name] = kind.handle(temporary[-1])
        for position, name in self._scalars:
            buffers[name] = device.by_value(inputs[position])
        if self._prepare and not layout:
            temporary += self._pack(kind, like, buffers, stream, self._wanted)
        for name, nbytes in self._scratch.items():
            temporary.append(kind.scratch(nbytes, like, device))
            buffers[name] = kind.handle(temporary[-1])

        is_placed = out is not None and self._outputs[0] in buffers
        direct = is_placed or (out is not None and kind.writable_in_place(out, buffers, self._read_bytes))
        result = store = out if direct else kind.empty(shape, like if out is None else out)
        if not is_placed:
            if not kind.is_cuda:
                store = self._output_store(kind, result, stream)
            buffers[self._outputs[0]] = kind.handle(store)
        for kernel, pick in (not layout and self._after_writes) or self._kernels:  # as `launch`, less two calls
            kernel.launch(pick(buffers), stream, self._sizes)
        if stream and kind.is_capturing(stream):
            outlive_graphs(self, layout, *(each for each in inputs if type(each) is Constant))
            if kind.library != "PyTorch":  # which keeps a capture's memory for the graph by itself
                outlive_graphs(*temporary, None if direct or out is None else result)
        elif self._is_new:  # loading it may have pushed another kernel out
            self._is_new = False
            device.collect_garbage()
        result = result if out is None else out
        if store is not result or not (kind.is_cuda or is_placed):
            kind.deliver(store, result, device, stream)
        return result

    def layout_of(self, kind: Kind, like: Array, constants: Sequence[Constant], stream: Stream) -> Shared:
        """What its kernels read of those constants, and of what is packed from them."""
        inputs: list[Any] = [None] * len(self._inputs)
        for (position, _), constant in zip(self._constants, constants, strict=True):
            inputs[position] = constant
        holder = self._holder(inputs)
        assert holder is not None
        layout: Shared = self._pack_once(kind, like, inputs, holder, stream)
        return layout

    def _pack(self, kind: Kind, like: Array, buffers: dict[str, Handle], stream: Stream, names: Set[str]) -> list[Any]:
        packed = {name: kind.scratch(self._packed[name], like, self._device) for name in names}
        buffers.update((name, kind.handle(store)) for name, store in packed.items())
        enqueue([*compress(self._prepare, (each <= names for each in self._packs_into))], buffers, stream, self._sizes)
        return list(packed.values())

    def _holder(self, inputs: Sequence[Any]) -> tuple[Layouts, object] | None:
        """Who keeps what `prepare` packs, and under which key. Nobody can while a constant input is a plain array."""
        if len(self._constants) == 1:
            weights = inputs[self._constants[0][0]]
            return (weights, self._layout_key) if type(weights) is Constant else None
        if not self._constants:
            return self, self._layout_key
        first, *others = given = [inputs[position] for position, _ in self._constants]
        return (first, (self._layout_key, *others)) if all(type(each) is Constant for each in given) else None

    def _pack_once(
        self, kind: Kind, like: Array, inputs: Sequence[Any], holder: tuple[Layouts, object], stream: Stream
    ) -> Any:
        """The handles of the constants and of what is packed from them, and the memory behind those."""

        def pack() -> Shared:
            if self._prepare and kind.is_capturing(stream):
                raise AutotuneError(CAPTURE_ADVICE)
            for at, _ in self._constants:
                inputs[at]._shared.read_on(kind, self._device, stream)
            stores = {name: inputs[at]._store_on(kind, like, self._device, stream) for at, name in self._constants}
            buffers = {name: kind.handle(store) for name, store in stores.items()}
            packed = self._pack(kind, like, buffers, stream, self._packed.keys())
            if packed:
                self._device.synchronize(stream)  # other streams may use it next
            for at, name in self._only_packed:
                if inputs[at]._stays_on_host:
                    del stores[name], buffers[name]
            return Shared(buffers, [*stores.values(), *packed], stream)

        return holder[0]._layout(holder[1], pack, bool(self._sizes) and not kind.is_cuda)


@lru_cache(maxsize=256)
def executor_for(device: Device, program: Program) -> Executor:
    return Executor(device, program)
