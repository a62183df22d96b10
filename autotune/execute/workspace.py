"""Memory that an executor keeps for its program. The addresses are fixed, so on CUDA a call can be one graph."""

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.execute.kernels import Loaded, enqueue
from autotune.runtime.base import Allocation, Buffers, Call, Device, Handle, Stream, as_bytes
from autotune.spec.program import Buffer, Program
from autotune.spec.sizes import Sizes, evaluator

Constants = Sequence[Callable[[], Any]]  # each makes its NumPy array, so that the host holds one at a time


class Workspace:
    """It is launched as one kernel, on the inputs and outputs. Calls of several threads or streams take turns.

    The first `lent` inputs, such as weights, seldom move. A graph uses them where they lie, and serves only there.
    """

    def __init__(
        self, device: Device, program: Program, constants: Constants, loaded: list[Loaded], lent: int = 0
    ) -> None:
        self._device, self._memory = device, _prepared(device, program, constants, loaded)
        handles = {name: memory.handle for name, memory in self._memory.items()}
        for scalar in (each for each in program.buffers if each.bits is not None):
            handles[scalar.name] = device.by_value((scalar.bits or 0).to_bytes(scalar.nbytes, "little"))
        ends, run = program.with_role("input", "output"), loaded[len(program.prepare) :]
        names = [buffer.name for buffer in ends]
        blocks_at = evaluator([launch.grid[0] for launch in program.run])
        self._lent = lent_now = list[Handle]()  # to the call that is launching

        def serving(arguments: tuple[Handle, ...], sizes: Sizes) -> tuple[list[Loaded], Buffers]:
            given = dict(zip(names, (*lent_now, *arguments), strict=True))
            return list(compress(run, blocks_at(sizes))), handles | given

        def one_by_one(arguments: tuple[Handle, ...], stream: Stream, sizes: Sizes, _: object = ()) -> None:
            enqueue(*serving(arguments, sizes), stream, sizes)

        self._serving = serving
        self._launch: Callable[..., None] = one_by_one
        if device.info.kind == "cuda":
            from autotune.runtime.cuda_graph import CudaGraphs

            self._launch = CudaGraphs(device, ends[lent:], one_by_one, bool(program.variables or lent)).launch
        self._lock = threading.Lock()
        self._last_queue = None
        device.collect_garbage()
        device.synchronize(device.stream)

    def read(self, buffer: Buffer) -> NDArray[np.uint8]:
        """A constant or a packed one that the `run` launches use."""
        with self._device.current():
            return self._device.download(self._memory[buffer.name].handle, buffer.nbytes)

    def launch(
        self, arguments: tuple[Handle, ...], stream: Stream, sizes: Sizes | None = None, lent: tuple[Handle, ...] = ()
    ) -> None:
        with self._lock:
            if self._device.info.kind == "opencl":  # a CUDA graph makes the streams wait, and not the host
                if self._last_queue not in (None, stream):
                    self._device.synchronize(self._last_queue)
                self._last_queue = stream
            self._lent[:] = lent
            self._launch(arguments, stream, sizes or {}, lent)
            self._lent.clear()

    def calls(self, arguments: tuple[Handle, ...], sizes: Sizes) -> list[Call]:
        """The launches that have blocks at those sizes, for timing them. No other call may be under way then."""
        launches, buffers = self._serving(arguments, sizes)
        return [(kernel, pick(buffers)) for kernel, pick in launches]


def _prepared(device: Device, program: Program, constants: Constants, loaded: list[Loaded]) -> dict[str, Allocation]:
    """What the `run` launches need. A buffer that only the packing uses lives from its first use to its last.

    The next of its size then takes it over. Freed, it would leave a hole that aligned memory on a CPU never refills.
    """
    sizes = {buffer.name: buffer.nbytes for buffer in program.with_role("constant", "packed", "scratch")}
    makers = {buffer.name: make for buffer, make in zip(program.with_role("constant"), constants, strict=True)}
    last_use = {name: position for position, launch in enumerate(program.launches) for name in launch.buffers}
    memory: dict[str, Allocation] = {}
    spare: dict[int, Allocation] = {}  # by size
    last_of_size = {sizes[name]: at for at, each in enumerate(program.prepare) for name in sizes.keys() & each.buffers}
    # Those that stay come first, the largest while the least is held: an upload holds its array twice.
    staying = sorted((name for name in makers if last_use.get(name, -1) >= len(program.prepare)), key=sizes.__getitem__)
    for position, launch in enumerate(program.launches):
        for name in (*(reversed(staying) if not position else ()), *launch.buffers):
            if name in sizes and name not in memory:
                memory[name] = spare.pop(sizes[name]) if sizes[name] in spare else device.allocate(sizes[name])
                if name in makers:
                    device.upload(memory[name].handle, as_bytes(makers[name]())[: sizes[name]])
        if position < len(program.prepare):
            enqueue([loaded[position]], {name: memory[name].handle for name in launch.buffers}, device.stream)
            device.synchronize(device.stream)
            spare |= {sizes[name]: memory.pop(name) for name in set(launch.buffers) if last_use[name] == position}
            spare = {nbytes: each for nbytes, each in spare.items() if last_of_size[nbytes] > position}
    return memory
