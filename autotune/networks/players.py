"""Runs a resident network on a caller's arrays: kernel by kernel, or on CUDA as one graph."""

import math
from typing import Any, NamedTuple

from autotune.networks.resident import Resident
from autotune.ops.arrays import Kind
from autotune.ops.runner import outlive_graphs
from autotune.runtime.base import Device, Handle, Stream
from autotune.spec.dtypes import SIZES


class Port(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SIZES[self.dtype]


class Player:
    def __init__(self, device: Device, resident: Resident) -> None:
        self.resident, self._device = resident, device
        self._last_stream: Stream = None

    def play(self, kind: Kind, sources: list[Any], stores: list[Any], stream: Stream) -> None:
        if self._last_stream not in (None, stream):
            self._device.synchronize(self._last_stream)
        self._last_stream = stream
        self.resident.launch([*map(kind.handle, sources)], [*map(kind.handle, stores)], stream)


class GraphPlayer(Player):
    """A graph has fixed addresses, so the caller's arrays are copied in and out around it."""

    def __init__(self, device: Any, resident: Resident, inputs: list[Port], outputs: list[Port]) -> None:
        from autotune.runtime.cuda_graph import CudaGraph

        super().__init__(device, resident)
        self._memory = [device.allocate(port.nbytes) for port in (*inputs, *outputs)]
        ends: list[tuple[Handle, int]]
        ends = [(each.handle, port.nbytes) for each, port in zip(self._memory, (*inputs, *outputs), strict=True)]
        self._inputs, self._outputs = ends[: len(inputs)], ends[len(inputs) :]
        handles = [[handle for handle, _ in side] for side in (self._inputs, self._outputs)]
        self._graph = CudaGraph(device, lambda stream: resident.launch(handles[0], handles[1], stream))
        device.synchronize(device.stream)

    def play(self, kind: Kind, sources: list[Any], stores: list[Any], stream: Stream) -> None:
        inputs, outputs = [*map(kind.handle, sources)], [*map(kind.handle, stores)]
        if kind.is_capturing(stream):  # the caller's own graph takes the launches, with no copies
            self.resident.launch(inputs, outputs, stream)
            outlive_graphs(self, *(sources + stores if kind.library != "PyTorch" else ()))
            return
        before = [(own, theirs, nbytes) for (own, nbytes), theirs in zip(self._inputs, inputs, strict=True)]
        after = [(theirs, own, nbytes) for (own, nbytes), theirs in zip(self._outputs, outputs, strict=True)]
        self._graph.replay(stream, before, after)
