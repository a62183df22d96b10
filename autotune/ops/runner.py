"""Runs a program on a caller's arrays. This is the path of every operator call, so it does little."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from autotune.ops.arrays import Array, Kind
from autotune.ops.arrays.base import CAPTURE_ADVICE, Span
from autotune.ops.constant import Constant
from autotune.runtime.base import Device, Executable, Handle, Stream
from autotune.spec.errors import AutotuneError
from autotune.spec.program import Program

# A CUDA graph holds no reference to the kernels and memory that it uses, and we cannot see it die.
_captured: dict[int, object] = {}


class Runner:
    def __init__(self, device: Device, program: Program) -> None:
        self._device, self._program = device, program
        with device.current():
            self._executable = Executable(device, program)
        self._read_bytes = {buffer.name: buffer.nbytes for buffer in program.with_role("input", "constant")}
        self._inputs = list(enumerate(self._read_bytes))
        self._scratch = program.with_role("scratch")
        [self._output] = (buffer.name for buffer in program.with_role("output"))
        self._layout_key = f"{id(device)} {hashlib.sha256(repr(program.prepare).encode()).hexdigest()}"
        self._is_new = True

    def run(self, kind: Kind, like: Array, inputs: Sequence[Any], shape: tuple[int, ...], out: Array) -> Array:
        """`inputs` start with the definition's, as arrays, constants or spans. `like` gives the stream."""
        if self._device.is_current():
            return self._run(kind, like, inputs, shape, out)
        with self._device.current():
            return self._run(kind, like, inputs, shape, out)

    def _run(self, kind: Kind, like: Array, inputs: Sequence[Any], shape: tuple[int, ...], out: Array) -> Array:
        device = self._device
        stream = kind.stream(like, device)
        buffers: dict[str, Handle] = {}
        temporary: list[Any] = []
        layout = None
        for position, name in self._inputs:
            array = inputs[position]
            if type(array) is Constant:
                layout = array._layouts.get(self._layout_key) or self._pack_once(kind, name, array, stream)
                buffers.update(layout[0])
            elif type(array) is Span:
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
        result = store = out if direct else kind.empty(shape, like)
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
        for needed in (self, layout, *(temporary if kind.library != "PyTorch" else ())):
            _captured[id(needed)] = needed

    def _pack(self, kind: Kind, like: Array, buffers: dict[str, Handle], stream: Stream) -> list[Any]:
        packed = {
            buffer.name: kind.scratch(buffer.nbytes, like, self._device) for buffer in self._program.with_role("packed")
        }
        buffers.update((name, kind.handle(store)) for name, store in packed.items())
        self._executable.prepare(buffers, stream)
        return list(packed.values())

    def _pack_once(self, kind: Kind, name: str, weights: Constant, stream: Stream) -> Any:
        """The constant's handles for this program, and the memory behind them."""

        def pack() -> tuple[dict[str, Handle], list[Any]]:
            if self._program.prepare and kind.is_capturing(stream):
                raise AutotuneError(CAPTURE_ADVICE)
            store = kind.store_of(weights._array, self._device, stream)
            buffers = {name: kind.handle(store)}
            stores = [store, *self._pack(kind, weights._array, buffers, stream)]
            if self._program.prepare:
                self._device.synchronize(stream)  # other streams may use it next
            return buffers, stores

        return weights._layout(self._layout_key, pack)


@lru_cache(maxsize=256)
def runner_for(device: Device, program: Program) -> Runner:
    return Runner(device, program)
