"""Launches recorded once and replayed on any stream."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from autotune.runtime.cuda_driver import is_capturing, ok
from autotune.spec.program import Buffer
from autotune.spec.sizes import Sizes, evaluator, highest

MOST_GRAPHS = 32
# Recording costs several calls' host time, so it waits for sizes that come this often among the latest without a graph.
_REPEATS, _LATEST = 3, 32


class _Graph:
    def __init__(self, device: Any, enqueue: Callable[[int], None], nbytes: Sequence[int]) -> None:
        self.handle, self.nbytes = device.capture(enqueue, owner=self), nbytes


class CudaGraphs:
    """One for each of the sizes that keep coming, while others are launched kernel by kernel.

    Their addresses are fixed, so the inputs and outputs, the `ends`, are copied around them, and streams take turns.
    """

    def __init__(
        self, device: Any, ends: Sequence[Buffer], enqueue: Callable[[tuple[int, ...], int, Sizes], None], varies: bool
    ) -> None:
        self._device, self._enqueue = device, enqueue
        self._memory = [device.allocate(highest(buffer.nbytes)) for buffer in ends]
        self._own = tuple(memory.handle for memory in self._memory)
        self._bytes_at = evaluator([buffer.nbytes for buffer in ends])
        self._inputs, self._outputs = (
            [at for at, buffer in enumerate(ends) if buffer.role == role and buffer.nbytes]
            for role in ("input", "output")
        )
        self._graphs = OrderedDict({} if varies else {((),): self._recorded({})})  # the least recently used first
        self._last: tuple[object, _Graph | None] = None, None  # comparing a key takes less than hashing it
        self._latest = deque[object](maxlen=_LATEST)
        self._done = ok(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        device.free_with(self, driver.cuEventDestroy, self._done)

    def _recorded(self, sizes: Sizes) -> _Graph:
        return _Graph(self._device, lambda stream: self._enqueue(self._own, stream, sizes), self._bytes_at(sizes))

    def _graph(self, sizes: Sizes, lent: tuple[int, ...]) -> _Graph | None:
        key: Any = (lent, *sizes.items())
        if key == self._last[0]:
            return self._last[1]
        if key not in self._graphs:
            self._latest.append(key)
            if self._latest.count(key) < _REPEATS:
                return None
            if len(self._graphs) == MOST_GRAPHS:
                self._graphs.popitem(last=False)
                self._device.collect_garbage()  # the driver lets a graph that is running finish
            self._graphs[key] = self._recorded(sizes)
        self._graphs.move_to_end(key)
        self._last = key, self._graphs[key]
        return self._last[1]

    def launch(self, addresses: tuple[int, ...], stream: int, sizes: Sizes, lent: tuple[int, ...] = ()) -> None:
        """`lent` has the other addresses that `enqueue` now uses."""
        if is_capturing(stream):  # that graph takes the launches, with no copies
            return self._enqueue(addresses, stream, sizes)
        ok(driver.cuStreamWaitEvent(stream, self._done, 0))
        if graph := self._graph(sizes, lent):
            for at in self._inputs:
                ok(driver.cuMemcpyDtoDAsync(self._own[at], addresses[at], graph.nbytes[at], stream))
            ok(driver.cuGraphLaunch(graph.handle, stream))
            for at in self._outputs:
                ok(driver.cuMemcpyDtoDAsync(addresses[at], self._own[at], graph.nbytes[at], stream))
        else:
            self._enqueue(addresses, stream, sizes)
        ok(driver.cuEventRecord(self._done, stream))
        ok(driver.cuStreamWaitEvent(self._device.stream, self._done, 0))  # memory is freed on that stream
