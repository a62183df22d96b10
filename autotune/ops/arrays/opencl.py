"""PyOpenCL arrays: used in place, in their own context and on their own queue."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pyopencl as cl
import pyopencl.array

from autotune.ops.arrays.base import Array, Kind, Signature, Span
from autotune.runtime.base import Buffers, Device, Handle, Stream
from autotune.runtime.opencl import OpenCLDevice, all_devices
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import WorkloadError


@lru_cache(maxsize=16)
def _device(context: Any, device: Any) -> OpenCLDevice:
    return OpenCLDevice(device, context)


def _root(buffer: Any) -> tuple[Any, int]:
    """The buffer that a sub-buffer is part of, and where in it."""
    parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    return (buffer, 0) if parent is None else (parent, buffer.get_info(cl.mem_info.OFFSET))


class OpenCLArrays(Kind):
    library = "PyOpenCL"
    identifying = ("shape", "dtype", "queue")

    def signature(self, array: Array) -> Signature:
        queue = array.queue
        if queue is None:
            raise WorkloadError("a PyOpenCL array has no queue: use array.with_queue(queue)")
        return self, array.shape, array.dtype, (array.context, queue.device)

    def device(self, where: Any, target: str | None) -> Device:
        self.check_target(target, "opencl", lambda number: all_devices()[number] == where[1])
        return _device(*where)

    def stream(self, array: Array, device: Device) -> Stream:
        if array.queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise WorkloadError("out-of-order queues are not supported: use array.with_queue() with an ordinary one")
        return array.queue

    def store_of(self, array: Array, device: Device, stream: Stream) -> Array:
        if array.offset or not array.flags.c_contiguous:
            array = self.snapshot(array)
        if array.queue != stream and array.events:
            cl.enqueue_barrier(stream, array.events)
        return array

    def handle(self, store: Array) -> Handle:
        return store.base_data

    def scratch(self, nbytes: int, like: Array, device: Device) -> Array:
        return cl.array.empty(like.queue, nbytes, "uint8", allocator=like.allocator)

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return cl.array.empty(like.queue, shape, like.dtype, allocator=like.allocator)

    def empty_as(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return cl.array.empty(like.queue, shape, numpy_dtype(dtype), allocator=like.allocator)

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        return cl.array.zeros(like.queue, shape, like.dtype, allocator=like.allocator)

    def snapshot(self, array: Array) -> Array:
        if not array.flags.c_contiguous:  # PyOpenCL cannot copy such a view itself
            from autotune.ops.copies import contiguous

            return contiguous(array)
        return array.copy()

    def await_array(self, array: Array) -> None:
        array.queue.finish()

    def check_out(self, out: Array) -> None:
        if not out.flags.c_contiguous:
            raise WorkloadError("a PyOpenCL out must be C-contiguous")

    def writable_in_place(self, out: Array, buffers: Buffers, read_bytes: Mapping[str, int]) -> bool:
        root = _root(out.base_data)[0]
        overlapping = [name for name in read_bytes if _root(buffers[name])[0] == root]
        return not out.offset and all(name == "residual" and buffers[name] == out.base_data for name in overlapping)

    def output_store(self, result: Array, device: Device, stream: Stream) -> Array:
        return self.store_of(result, device, stream)  # waits for its other queue, if any

    def deliver(self, store: Array, result: Array, device: Device, stream: Stream) -> None:
        if store is not result:
            place = {"dst_offset": result.offset, "byte_count": result.nbytes, "wait_for": result.events}
            cl.enqueue_copy(stream, result.base_data, store.base_data, **place)
        result.add_event(cl.enqueue_marker(stream))

    def span(self, view: Array, lowest: int, end: int, device: Device) -> Span:
        if view.events:
            cl.enqueue_barrier(view.queue, view.events)
        root, origin = _root(view.base_data)
        start = origin + view.offset + lowest
        offset = start % (view.queue.device.mem_base_addr_align // 8)
        return Span(root.get_sub_region(start - offset, end - lowest + offset), offset, view)
