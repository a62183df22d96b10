"""Runs a program on a caller's arrays. This is the path of every operator call, so it does little."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from autotune.ops.arrays import Array, Kind
from autotune.ops.arrays.base import CAPTURE_ADVICE, Span
from autotune.ops.constant import Constant, Layouts
from autotune.runtime.base import Device, Executable, Handle, Stream
from autotune.spec.errors import AutotuneError
from autotune.spec.program import Program

# A CUDA graph holds no reference to the kernels and memory that it uses, and we cannot see it die.
_captured: dict[int, object] = {}


def outlive_graphs(*needed: object) -> None:
    _captured.update((id(each), each) for each in needed)


class Runner(Layouts):
    def __init__(self, device: Device, program: Program) -> None:
        super().__init__()
        self._device, self._program = device, program
        with device.current():
            self._executable = Executable(device, program)
        self._read_bytes = {buffer.name: buffer.nbytes for buffer in program.with_role("input", "constant")}
        self._inputs = list(enumerate(self._read_bytes))
        unchanging = {buffer.name for buffer in program.with_role("constant")}
        self._constants = [each for each in self._inputs if each[1] in unchanging]
        self._changing = [each for each in self._inputs if each[1] not in unchanging]
        self._scratch = program.with_role("scratch")
        self._output, *self._other_outputs = (buffer.name for buffer in program.with_role("output"))
        self._layout_key = f"{id(device)} {hashlib.sha256(repr(program.prepare).encode()).hexdigest()}"
        self._is_new = True

    def run(self, kind: Kind, like: Array, inputs: Sequence[Any], shape: tuple[int, ...], out: Array) -> Array:
        """`inputs` start with the definition's, as arrays, constants or spans. `like` gives the stream."""
        if self._device.is_current():
            return self._run(kind, like, inputs, shape, out, {})
        with self._device.current():
            return self._run(kind, like, inputs, shape, out, {})

    def run_into(self, kind: Kind, like: Array, inputs: Sequence[Any], outs: Sequence[Array]) -> None:
        """For any number of outputs. All but the first must be new arrays."""
        device = self._device
        with device.current():
            stream = kind.stream(like, device)
            stores = [kind.output_store(out, device, stream) for out in outs[1:]]
            buffers = dict(zip(self._other_outputs, map(kind.handle, stores), strict=True))
            self._run(kind, like, inputs, tuple(outs[0].shape), outs[0], buffers)
            for store, out in zip(stores, outs[1:], strict=True):
                kind.deliver(store, out, device, stream)

    def _run(
        self,
        kind: Kind,
        like: Array,
        inputs: Sequence[Any],
        shape: tuple[int, ...],
        out: Array,
        buffers: dict[str, Handle],
    ) -> Array:
        device = self._device
        stream = kind.stream(like, device)
        temporary: list[Any] = []
        layout, remaining = None, self._inputs
        if holder := self._holder(inputs):
            layout = holder[0]._layouts.get(holder[1]) or self._pack_once(kind, like, inputs, holder, stream)
            buffers.update(layout[0])
            remaining = self._changing
        for position, name in remaining:
            array = inputs[position]
            if type(array) is Constant:  # given where the kernel expects an array that may change
                array = array._array
            if type(array) is Span:
                buffers[name] = array.handle
            elif handle := kind.ready_address(array):
                buffers[name] = handle
            else:
                temporary.append(kind.store_of(array, device, stream))
                buffers[name] = kind.handle(temporary[-1])
        if self._program.prepare and not layout:
            temporary += self._pack(kind, like, buffers, stream)
        for buffer in self._scratch:
            temporary.append(kind.scratch(buffer.nbytes, like, device))
            buffers[buffer.name] = kind.handle(temporary[-1])

        direct = out is not None and kind.writable_in_place(out, buffers, self._read_bytes)
        result = store = out if direct else kind.empty(shape, like if out is None else out)
        if not kind.is_cuda:
            store = kind.output_store(result, device, stream)
        buffers[self._output] = kind.handle(store)
        self._executable.run(buffers, stream)
        if stream and kind.is_capturing(stream):
            self._outlive_graph(kind, layout, temporary if direct or out is None else [*temporary, result])
        elif self._is_new:  # loading it may have pushed another kernel out
            self._is_new = False
            device.collect_garbage()
        result = result if out is None else out
        if store is not result or not kind.is_cuda:
            kind.deliver(store, result, device, stream)
        return result

    def _outlive_graph(self, kind: Kind, layout: object, temporary: list[Any]) -> None:
        # PyTorch keeps a capture's memory for the graph by itself.
        outlive_graphs(self, layout, *(temporary if kind.library != "PyTorch" else ()))

    def _pack(self, kind: Kind, like: Array, buffers: dict[str, Handle], stream: Stream) -> list[Any]:
        packed = {
            buffer.name: kind.scratch(buffer.nbytes, like, self._device) for buffer in self._program.with_role("packed")
        }
        buffers.update((name, kind.handle(store)) for name, store in packed.items())
        self._executable.prepare(buffers, stream)
        return list(packed.values())

    def _holder(self, inputs: Sequence[Any]) -> tuple[Layouts, object] | None:
        """Who keeps what `prepare` packs, and under which key. Nobody can while a constant input is a plain array."""
        if len(self._constants) == 1:
            weights = inputs[self._constants[0][0]]
            return (weights, self._layout_key) if type(weights) is Constant else None
        if not self._constants:
            return (self, None) if self._program.prepare else None
        first, *others = given = [inputs[position] for position, _ in self._constants]
        return (first, (self._layout_key, *others)) if all(type(each) is Constant for each in given) else None

    def _pack_once(
        self, kind: Kind, like: Array, inputs: Sequence[Any], holder: tuple[Layouts, object], stream: Stream
    ) -> Any:
        """The handles of the constants and of what is packed from them, and the memory behind those."""

        def pack() -> tuple[dict[str, Handle], list[Any]]:
            if self._program.prepare and kind.is_capturing(stream):
                raise AutotuneError(CAPTURE_ADVICE)
            stores = {name: kind.store_of(inputs[at]._array, self._device, stream) for at, name in self._constants}
            buffers = {name: kind.handle(store) for name, store in stores.items()}
            packed = self._pack(kind, like, buffers, stream)
            if packed:
                self._device.synchronize(stream)  # other streams may use it next
            return buffers, [*stores.values(), *packed]

        return holder[0]._layout(holder[1], pack)


@lru_cache(maxsize=256)
def runner_for(device: Device, program: Program) -> Runner:
    return Runner(device, program)
